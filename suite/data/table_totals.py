"""Finds a spreadsheet's totals rows, which would otherwise be trained on as if they were measurements."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stepmark.suite.aliases import Array
from stepmark.suite.data.table_text import Table

# These may be ordinary values too, so they count only when they stand once, at the foot of the table.
SUMMARY_WORDS = frozenset(
    {
        "total",
        "totals",
        "totale",
        "totaal",
        "sum",
        "suma",
        "summe",
        "somme",
        "gesamt",
        "итого",
        "合计",
        "合計",
    }
    | {"average", "avg", "mean", "median", "mittelwert", "moyenne", "min", "max"}
)
SUBTOTAL_WORDS = frozenset({"subtotal", "sub-total", "grand total", "zwischensumme", "sous-total", "小计"})
FOOT_ROWS = 5
ANY_WORD = re.compile("|".join(sorted(SUMMARY_WORDS | SUBTOTAL_WORDS)))


class TotalsFinder:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.counts: Counter[tuple[int, str]] = Counter()
        self.last_lines: dict[tuple[int, str], int] = {}

    def note_words(self, column: int, cells: Sequence[str], lines: Sequence[int]) -> None:
        if not ANY_WORD.search("\n".join(set(cells)).lower()):
            return
        for cell, line in zip(cells, lines, strict=True):
            word = cell.lower().strip(" :")
            if word in SUMMARY_WORDS or word in SUBTOTAL_WORDS:
                self.counts[column, word] += 1
                self.last_lines[column, word] = line

    def refuse(self, numbers: Array, lines: Array) -> None:
        foot = lines[-FOOT_ROWS:][0]
        for (column, word), line in self.last_lines.items():
            if word in SUBTOTAL_WORDS or (line >= foot and self.counts[column, word] == 1):
                raise self.table.error(line, f"{word!r} marks a row of totals; delete the row", column)
        sums = Counter(row for values in numbers.T if (row := _row_of_sum(values)) is not None)
        for row, columns in sums.most_common(1):
            if 2 * columns >= numbers.shape[1]:
                raise self.table.error(lines[row], "this row is the total of the others; delete it")


def _row_of_sum(values: Array) -> int | None:
    """The row that equals the sum of the rest, to within a sheet's rounding."""
    sizes = np.abs(values)
    row = int(sizes.argmax())
    size, sizes[row] = sizes[row], 0
    # It must also dwarf the rest: 3 ends 0, 1, 2, 3 and 1024 ends 1, 2, 4, ..., and neither is a total.
    if size > 2.1 * sizes.max() and abs(values.sum() - 2 * values[row]) <= 1e-3 * size:
        return row
    return None
