"""What the gate can resolve on this machine, from pairs of identical sides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepmark.reports import text
from stepmark.suite.stats.verdicts import least_pairs, replay, simulate
from stepmark.suite.storage.gate_results import Benchmark

PAIRS = 24
POWER = 0.9
_RUNS = 1000
_PERCENTS = (0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100)


@dataclass
class Resolution:
    name: str
    scatter_percent: float  # the standard deviation of the ratio from pair to pair
    smallest_percent: float | None  # the lowest threshold at which a slowdown of that size is caught
    ratios: list[float]


@dataclass
class Calibration:
    pairs_in_budget: int
    real_runs: int  # the recorded pairs, dealt out in order to one run after another
    real_false_alarms: int
    simulated_false_alarms: float  # as shares of whole runs
    simulated_without_verdict: float
    benchmarks: list[Resolution]


def _real_runs(benchmarks: Sequence[Benchmark], pairs: int) -> tuple[int, int]:
    ratios = [benchmark.ratios for benchmark in benchmarks]
    runs = alarms = used = 0
    while (left := min(map(len, ratios)) - used) >= least_pairs(len(benchmarks)):
        outcomes = [
            replay(own[used : used + pairs], len(benchmarks), benchmark.threshold_percent / 100)
            for own, benchmark in zip(ratios, benchmarks, strict=True)
        ]
        verdicts = {verdict for verdict, _ in outcomes}
        if left < pairs and "inconclusive" in verdicts and "slower" not in verdicts:
            break
        runs, alarms = runs + 1, alarms + ("slower" in verdicts)
        used += max(taken for _, taken in outcomes)
    return runs, alarms


def calibrate(benchmarks: Sequence[Benchmark], pairs: int) -> Calibration:
    """`pairs` is how many a run can afford."""
    random, pairs = np.random.default_rng(0), max(pairs, least_pairs(len(benchmarks)))

    def verdicts(ratios: list[float], slowdown: float, threshold: float, runs: int) -> list[str]:
        return list(
            simulate(
                ratios,
                slowdown=slowdown / 100,
                benchmarks=len(benchmarks),
                threshold=threshold / 100,
                pairs=pairs,
                runs=runs,
                random=random,
            )
        )

    resolutions, identical = [], []
    for benchmark in benchmarks:
        ratios = benchmark.ratios
        identical.append(verdicts(ratios, 0, benchmark.threshold_percent, _RUNS))
        caught = (
            size for size in _PERCENTS if verdicts(ratios, size, size, 200).count("slower") >= POWER * 200
        )
        scatter = 100 * float(np.log(ratios).std(ddof=1))
        resolutions.append(Resolution(benchmark.name, scatter, next(caught, None), ratios))
    runs = [set(run) for run in zip(*identical, strict=True)]
    return Calibration(
        pairs,
        *_real_runs(benchmarks, pairs),
        simulated_false_alarms=sum("slower" in run for run in runs) / _RUNS,
        simulated_without_verdict=sum("inconclusive" in run and "slower" not in run for run in runs) / _RUNS,
        benchmarks=resolutions,
    )


def summary(calibration: Calibration) -> str:
    runs = text.counted(calibration.real_runs, "real run")
    lines = [
        f"With identical sides, and up to {calibration.pairs_in_budget} pairs of processes in a run:",
        f"  false alarms: {calibration.real_false_alarms} in {runs};"
        f" {calibration.simulated_false_alarms:.1%} of {_RUNS:,} runs simulated from the same pairs",
        f"  no verdict: {calibration.simulated_without_verdict:.1%} of the simulated runs",
        f"The smallest slowdown that is caught in {POWER:.0%} of runs, with --threshold set to it:",
    ]
    for each in calibration.benchmarks:
        smallest = f"{each.smallest_percent:g}%" if each.smallest_percent else f"over {_PERCENTS[-1]}%"
        lines.append(
            f"  {text.one_line(each.name)}: {smallest} (pairs scatter by {each.scatter_percent:.1f}%)"
        )
    return "\n".join(lines)
