"""Judges a fresh run against a stored one, for teams that can't run both sides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import sqrt
from statistics import mean

import numpy as np
from scipy.special import ndtri

from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.specs.checks import add_checks, by_benchmark
from stepmark.suite.records.results import Cell, Results
from stepmark.suite.stats.ratios import Estimate
from stepmark.suite.stats.verdicts import RISK
from stepmark.suite.storage.gate_results import Benchmark, Gate

# Separate runs take no turns, so what the machine did between them can't be measured. Each run's log step
# time is allowed this standard deviation, which is that of a shared two-core virtual machine.
DRIFT = 0.15
NOT_MEASURED = f"separate runs: the interval is not measured, but allows each run {DRIFT:.0%} of drift"


def _with_drift(
    base: Sequence[Sequence[float]], head: Sequence[Sequence[float]], benchmarks: int
) -> Estimate:
    """Each run is a list of its seeds' timed blocks. No amount of them removes the drift."""
    centres, variance = [], 0.0
    for run in (base, head):
        units = np.array([np.mean(blocks) for blocks in run] if len(run) > 1 else run[0])
        centres.append(float(np.log(units.mean())))
        variance += DRIFT**2 + float(units.var() / units.mean() ** 2) / max(len(units) - 1, 1)
    below, above = -ndtri([RISK / benchmarks, RISK]) * sqrt(variance)
    return Estimate.around(centres[1] - centres[0], below, above)


def _hardware(results: Results, cell: Cell) -> dict[str, str]:
    """What must be equal for two times to be comparable."""
    machine = results.machines.get(cell.machine)
    return {
        "processor": machine.processor if machine else "unknown",
        "device": cell.device_name or cell.device,
        "threads": str(cell.threads),
        "settings": "stock" if cell.stock else "stepmark's",
    }


def _judge_time(benchmark: Benchmark, base: Sequence[Cell], head: Sequence[Cell], benchmarks: int) -> None:
    blocks = [[cell.step_seconds for cell in cells if cell.step_seconds] for cells in (base, head)]
    if all(blocks) and all(seconds > 0 for side in blocks for run in side for seconds in run):
        benchmark.judge(_with_drift(blocks[0], blocks[1], benchmarks))
        benchmark.base_seconds, benchmark.head_seconds = (mean(map(mean, side)) for side in blocks)
        benchmark.reason = NOT_MEASURED
        if benchmark.verdict == "inconclusive":
            benchmark.reason += ". That can't resolve this; raise --threshold, or run both sides"
    else:
        benchmark.reason = "one side has no step times"


def judge_against(
    gate: Gate, stored: Results, fresh: Results, thresholds: Thresholds, asked_for: Callable[[Cell], bool]
) -> None:
    """`asked_for` tells which stored cells the fresh run should have too."""
    before, after = by_benchmark(filter(asked_for, stored.cells)), by_benchmark(fresh.cells)
    for name in after | before:
        base = [cell for cell in before.get(name, []) if cell.status == "ok"]
        head = [cell for cell in after.get(name, []) if cell.status != "unsupported"]
        why_not = after[name][0].reason if name in after else None
        if not (base or head):
            gate.skipped[name] = why_not or "it ran on neither side"
            continue
        benchmark = thresholds.benchmark(name)
        gate.benchmarks.append(benchmark)
        if not head:
            benchmark.rule("missing", f"skipped on the head: {why_not}" if why_not else "gone from the head")
        elif not base and name in before:
            benchmark.reason = f"the baseline did not measure it: {before[name][0].reason}"
        elif not base:
            benchmark.rule("new", "the baseline has no such benchmark")
        elif base[0].spec_hash != head[0].spec_hash:
            benchmark.redefined, base = True, []
        comparable = False
        if base and head:
            now = _hardware(fresh, head[0])
            # A merged file may hold this benchmark from several machines.
            alike = [cell for cell in base if _hardware(stored, cell) == now]
            comparable, base = bool(alike), alike or base
            then = _hardware(stored, base[0])
            gate.note_differences(then | base[0].versions, now | head[0].versions)
            if comparable:
                _judge_time(benchmark, base, head, len(after))
            else:
                differing = " and ".join(key for key in now if now[key] != then[key])
                benchmark.reason = f"times are not comparable: the baseline differs in its {differing}"
        add_checks(benchmark, base, head, memory=comparable)
    thresholds.check_used([*after, *before])
