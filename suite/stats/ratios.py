"""The one estimator of a ratio of times, for runs, reports, the gate and the benchmarks.

Two processes of the same code differ by luck that no number of steps averages away, so the unit of evidence
is a pair of fresh processes that took turns. Each pair gives one ratio, and the interval comes from how those
ratios scatter. Now and then a process is far off for all its life, so the extremes are trimmed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import exp, log, sqrt
from statistics import fmean
from typing import TypeVar

import numpy as np
from scipy.special import stdtrit

from stepmark.suite.records.results import Cell

# With fewer pairs, one stray process would spoil the ratio or the interval.
FEWEST_PAIRS = 5
# A few pairs can agree closely by chance, so their standard deviation is taken to be at least this.
LEAST_SCATTER = 0.004
Item = TypeVar("Item")
# One round: the seconds that a step took in each turn, on the first side and on the second.
Turns = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Estimate:
    ratio: float
    low: float
    high: float

    @classmethod
    def around(cls, centre: float, below: float, above: float) -> Estimate:
        """From logarithms. Wildly scattered pairs must still give a number that JSON can hold."""
        return cls(exp(centre), exp(max(centre - below, -50)), exp(min(centre + above, 50)))

    @property
    def clear(self) -> bool:
        return self.low > 1 or self.high < 1

    @property
    def inverse(self) -> Estimate:
        return Estimate(1 / self.ratio, 1 / self.high, 1 / self.low)


@cache
def _student(freedom: int, risk: float) -> float:
    return -float(stdtrit(freedom, risk))


def estimate_ratio(ratios: Sequence[float], trimmed: int, risk_below: float, risk_above: float) -> Estimate:
    """Leaves out `trimmed` ratios at each end. The risks are the chances that the truth lies outside."""
    logs, pairs = np.sort(np.log(ratios)), len(ratios)
    # Tukey and McLaughlin's interval for a trimmed mean, which with nothing trimmed is Student's.
    kept = logs[trimmed : pairs - trimmed]
    scatter = float(logs.clip(kept[0], kept[-1]).std(ddof=1)) * sqrt(pairs * (pairs - 1))
    error = max(scatter / sqrt(len(kept) * (len(kept) - 1)), LEAST_SCATTER) / sqrt(pairs)
    below, above = (error * _student(len(kept) - 1, risk) for risk in (risk_below, risk_above))
    return Estimate.around(float(kept.mean()), below, above)


def _trimmed(count: int) -> int:
    """About a quarter: one of three to six, two of seven to ten."""
    return (count + 1) // 4


def without_extremes(items: Sequence[Item], seconds: Callable[[Item], float]) -> list[Item]:
    """Less the fastest and the slowest quarter."""
    return sorted(items, key=seconds)[_trimmed(len(items)) : len(items) - _trimmed(len(items))]


def _ratio(turns: Turns) -> float:
    return fmean(turns[0]) / fmean(turns[1])


def sampled_ratio(rounds: Sequence[Turns]) -> Estimate | None:
    """With the 95% interval that more rounds would narrow. None where there are too few to measure one."""
    if len(rounds) < FEWEST_PAIRS:
        return None
    return estimate_ratio(list(map(_ratio, rounds)), _trimmed(len(rounds)), 0.025, 0.025)


def stated_ratio(rounds: Sequence[Turns]) -> Estimate | None:
    """The sampled ratio, with an interval no narrower than the standard deviation of single turns' ratios.

    A shared machine does not slow two frameworks alike, and what moves their ratio from one turn to the next
    can also stay for a whole run. Its rounds then agree with each other, and not with the next run's.
    """
    if (sampled := sampled_ratio(rounds)) is None:
        return None
    turns = [a / b for each in without_extremes(rounds, _ratio) for a, b in zip(*each, strict=False)]
    margin = max(log(sampled.high / sampled.ratio), float(np.log(turns).std(ddof=1)))
    return Estimate.around(log(sampled.ratio), margin, margin)


def shared_rounds(first: Cell, second: Cell) -> list[Turns]:
    others = {each.id: each.step_seconds for each in second.rounds}
    return [(each.step_seconds, others[each.id]) for each in first.rounds if each.id in others]
