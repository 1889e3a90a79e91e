"""Ratios of step times, with 95% intervals that allow for variation from process to process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from stepmark.reports.text import number
from stepmark.suite.timing import PROCESS_SPREAD

# With fewer seeds than this, their spread says too little and PROCESS_SPREAD stands in.
ENOUGH_SEEDS = 3
_UPPER_TAIL = 0.975

Blocks = Sequence[float]


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    @property
    def clear(self) -> bool:
        return self.low > 1 or self.high < 1

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low)

    @property
    def times(self) -> str:
        return f"{number(self.value)}×"

    @property
    def interval(self) -> str:
        return f"{number(self.low)} to {number(self.high)}"


def time_ratio(pairs: Sequence[tuple[Blocks, Blocks]], separate_runs: bool = False) -> Ratio:
    """The first side's mean step time over the second's. A pair is two processes, one of each side.

    Between separate runs the machine's state moves all seeds alike, so more seeds don't average that out.
    """
    count = len(pairs)
    logs = np.log([np.mean(first) / np.mean(second) for first, second in pairs])
    within = np.mean(
        [_variance_of_log_mean(first) + _variance_of_log_mean(second) for first, second in pairs]
    )
    between = np.var(logs, ddof=1) if count > 1 else 0.0
    allowance = 2 * PROCESS_SPREAD**2
    if count >= ENOUGH_SEEDS:
        margin = stdtrit(count - 1, _UPPER_TAIL) * np.sqrt(max(between, within) / count)
        uncounted = allowance
    else:
        margin = ndtri(_UPPER_TAIL) * np.sqrt(max(between, within + allowance) / count)
        uncounted = allowance * (1 - 1 / count)
    if separate_runs:
        margin = np.hypot(margin, ndtri(_UPPER_TAIL) * np.sqrt(uncounted))
    return Ratio(*np.exp(logs.mean() + np.array([0, -margin, margin])).tolist())


def _variance_of_log_mean(blocks: Blocks) -> float:
    return float(np.var(blocks, ddof=1) / len(blocks) / np.mean(blocks) ** 2) if len(blocks) > 1 else 0.0
