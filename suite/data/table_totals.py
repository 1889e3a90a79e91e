"""Finds a spreadsheet's rows of totals, subtotals and means, which would be trained on as measurements."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stepmark.suite.aliases import Array

ROUNDING = 1e-3  # of a sum, in a sheet that shows rounded numbers
DWARFS = 2.1  # 3 ends 0, 1, 2, 3 and 1024 ends 1, 2, 4, ..., and neither is a total


def find_totals(columns: Sequence[Array]) -> int | None:
    """A row that sums others in half of the columns or more, or that ends the table and sums up in all."""
    for find, fewest in ((_total, 1), (_subtotals, 2)):
        for rows, votes in Counter(filter(None, map(find, columns))).most_common(1):
            if votes >= max(fewest, len(columns) / 2):
                return rows[0]
    foot = range(max(6, len(columns[0]) - 3), len(columns[0])) if len(columns) > 1 else ()
    return next((row for row in foot for by in (1, row) if _sums_up(columns, row, by)), None)


def _total(values: Array) -> tuple[int, ...]:
    row = int((sizes := np.abs(values)).argmax())
    size, sizes[row] = sizes[row], 0
    return (
        (row,)
        if size > DWARFS * sizes.max() and abs(values.sum() - 2 * values[row]) <= ROUNDING * size
        else ()
    )


def _subtotals(values: Array) -> tuple[int, ...]:
    """Rows that each sum those since the last: one that dwarfs them, or else three that differ."""
    found, start, total, largest = {}, 0, 0.0, max(values.max(), -values.min())
    for row, value in enumerate(values[:100_000]):
        if total and abs(value - total) <= ROUNDING * abs(total):
            found |= {value: row} if row > start + 1 else {}
            if len(found) == 3 or abs(value) > DWARFS * np.abs(values[start:row]).max():
                return tuple(found.values())
            start, total = row + 1, 0.0
        elif abs(total := total + value) > 2 * largest:
            break
    return ()


def _sums_up(columns: Sequence[Array], row: int, divisor: int) -> bool:
    """The row is the sum above it over `divisor` to its last digit, and no other row comes near that."""
    results = []
    for values in columns:
        results.append(values[:row].sum() / divisor)
        decimals = len(np.format_float_positional(values[row], 12, fractional=False).partition(".")[2])
        if abs(values[row] - results[-1]) > 0.51 * 10.0**-decimals:
            return False
    numbers = np.column_stack(columns)[: row + 1]
    distances = (np.abs(numbers - results) / (numbers.std(axis=0) + 1e-300)).max(axis=1)
    return bool(20 * distances[-1] < distances[:-1].min())
