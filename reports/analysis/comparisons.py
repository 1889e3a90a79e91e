"""Which of two groups is faster, and when it would be wrong to say."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from math import ceil

from stepmark.reports.analysis.workloads import SeedGroup, Workload, grouped, workloads_of
from stepmark.reports.text import counted, interval, listed, times
from stepmark.suite.records.results import BackendRatio, Results
from stepmark.suite.stats.ratios import FEWEST_PAIRS, Estimate, shared_rounds, stated_ratio

RANKED_MODE = "compiled"


@dataclass(frozen=True)
class Comparison:
    """`ratio` is the first group's step time over the second's. Without one, `remark` says why."""

    first: SeedGroup
    second: SeedGroup
    ratio: Estimate | None
    remark: str = ""
    rounds: int = 0


def compare(first: SeedGroup, second: SeedGroup) -> Comparison:
    """Only processes that took turns count, so cells of other runs or machines are never compared."""
    if obstacles := [f"{group.label}: {group.obstacle}" for group in (first, second) if group.obstacle]:
        return Comparison(first, second, None, "; ".join(dict.fromkeys(obstacles)))
    by_seed = {cell.seed: cell for cell in second.timed}
    pairs = [(cell, by_seed[cell.seed]) for cell in first.timed if cell.seed in by_seed]
    rounds = [turns for pair in pairs for turns in shared_rounds(*pair)]
    if not rounds:
        return Comparison(first, second, None, "not measured: these cells did not take turns")
    if (ratio := stated_ratio(rounds)) is None:
        remark = f"not measured: {counted(len(rounds), 'round')} of turns, and a ratio needs {FEWEST_PAIRS}"
        return Comparison(first, second, None, remark)
    remark = "parity unchecked" if "unchecked" in (first.parity, second.parity) else ""
    return Comparison(first, second, ratio, remark, len(rounds))


def backend_ratios(results: Results) -> list[BackendRatio]:
    """Every two backends, for each model, mode and device."""
    found = []
    for workload in workloads_of(results):
        model = (workload.cells[0].model, workload.cells[0].variant)
        for (mode, device), groups in grouped(workload.groups, lambda g: (g.mode, g.device)).items():
            for first, second in combinations(groups, 2):
                if ratio := (comparison := compare(first, second)).ratio:
                    backends, ends = (first.backend, second.backend), (ratio.low, ratio.high)
                    found.append(
                        BackendRatio(*model, mode, device, backends, ratio.ratio, ends, comparison.rounds)
                    )
    return found


@dataclass(frozen=True)
class Ranking:
    """The frameworks on one workload and device: each of the others over the fastest."""

    workload: Workload
    groups: list[SeedGroup]
    comparisons: list[Comparison]

    @property
    def name(self) -> str:
        return self.workload.name + self.groups[0].where

    @property
    def ratios(self) -> list[Estimate]:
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
    if ratio.ratio < 1:  # the step times, which chose the order, may hold unpaired rounds
        slower, faster, ratio = faster, slower, ratio.inverse
    detail = "; ".join(filter(None, [interval(ratio), comparison.remark]))
    if ratio.clear:
        return f"{faster} is {times(ratio)} as fast as {slower} ({detail})"
    return f"no clear difference between {listed([faster, slower])} (ratio {detail})"


def rankings(workloads: list[Workload]) -> list[Ranking]:
    found = []
    for workload in workloads:
        ranked = (group for group in workload.groups if group.mode == RANKED_MODE)
        for groups in grouped(ranked, lambda group: group.device).values():
            fastest, *others = sorted(groups, key=lambda g: (bool(g.obstacle), g.step_seconds or 0))
            if others:
                found.append(Ranking(workload, groups, [compare(other, fastest) for other in others]))
    return found


def device_speedups(workload: Workload) -> Iterator[Comparison]:
    """The CPU's step time over each other device's, for the same backend and mode."""
    for group in workload.groups:
        on_cpu = workload.find(group.backend, group.mode, "cpu")
        if on_cpu and on_cpu is not group and group.timed:
            yield compare(on_cpu, group)


def against_eager(workload: Workload, group: SeedGroup) -> Comparison | None:
    eager = workload.find(group.backend, "eager", group.device)
    return compare(eager, group) if eager and eager is not group else None


def steps_to_pay_off(comparison: Comparison) -> int | None:
    """Steps until the second group has won back its longer start; None unless it is clearly faster."""
    if not comparison.ratio or comparison.ratio.low <= 1:
        return None
    eager_start, start = (g.mean(lambda c: c.compile_seconds) for g in (comparison.first, comparison.second))
    if start is None or comparison.second.step_seconds is None:
        return None
    saved_each_step = comparison.second.step_seconds * (comparison.ratio.ratio - 1)
    return ceil(round(max(start - (eager_start or 0), 0) / saved_each_step, 6))
