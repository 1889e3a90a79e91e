"""Starts fresh pairs of processes until every verdict is clear or the budget is spent."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import geometric_mean
from time import monotonic

from stepmark.gate.pairs.hosts import BenchmarkGroup, Host, NotABenchmark, NotComparable
from stepmark.gate.pairs.origins import Origins
from stepmark.gate.pairs.players import Player, blaming
from stepmark.gate.pairs.profiles import profile_pair
from stepmark.gate.pairs.sides import Side
from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.pairs.turns import time_pair
from stepmark.suite.errors import Unsupported, WorkerError
from stepmark.suite.stats.verdicts import estimate, least_pairs, out_of_reach
from stepmark.suite.storage.gate_results import Benchmark, Gate

# Unless told otherwise, sampling ends once both are spent. So slow steps get the time that they need.
BUDGET_SECONDS = 50.0
BUDGET_PAIRS = 30
_EXTRA_SECONDS = 0.25  # what a restless benchmark may always add to --min-time
_MOST_WORTH_SECONDS = 4.0
SIDES = ("base", "head")
# glibc raises these limits as a process lives on. Until then, luck decides whether each step gives memory
# back and faults it in again, which can cost a tenth of its time. These are where they end up.
_SETTLED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}

Action = Callable[[Benchmark, Sequence[Player]], None]


def affordable_pairs(budget: float | None, pair_seconds: float) -> int:
    return int(budget / pair_seconds) if budget else max(BUDGET_PAIRS, int(BUDGET_SECONDS / pair_seconds))


@contextmanager
def _pair(group: BenchmarkGroup, sides: Sequence[Side]) -> Iterator[tuple[list[Host], ThreadPoolExecutor]]:
    # The same luck with hashes on both sides cancels; new luck for each pair leaves no lasting bias.
    steady = {"PYTHONHASHSEED": str(random.getrandbits(31)), **_SETTLED_MALLOC}
    shared = {name: os.environ.get(name, value) for name, value in steady.items()}
    hosts: dict[str, Host] = {}
    gently = False
    with ThreadPoolExecutor(len(sides)) as pool:
        try:
            for side in random.sample(sides, len(sides)):
                hosts[side.name] = group.start(side, shared)
            yield [hosts[side.name] for side in sides], pool
            gently = True
        finally:
            # After an interrupt the pool's threads are still waiting for these very processes.
            list((pool.map if gently else map)(lambda host: host.close(gently), hosts.values()))


def _collect(side: str, host: Host) -> list[str]:
    with blaming(side):
        return host.collect()


def _open(side: str, host: Host, name: str) -> Player | Unsupported | WorkerError | None:
    try:
        with blaming(side):
            return host.open(name)
    except (Unsupported, WorkerError) as error:
        return error


class Sampler:
    def __init__(
        self,
        gate: Gate,
        sides: Sequence[Side],
        groups: Sequence[BenchmarkGroup],
        thresholds: Thresholds,
        min_time: float,
    ) -> None:
        self._gate, self._sides, self._groups, self._thresholds = gate, sides, groups, thresholds
        self._members: dict[int, list[Benchmark]] = {}  # by the position of their group
        self._exact: set[str] = set()  # tests that may take only the rounds that they ask for
        self._found_by_running: set[str] = set()  # tests' further measurements
        self._min_time = min_time
        self._starting: dict[int, float] = {}  # the seconds of each group's last pair that were not timing
        self._origins = Origins(*sides)
        self.doubt: str | None = None  # why the sides did not run the code that they stand for

    def sweep(self) -> None:
        """Adds one pair to every benchmark that has no verdict yet."""
        for position in range(len(self._groups)):
            self._starting[position] = self._add_pair(position, self._worth(position))

    def _add_pair(self, position: int, worth: float) -> float:
        """Returns the seconds that were not spent on timing."""
        seconds, timing = max(self._min_time, worth / 4), []

        def time(benchmark: Benchmark, players: Sequence[Player]) -> None:
            began = monotonic()
            benchmark.pairs.append(time_pair(players, seconds, max(seconds + _EXTRA_SECONDS, worth)))
            timing.append(monotonic() - began)

        start = monotonic()
        self._visit(position, "inconclusive", time)
        return monotonic() - start - sum(timing)

    def _worth(self, position: int) -> float:
        """A pair that is slow to start is worth timing for half as long. This is one side's share."""
        unclear = sum(each.verdict == "inconclusive" for each in self._members.get(position, ()))
        return min(self._starting.get(position, 0) / 2 / len(SIDES) / max(unclear, 1), _MOST_WORTH_SECONDS)

    def _timed(self) -> list[Benchmark]:
        """The benchmarks that share the risk of a false alarm."""
        return [each for each in self._gate.benchmarks if each.pairs]

    def judge(self) -> list[Benchmark]:
        """Returns the benchmarks that still have no verdict."""
        timed = self._timed()
        for benchmark in timed:
            if benchmark.verdict == "inconclusive" and len(benchmark.pairs) >= least_pairs(len(timed)):
                benchmark.judge(estimate(benchmark.ratios, len(timed)))
                base, head = zip(*(pair.step_seconds() for pair in benchmark.pairs), strict=True)
                benchmark.base_seconds, benchmark.head_seconds = map(geometric_mean, (base, head))
        return [each for each in self._gate.benchmarks if each.verdict == "inconclusive"]

    def run(self, budget: float | None, on_pair: Callable[[int, list[Benchmark]], None]) -> None:
        start, pairs = monotonic(), 0
        while True:
            self.sweep()
            pairs += 1
            untimed = [*self._gate.skipped, *self._gate.not_compared]
            self._thresholds.check_used([each.name for each in self._gate.benchmarks] + untimed)
            self._gate.origins, self.doubt = self._origins.review()
            if self.doubt:
                return
            unclear = self.judge()
            on_pair(pairs, unclear)
            affordable = affordable_pairs(budget, (monotonic() - start) / pairs)
            if all(
                each.interval and (pairs >= affordable or self._hopeless(each, affordable))
                for each in unclear
            ):
                break
        for benchmark in unclear:
            benchmark.reason = "too noisy for this threshold within the budget; raise --budget or --threshold"

    def _hopeless(self, benchmark: Benchmark, pairs: int) -> bool:
        return out_of_reach(benchmark.ratios, len(self._timed()), benchmark.threshold_percent / 100, pairs)

    def explain(self) -> None:
        """Profiles what is slower. A profiler that fails leaves the verdict as it is."""
        for position in range(len(self._groups)):
            self._visit(position, "slower", _profile)

    def _visit(self, position: int, verdict: str, action: Action) -> None:
        group, first = self._groups[position], position not in self._members
        members = self._members.setdefault(position, [])
        todo = [each for each in members if each.verdict == verdict]
        # A benchmark that takes its process down costs the others only a fresh pair.
        while todo or first:
            with _pair(group, self._sides) as (hosts, pool):
                try:
                    base, head = pool.map(_collect, SIDES, hosts)
                    if first:
                        todo, first = self._enrol(members, [*head, *base]), False
                    for side, host in zip(SIDES, hosts, strict=True):
                        with blaming(side):
                            host.plan([benchmark.name for benchmark in todo])
                except WorkerError as error:
                    for benchmark in self._enrol(members, [group.title]) if first else todo:
                        _fail(benchmark, error)
                    return
                while todo:
                    self._play(todo.pop(0), hosts, pool if group.opens_at_once else None, action)
                    if not all(host.alive for host in hosts):
                        break
                self._gate.note_differences(*(host.versions for host in hosts))
                if verdict == "inconclusive":
                    found = self._enrol(members, [name for host in hosts[::-1] for name in host.collect()])
                    self._found_by_running.update(each.name for each in found)
                    todo += found

    def _enrol(self, members: list[Benchmark], names: Sequence[str]) -> list[Benchmark]:
        # A file that one side can't collect stands for its tests only where the other side names none.
        files = {name.partition("::")[0] for name in names if "::" in name}
        known = files | {each.name for each in members}
        added = [self._thresholds.benchmark(name) for name in dict.fromkeys(names) if name not in known]
        members += added
        self._gate.benchmarks += added
        return added

    def _play(
        self, benchmark: Benchmark, hosts: Sequence[Host], pool: ThreadPoolExecutor | None, action: Action
    ) -> None:
        opened = list((pool.map if pool else map)(_open, SIDES, hosts, [benchmark.name] * 2))
        players = [each for each in opened if isinstance(each, Player)]
        errors = [each for each in opened if isinstance(each, WorkerError)]
        for player in players:
            player.repeatable &= benchmark.name not in self._exact
        if len(players) == len(hosts):
            try:
                action(benchmark, players)
            except WorkerError as error:
                errors.append(error)
        for side, host in zip(SIDES, hosts, strict=True):
            try:
                with suppress(Unsupported), blaming(side):
                    host.finish()
            except WorkerError as error:
                errors.append(error)
        overrun = len(players) == len(hosts) and all(each.rounds and each.repeatable for each in players)
        if errors and overrun and benchmark.verdict == "inconclusive":
            # The test may count its calls, or have inputs for so many rounds only.
            self._exact.add(benchmark.name)
            benchmark.pairs, benchmark.ratio, benchmark.interval = [], None, None
        elif errors:
            _fail(benchmark, errors[0])
        elif len(players) < len(hosts) and benchmark.verdict == "inconclusive":
            self._rule_on_absence(benchmark, *opened)

    def _rule_on_absence(self, benchmark: Benchmark, base: object, head: object) -> None:
        if base is None and isinstance(head, Player) and not benchmark.pairs:
            benchmark.rule("new", "the base has no such benchmark")
        elif isinstance(base, Player) or isinstance(head, Player) or benchmark.pairs:
            side, why = ("base", base) if isinstance(head, Player) else ("head", head)
            benchmark.rule("missing", f"skipped on the {side}: {why}" if why else f"gone from the {side}")
        else:
            benchmark.verdict = "missing"  # keeps it out of later pairs
            self._gate.benchmarks.remove(benchmark)
            self._note_untimed(benchmark.name, [why for why in (head, base) if why])

    def _note_untimed(self, name: str, reasons: Sequence[object]) -> None:
        """Only a test that turned out to measure nothing goes unlisted."""
        if refusals := [why for why in reasons if isinstance(why, NotComparable)]:
            self._gate.not_compared[name] = str(refusals[0])
        elif name in self._found_by_running:
            self._gate.not_compared[name] = "the test did not measure it again; give it a name that stays"
        elif skips := [why for why in reasons if not isinstance(why, NotABenchmark)]:
            self._gate.skipped[name] = str(skips[0])


def _profile(benchmark: Benchmark, players: Sequence[Player]) -> None:
    benchmark.grew = profile_pair(players)


def _fail(benchmark: Benchmark, error: WorkerError) -> None:
    if benchmark.verdict == "slower":
        benchmark.reason = f"could not be profiled: {error}"
    else:
        benchmark.rule("failed", str(error))
