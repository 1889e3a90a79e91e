"""The gate's statistics: pure functions from samples to verdicts.

Two processes of the same code differ by luck that no number of steps averages away, so the unit of evidence
is a pair of processes. Each pair gives one ratio, and the interval comes from how those ratios scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil, exp, log, sqrt
from typing import Literal, TypeAlias

import numpy as np
from scipy.special import ndtri, stdtrit

from stepmark.suite.timing import PROCESS_SPREAD

TimeVerdict: TypeAlias = Literal["same", "slower", "faster", "inconclusive"]

# The chance of any false alarm in a whole run, and the chance that a slowdown at the threshold passes.
RISK = 0.01
# A few pairs can agree closely by chance, so their standard deviation is taken to be at least this.
LEAST_SCATTER = 0.004
# Now and then one process is far off for all its life, and would put a verdict out of reach.
PAIRS_FOR_EACH_TRIMMED = 9
# Fewer pairs say too little of their scatter to rule a verdict out.
PAIRS_TO_GIVE_UP = 12
# A round is disturbed if a side spent more than this share of its turn waiting for other programs.
DISTURBED = 0.05


def calm_rounds(waited: Sequence[float]) -> list[bool]:
    """A round is left out for what other programs did to it and never for being slow, so the code's own
    stalls count in full. The calmest quarter always stays."""
    limit = max(DISTURBED, float(np.quantile(waited, 0.25)))
    return [share <= limit for share in waited]


@dataclass
class Pair:
    """What one pair of processes measured. In each round, each side took one turn of `steps` steps."""

    steps: int
    base: list[float]  # seconds for each turn
    head: list[float]
    waited: list[float]  # for each round, the larger share of a turn that a side waited for others

    def step_seconds(self) -> tuple[float, float]:
        """The mean time of a step on the base and on the head."""
        base, head = np.array([self.base, self.head])[:, calm_rounds(self.waited)].mean(axis=1) / self.steps
        return float(base), float(head)

    @property
    def ratio(self) -> float:
        base, head = self.step_seconds()
        return head / base


@dataclass(frozen=True)
class Estimate:
    """Head time over base time."""

    ratio: float
    low: float
    high: float

    def verdict(self, threshold: float) -> TimeVerdict:
        """`threshold` is a fraction: 0.03 for 3%."""
        if self.low > 1 and self.ratio >= 1 + threshold / 2:
            return "slower"
        if self.high < 1:
            return "faster"
        return "same" if self.high < 1 + threshold else "inconclusive"


def least_pairs(benchmarks: int) -> int:
    """Where a process falls into one of two speeds, a quarter of all pairs show the same false slowdown.
    So many of those in a row must be rarer than half the risk."""
    return ceil(log(2 * benchmarks / RISK, 4))


def share_of_risk(pairs: int, benchmarks: int) -> float:
    """There is a look after every pair from the least on. However many there are, their shares sum to 1."""
    return least_pairs(benchmarks) / (pairs * (pairs + 1))


@cache
def _student(freedom: int, risk: float) -> float:
    return -float(stdtrit(freedom, risk))


def _around(centre: float, below: float, above: float) -> Estimate:
    # Wildly scattered pairs must still give a number that JSON can hold.
    return Estimate(exp(centre), exp(centre - below), exp(min(centre + above, 50)))


def estimate(ratios: Sequence[float], benchmarks: int) -> Estimate:
    """From the ratios of at least `least_pairs`, for one of a suite's `benchmarks`.

    Any benchmark can raise a false alarm, so they share the risk at the low end. A slowdown slips through
    only if its own benchmark errs, so the high end needs no such allowance.
    """
    logs, pairs = np.sort(np.log(ratios)), len(ratios)
    # Tukey and McLaughlin's interval for a trimmed mean, which with nothing trimmed is Student's.
    cut = pairs // PAIRS_FOR_EACH_TRIMMED
    kept = logs[cut : pairs - cut]
    scatter = float(logs.clip(kept[0], kept[-1]).std(ddof=1)) * sqrt(pairs * (pairs - 1))
    error = max(scatter / sqrt(len(kept) * (len(kept) - 1)), LEAST_SCATTER) / sqrt(pairs)
    risk = RISK * share_of_risk(pairs, benchmarks)
    below, above = (error * _student(len(kept) - 1, share) for share in (risk / benchmarks, risk))
    return _around(float(kept.mean()), below, above)


def estimate_from_runs(
    base: Sequence[Sequence[float]], head: Sequence[Sequence[float]], benchmarks: int
) -> Estimate:
    """From two separate runs, each a list of processes' timed blocks. No amount of them removes the drift."""
    centres, variance = [], 0.0
    for run in (base, head):
        units = np.array([np.mean(blocks) for blocks in run] if len(run) > 1 else run[0])
        centres.append(float(np.log(units.mean())))
        variance += PROCESS_SPREAD**2 + float(units.var() / units.mean() ** 2) / max(len(units) - 1, 1)
    below, above = -ndtri([RISK / benchmarks, RISK]) * sqrt(variance)
    return _around(centres[1] - centres[0], below, above)


def out_of_reach(ratios: Sequence[float], benchmarks: int, threshold: float, pairs: int) -> bool:
    """Whether even twice `pairs` pairs like these would give no verdict. Stopping then adds no risk."""
    alike = np.resize(ratios, min(2 * pairs, 10_000)).tolist()
    return (
        len(ratios) >= PAIRS_TO_GIVE_UP and estimate(alike, benchmarks).verdict(threshold) == "inconclusive"
    )


def replay(ratios: Sequence[float], benchmarks: int, threshold: float) -> tuple[TimeVerdict, int]:
    """The verdict that the gate reaches if its pairs give `ratios`, and how many of them it takes."""
    for pairs in range(least_pairs(benchmarks), len(ratios) + 1):
        verdict = estimate(ratios[:pairs], benchmarks).verdict(threshold)
        if verdict != "inconclusive":
            return verdict, pairs
    return "inconclusive", len(ratios)


def simulate(
    recorded: Sequence[float],
    *,
    slowdown: float,
    benchmarks: int,
    threshold: float,
    pairs: int,
    runs: int,
    random: np.random.Generator,
) -> list[TimeVerdict]:
    """One benchmark's verdicts in runs of up to `pairs` pairs, drawn from ratios of identical sides."""
    # Identical sides can change places, which doubles the samples and centres them.
    drawn = random.choice(recorded, (runs, pairs)) ** random.choice([-1, 1], (runs, pairs))
    return [replay(run, benchmarks, threshold)[0] for run in drawn * (1 + slowdown)]
