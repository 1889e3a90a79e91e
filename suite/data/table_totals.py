"""Finds a spreadsheet's rows of totals, subtotals and means, which would be trained on as measurements."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import isclose

import numpy as np

from stepmark.suite.aliases import Array

ROUNDING = 1e-3  # of a sum, in a sheet that shows rounded numbers
DWARFS = 2.1  # 3 ends 0, 1, 2, 3 and 1024 ends 1, 2, 4, ..., and neither is a total
FEWEST_ABOVE = 6  # among fewer rows, one is their mean by chance too often
LONGEST_SEARCH = 100_000  # rows; a longer one would cost more than the reading


def find_totals(columns: Sequence[Array]) -> int | None:
    """A row that sums others in half of the columns, or one of the last three that sums up in all."""
    for find, fewest in ((_total, 1), (_subtotals, 2)):
        for rows, votes in Counter(rows for values in columns for rows in find(values)).most_common(1):
            if votes >= max(fewest, len(columns) / 2):
                return rows[0]
    foot = range(len(columns[0]))[FEWEST_ABOVE:][-3:] if len(columns) > 1 else ()
    for row in foot:
        if _sums_up(columns, row, 1) or _sums_up(columns, row, row) or _ranks(columns, row):
            return row
    return None


def _total(values: Array) -> Iterator[tuple[int, ...]]:
    row = int((sizes := np.abs(values)).argmax())
    size, sizes[row] = sizes[row], 0
    if size > DWARFS * sizes.max() and abs(values.sum() - 2 * values[row]) <= ROUNDING * size:
        yield (row,)


def _subtotals(values: Array) -> Iterator[tuple[int, ...]]:
    """Each sums the rows since the last. It takes one that dwarfs its rows, or several that differ."""
    found, start, total, largest = dict[float, int](), 0, 0.0, max(values.max(), -values.min())
    for row, value in enumerate(values[:LONGEST_SEARCH]):
        if total and abs(value - total) <= ROUNDING * abs(total):
            if row > start + 1 and float(f"{value:.1g}") != value:  # sums of one digit are met by chance
                found[value] = row
                if abs(value) > DWARFS * np.abs(values[start:row]).max():
                    yield (row,)
                if len(found) >= (2 if row >= len(values) - 2 else 3):
                    yield tuple(found.values())
                    return
            start, total = row + 1, 0.0
        elif abs(total := total + value) > 4 * largest:
            return


def _sums_up(columns: Sequence[Array], row: int, divisor: int) -> bool:
    """The row is the sum above it over `divisor`, to its last digit, and no other row comes near that."""
    own, others = 0.0, np.zeros(1)
    for values in columns:
        result = values[:row].sum() / divisor
        if (miss := abs(values[row] - result)) > 0.51 * _last_digit(values[row]):
            return False
        spread, grid = values[:row].std() or 1.0, min(map(_last_digit, values[row - FEWEST_ABOVE : row + 1]))
        # Coarse numbers meet by chance, so no match is closer than they can show. An exact mean shows more.
        miss = max(miss, grid / 2) if miss > 1e-6 * grid else grid / 2 / divisor
        own = max(own, miss / spread) if np.ptp(values[:row]) else own
        others = np.maximum(others, np.abs(values[:row] - result) / spread)
    margin = np.clip(600 / row, 3, 20)  # the more rows there are, the nearer some come
    return bool(own and margin * own < others.min())


def _ranks(columns: Sequence[Array], row: int) -> bool:
    """It is the least, the greatest or the median of the rows above, and too fine to be so by chance."""
    for statistic in (np.min, np.max, np.median) if row < LONGEST_SEARCH else ():
        if all(isclose(values[row], statistic(values[:row]), rel_tol=1e-12) for values in columns):
            is_copy = np.all([values[:row] == values[row] for values in columns], axis=0).any()
            steps = [
                np.ptp(values[:row]) / min(map(_last_digit, values[:FEWEST_ABOVE])) for values in columns
            ]
            return not is_copy and sum(count > 10 * row for count in steps) > 1
    return False


def _last_digit(value: float) -> float:
    return 10.0 ** -len(np.format_float_positional(value, 12, fractional=False, trim="-").partition(".")[2])
