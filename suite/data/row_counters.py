"""Finds a column that numbers a table's rows. In a sorted table, it gives the target away."""

import numpy as np

from stepmark.suite.aliases import Array

# Fewer measurements than this are evenly spaced by chance too often.
FEWEST_ROWS = 6
# A counter that has lost rows keeps at least this share of its numbers.
LEAST_KEPT = 0.25
# The most that a column of measurements may be likely to pass for a shuffled counter.
CHANCE = 1e-6


def counts_rows(values: Array) -> bool:
    if len(values) < FEWEST_ROWS:
        return False
    # The first rows clear nearly every column of measurements, which saves going through a long one.
    first, step = values[:FEWEST_ROWS], (values[-1] - values[0]) / (len(values) - 1)
    if (first % 1).any() and abs(first[1] - first[0] - step) > abs(step) / 2:
        return False
    return _steps_evenly(values) or _never_repeats(values)


def _steps_evenly(values: Array) -> bool:
    line, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    return bool(np.abs(values - line).max() < 1e-3 * abs(step))


def _never_repeats(values: Array) -> bool:
    """Whole numbers so close together that, were they measured, two would be equal."""
    if (values % 1).any() or np.abs(values).max() > 2**53:
        return False
    gaps = np.diff(np.sort(values)).astype(np.int64)
    if not gaps.all():
        return False
    numbers = gaps.sum() // np.gcd.reduce(gaps) + 1
    # No distribution over that many numbers avoids a repeat more often than the uniform one.
    log_chance = np.log1p(-np.arange(len(values)) / numbers).sum()
    return bool(len(values) >= LEAST_KEPT * numbers and log_chance < np.log(CHANCE))
