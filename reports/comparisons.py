"""Which of two groups is faster, and when it would be wrong to say."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from stepmark.reports.groups import Benchmark, Group, grouped
from stepmark.reports.intervals import Ratio, time_ratio
from stepmark.reports.text import listed

RANKED_MODE = "compiled"


@dataclass(frozen=True)
class Comparison:
    """`ratio` is the first group's step time over the second's. Without one, `remark` says why."""

    first: Group
    second: Group
    ratio: Ratio | None
    remark: str = ""
    differences: tuple[str, ...] = ()  # what else than the compared thing may explain the ratio


def compare(
    first: Group, second: Group, any_machine: bool = False, separate_runs: bool = False
) -> Comparison:
    """Pairs the cells by seed, since the cells of one model and seed share a machine."""
    if obstacles := [f"{group.label}: {group.obstacle}" for group in (first, second) if group.obstacle]:
        return Comparison(first, second, None, "; ".join(dict.fromkeys(obstacles)))
    by_seed = {cell.seed: cell for cell in second.timed}
    pairs = [(cell, by_seed[cell.seed]) for cell in first.timed if cell.seed in by_seed]
    if not pairs:
        return Comparison(first, second, None, "no seed in common")
    together = [(a, b) for a, b in pairs if a.machine == b.machine]
    if not (together or any_machine):
        return Comparison(first, second, None, "ran on different machines")
    pairs = together or pairs
    differs = {
        "different machines": not together,
        "different specs": any(a.spec_hash != b.spec_hash for a, b in pairs),
        "different thread counts": separate_runs and any(a.threads != b.threads for a, b in pairs),
        "different cards": separate_runs
        and any(a.device_name != b.device_name for a, b in pairs if a.device != "cpu"),
    }
    differences = tuple(text for text, applies in differs.items() if applies)
    unchecked = ["parity unchecked"] if "unchecked" in (first.parity, second.parity) else []
    ratio = time_ratio([(a.step_seconds, b.step_seconds) for a, b in pairs], separate_runs)
    return Comparison(first, second, ratio, ", ".join([*differences, *unchecked]), differences)


@dataclass(frozen=True)
class Ranking:
    """The frameworks on one benchmark and device: each of the others over the fastest."""

    benchmark: Benchmark
    groups: list[Group]
    comparisons: list[Comparison]

    @property
    def name(self) -> str:
        return self.benchmark.name + self.groups[0].where

    @property
    def ratios(self) -> list[Ratio]:
        return [comparison.ratio for comparison in self.comparisons if comparison.ratio]

    @property
    def winner(self) -> str | None:
        """The backend that is clearly faster than every one that it could be compared with."""
        if self.ratios and all(ratio.low > 1 for ratio in self.ratios):
            return self.comparisons[0].second.backend
        return None

    @property
    def verdict(self) -> str:
        return "; ".join(map(_in_words, self.comparisons))


def _in_words(comparison: Comparison) -> str:
    slower, faster, ratio = comparison.first.backend, comparison.second.backend, comparison.ratio
    if ratio is None:
        return f"not ranked ({comparison.remark})"
    if ratio.value < 1:  # the means over all seeds, which chose the order, may hold unpaired ones
        slower, faster, ratio = faster, slower, ratio.inverse
    detail = "; ".join(filter(None, [ratio.interval, comparison.remark]))
    if ratio.clear:
        return f"{faster} is {ratio.times} as fast as {slower} ({detail})"
    return f"no clear difference between {listed([faster, slower])} (ratio {detail})"


def rankings(benchmarks: list[Benchmark]) -> list[Ranking]:
    found = []
    for benchmark in benchmarks:
        ranked = (group for group in benchmark.groups if group.mode == RANKED_MODE)
        for groups in grouped(ranked, lambda group: group.device).values():
            fastest, *others = sorted(groups, key=lambda g: (bool(g.obstacle), g.step_seconds or 0))
            if others:
                found.append(Ranking(benchmark, groups, [compare(other, fastest) for other in others]))
    return found


def device_speedups(benchmark: Benchmark) -> Iterator[Comparison]:
    """The CPU's step time over each other device's, for the same backend and mode."""
    for group in benchmark.groups:
        on_cpu = benchmark.find(group.backend, group.mode, "cpu")
        if on_cpu and on_cpu is not group and group.timed:
            yield compare(on_cpu, group, any_machine=True)


def against_eager(benchmark: Benchmark, group: Group) -> Comparison | None:
    eager = benchmark.find(group.backend, "eager", group.device)
    return compare(eager, group) if eager and eager is not group else None


def steps_to_pay_off(comparison: Comparison) -> int | None:
    """Steps until the second group has won back its longer start; None unless it is clearly faster."""
    if not comparison.ratio or comparison.ratio.low <= 1:
        return None
    eager_start, start = (g.mean(lambda c: c.compile_seconds) for g in (comparison.first, comparison.second))
    if start is None or comparison.second.step_seconds is None:
        return None
    saved_each_step = comparison.second.step_seconds * (comparison.ratio.value - 1)
    return ceil(round(max(start - (eager_start or 0), 0) / saved_each_step, 6))
