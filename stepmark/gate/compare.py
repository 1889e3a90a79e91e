"""The gate from start to end: sides, times, checks, verdict and files."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from statistics import median
from time import monotonic

from stepmark.gate import calibration
from stepmark.gate.pairs.hosts import BenchmarkGroup
from stepmark.gate.pairs.sampler import Sampler, affordable_pairs
from stepmark.gate.pairs.sides import Side, at_revisions, note_differences
from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.pytest_files import PytestFiles, is_pytest_target
from stepmark.gate.specs.spec_hosts import Selection
from stepmark.gate.specs.spec_suite import SpecSuite
from stepmark.reports.render import gate_report as report
from stepmark.runs.pool import SILENCE_SECONDS
from stepmark.suite.errors import ExitCode, InputError, WorkerError
from stepmark.suite.files import replacing
from stepmark.suite.records import machine
from stepmark.suite.storage.gate_results import Gate

Say = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    targets: Sequence[str]
    base: Side
    head: Side
    base_ref: str | None
    baseline: Path | None
    thresholds: Thresholds
    budget: float | None
    min_time: float
    keyword: str | None
    time_only: bool
    selection: Selection
    out: Path


@contextmanager
def recording(out: Path, command: Sequence[str]) -> Iterator[Gate]:
    """Writes the gate's files however the block ends, so that an older pass is never left standing."""
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    gate = Gate(machine=machine.describe()[1], command=list(command), created=created)
    gate.end(ExitCode.CRASHED, "The gate did not finish.")
    report.write_gate(gate, out)
    start = monotonic()
    try:
        yield gate
    except InputError as error:
        gate.end(ExitCode.BAD_INPUT, str(error))
        raise
    except WorkerError as error:
        gate.end(ExitCode.CRASHED, str(error))
    finally:
        gate.seconds = monotonic() - start
        report.write_gate(gate, out)


@contextmanager
def _prepared(request: Request, gate: Gate) -> Iterator[tuple[Sampler, SpecSuite | None]]:
    tests = [target for target in request.targets if is_pytest_target(target)]
    sources = [target for target in request.targets if target not in tests]
    with tempfile.TemporaryDirectory(prefix="stepmark-") as scratch:
        sides = (request.base, request.head)
        if request.base_ref is not None:
            sides = at_revisions(*sides, request.base_ref, Path(scratch))
        note_differences(gate, *sides)
        groups: list[BenchmarkGroup] = []
        if tests:
            files = PytestFiles(tests, request.keyword, request.selection.options.timeout or SILENCE_SECONDS)
            files.check(sides)
            groups.append(files)
        specs = SpecSuite(sources, sides, request.selection) if sources or not tests else None
        yield (
            Sampler(
                gate, sides, groups + (specs.groups() if specs else []), request.thresholds, request.min_time
            ),
            specs,
        )


def _refuse_if_empty(gate: Gate) -> None:
    if not gate.benchmarks and not gate.not_compared:
        skipped = [f"; {name} is skipped: {why}" for name, why in gate.skipped.items()]
        raise InputError("the selection holds no benchmark that can run" + "".join(skipped[:3]))


def compare(request: Request, gate: Gate, say: Say) -> None:
    if request.baseline:
        _against_baseline(request, request.baseline, gate)
        return
    with _prepared(request, gate) as (sampler, specs):
        sampler.run(request.budget, lambda pairs, unclear: say(f"pair {pairs}: {len(unclear)} to be decided"))
        if sampler.doubt:
            gate.withhold(sampler.doubt)
            return
        if specs:
            specs.review(gate)
        _refuse_if_empty(gate)
        sampler.explain()
        if specs and not request.time_only:
            say(
                "\n".join(
                    [*map(report.time_line, gate.benchmarks), "training both sides for the other checks"]
                )
            )
            specs.check(gate, request.out)
    gate.conclude()


def _against_baseline(request: Request, path: Path, gate: Gate) -> None:
    if any(map(is_pytest_target, request.targets)):
        raise InputError("--baseline holds specs' results only; compare pytest files with --base-ref")
    specs = SpecSuite(request.targets, [request.head], request.selection)
    if not path.exists():
        gate.end(ExitCode.NO_VERDICT, f"There is no baseline at {path}; `stepmark run --out` makes one.")
        return
    specs.check_against(gate, path, request.thresholds, request.out)
    _refuse_if_empty(gate)
    gate.conclude()


def calibrate(request: Request, gate: Gate, say: Say) -> calibration.Calibration | None:
    """None where a benchmark did not run, which `gate` then explains."""
    with _prepared(replace(request, base=replace(request.head, name="base")), gate) as (sampler, _):
        durations = []
        for pairs in range(1, calibration.PAIRS + 1):
            start = monotonic()
            sampler.sweep()
            durations.append(monotonic() - start)
            say(f"pair {pairs} of {calibration.PAIRS}")
            _refuse_if_empty(gate)
            if gate.not_compared or any(benchmark.verdict != "inconclusive" for benchmark in gate.benchmarks):
                gate.conclude()
                return None
        sampler.judge()
    gate.conclude()
    result = calibration.calibrate(gate.benchmarks, affordable_pairs(request.budget, median(durations)))
    with replacing(request.out / "calibration.json") as draft:
        draft.write_text(json.dumps(asdict(result)))
    return result
