"""The records in gate.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from stepmark.suite.errors import ExitCode, worst
from stepmark.suite.records.results import Machine
from stepmark.suite.stats.ratios import Estimate
from stepmark.suite.stats.verdicts import Pair, time_verdict

Verdict: TypeAlias = Literal["same", "slower", "faster", "inconclusive", "new", "missing", "failed"]
Overall: TypeAlias = Literal["pass", "regression", "inconclusive", "error"]

_CODES = {
    "slower": ExitCode.CHECK_FAILED,
    "missing": ExitCode.CHECK_FAILED,
    "inconclusive": ExitCode.NO_VERDICT,
    "failed": ExitCode.CRASHED,
}
_OVERALL: dict[ExitCode, Overall] = {
    ExitCode.OK: "pass",
    ExitCode.CHECK_FAILED: "regression",
    ExitCode.NO_VERDICT: "inconclusive",
}


@dataclass
class Finding:
    """How a spec did on something other than time."""

    subject: Literal["memory", "accuracy", "parity", "export"]
    passed: bool
    detail: str


@dataclass
class Growth:
    """An operator or a function, with the seconds that it takes of a step under the profiler."""

    name: str
    base_seconds: float
    head_seconds: float


@dataclass
class Difference:
    subject: str
    base: str
    head: str


@dataclass
class Origin:
    """The file that each side loaded a module under test from, if it did."""

    module: str
    base: str | None
    head: str | None


@dataclass
class Benchmark:
    name: str
    verdict: Verdict = "inconclusive"
    ratio: float | None = None  # head time over base time
    interval: tuple[float, float] | None = None
    threshold_percent: float = 3.0
    base_seconds: float | None = None  # for one step
    head_seconds: float | None = None
    reason: str | None = None
    redefined: bool = False
    checks: list[Finding] = field(default_factory=list)
    grew: list[Growth] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)

    @property
    def ratios(self) -> list[float]:
        return [pair.ratio for pair in self.pairs]

    def judge(self, estimate: Estimate) -> None:
        self.ratio, self.interval = estimate.ratio, (estimate.low, estimate.high)
        self.verdict = time_verdict(estimate, self.threshold_percent / 100)

    def rule(self, verdict: Verdict, reason: str) -> None:
        """Gives a verdict that does not come from times."""
        self.verdict, self.reason = verdict, reason

    @property
    def exit_code(self) -> ExitCode:
        checks = [ExitCode.CHECK_FAILED for check in self.checks if not check.passed]
        return worst([_CODES.get(self.verdict, ExitCode.OK), *checks])


@dataclass
class Gate:
    format: int = 1
    verdict: Overall = "error"
    exit_code: int = ExitCode.BAD_INPUT
    reason: str | None = None  # where the verdict does not follow from the benchmarks
    benchmarks: list[Benchmark] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what neither side can run, and why
    differences: list[Difference] = field(default_factory=list)
    machine: Machine | None = None
    command: list[str] = field(default_factory=list)
    created: str = ""
    seconds: float = 0.0
    not_compared: dict[str, str] = field(default_factory=dict)  # benchmarks that the gate can't time, and why
    origins: list[Origin] = field(default_factory=list)

    def end(self, code: ExitCode, reason: str | None = None) -> None:
        self.verdict, self.exit_code, self.reason = _OVERALL.get(code, "error"), code, reason

    def conclude(self) -> None:
        code = worst(benchmark.exit_code for benchmark in self.benchmarks)
        if self.not_compared:
            self.end(worst([code, ExitCode.NO_VERDICT]))
        elif code == ExitCode.OK and all(benchmark.verdict == "new" for benchmark in self.benchmarks):
            self.end(ExitCode.NO_VERDICT, "The base has none of these benchmarks, so nothing was compared.")
        else:
            self.end(code)

    def withhold(self, reason: str) -> None:
        """Ends with no verdict on any time, since the sides did not run the code that they stand for."""
        for benchmark in self.benchmarks:
            if benchmark.verdict in ("same", "slower", "faster", "inconclusive"):
                benchmark.verdict, benchmark.ratio, benchmark.interval = "inconclusive", None, None
        self.end(worst([ExitCode.NO_VERDICT, *(each.exit_code for each in self.benchmarks)]), reason)

    def note_differences(self, base: Mapping[str, object], head: Mapping[str, object]) -> None:
        """Notes the facts that both sides have, and that differ."""
        for subject in (subject for subject in base if subject in head):
            difference = Difference(subject, str(base[subject]), str(head[subject]))
            if difference.base != difference.head and difference not in self.differences:
                self.differences.append(difference)
