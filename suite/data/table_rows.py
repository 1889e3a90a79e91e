"""A table's rows as arrays. Clean blocks go through NumPy's parser; the rest are read cell by cell."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice

import numpy as np

from stepmark.suite.aliases import Array
from stepmark.suite.data.table_cells import (
    FLOAT32_MAX,
    OTHER_MARK,
    DecimalMark,
    cell_problem,
    doubt_about,
    is_number,
    parse_column,
    parse_number,
    quoted,
)
from stepmark.suite.data.table_text import Table, split_rows
from stepmark.suite.data.table_totals import TotalsFinder
from stepmark.suite.errors import InputError

MAX_VALUES = 250_000_000
BLOCK_CELLS = 20_000
SETTLE_WITHIN_LINES = 25_000
SWAP_MARKS = str.maketrans(",.", ".,")


@dataclass(frozen=True)
class Rows:
    numbers: Array  # float64 [N, numeric columns]
    lines: Array  # where each row is in the file
    mark: DecimalMark
    labels: tuple[str, ...]  # the label column's distinct cells
    label_codes: Array  # each row's place in `labels`


@dataclass(frozen=True)
class Block:
    lines: Sequence[int]
    numbers: Array
    texts: dict[int, Sequence[str]]  # every column that is not read as numbers


def read_rows(table: Table, numeric: Sequence[int], label: int | None, decimal: DecimalMark | None) -> Rows:
    most_rows = table.text.count("\n") + 1 - table.header_line
    if most_rows * len(numeric) > MAX_VALUES:
        raise InputError(f"{table.path}: more than the limit of {MAX_VALUES:,} values (lines × columns used)")
    reader = BlockReader(table, numeric, label, decimal or ".", mark_is_given=bool(decimal))
    reader.refuse_rows_above_header()
    if not decimal:
        reader = replace(reader, mark=reader.find_mark())

    numbers = np.empty((most_rows, len(numeric)))
    lines, codes = np.empty(most_rows, np.int32), np.empty(most_rows, np.int32)
    labels: dict[str, int] = {}
    totals = TotalsFinder(table)
    count = 0
    for block in reader.blocks():
        rows = slice(count, count := count + len(block.lines))
        numbers[rows], lines[rows] = block.numbers, block.lines
        for column, cells in block.texts.items():
            if column == label:
                codes[rows] = [labels.setdefault(cell, len(labels)) for cell in cells]
            else:
                totals.note_words(column, cells, block.lines)
    if not count:
        raise table.error(table.header_line, "there are no rows below this header")
    totals.refuse(numbers[:count], lines[:count])
    return Rows(numbers[:count], lines[:count], reader.mark, tuple(labels), codes[:count])


@dataclass(frozen=True)
class BlockReader:
    table: Table
    numeric: Sequence[int]
    label: int | None
    mark: DecimalMark
    mark_is_given: bool

    def refuse_rows_above_header(self) -> None:
        """Sorting a whole sheet moves its header down, and the rows above it must not pass for titles."""
        for line, cells in self.table.titles:
            if len(cells) > max(*self.numeric, self.label or 0) and all(
                is_number(cells[column]) for column in self.numeric
            ):
                header = f"the header on line {self.table.header_line}"
                raise self.table.error(
                    line, f"a row of data stands above {header}; move it below, or delete it"
                )

    def find_mark(self) -> DecimalMark:
        """The first number that can be read in only one way settles the decimal mark for the file."""
        table, doubt, give_up = self.table, None, float("inf")
        marks = {".", ","} if '"' in table.text else {".", ","} - {table.separator}
        if not any(mark in table.text for mark in marks):
            return "."
        for line, cells in self._rows(table.body(), table.header_line):
            if line > give_up:
                break
            for column in self.numeric:
                cell = cells[column]
                if "." not in cell and "," not in cell:
                    continue
                as_point, as_comma = parse_number(cell, "."), parse_number(cell, ",")
                if (as_point is None) != (as_comma is None):
                    return "," if as_point is None else "."
                if as_point is not None and "." in cell and table.separator in ", ":
                    return "."  # programs that separate like this write decimal points
                if not doubt and (problem := doubt_about(cell)):
                    doubt = table.error(line, f"{problem}, and no number near it settles that", column)
                    give_up = line + SETTLE_WITHIN_LINES
        if doubt:
            raise doubt
        return "."

    def blocks(self) -> Iterator[Block]:
        body, done = self.table.body(), self.table.header_line
        while lines := list(islice(body, max(100, BLOCK_CELLS // len(self.table.names)))):
            if block := self._read_clean(lines, done):
                done += len(lines)
                yield block
                continue
            rows = list(self._rows(chain(lines, body), done, until=done + len(lines)))
            done = max(done + len(lines), rows[-1][0] if rows else 0)  # a quoted cell may run past the block
            if rows:
                yield self._read_cells(rows)

    @cached_property
    def layout(self) -> np.dtype:
        numeric = set(self.numeric)
        return np.dtype(
            [(str(column), float if column in numeric else object) for column in range(self.last_named + 1)]
        )

    def _read_clean(self, lines: list[str], done: int) -> Block | None:
        """None unless each line is empty or a full row of plain, finite numbers; `_read_cells` decides."""
        separator = self.table.separator
        blank = f"{separator} \n"
        filled = [line.strip(blank).strip() for line in lines]
        places: Sequence[int] = range(done + 1, done + 1 + len(lines))
        if not all(filled):
            lines, places = list(compress(lines, filled)), list(compress(places, filled))
        text = "".join(lines)
        if not lines or ' "' in text or lines[-1].count('"') % 2:
            return None
        if self.mark == ",":
            lines = text.translate(SWAP_MARKS).split("\n")[: len(lines)]
            separator = separator.translate(SWAP_MARKS)
        if self.reads_last_named and lines[0].rstrip("\n").endswith(separator):
            lines = [line.rstrip(f"{separator}\n") for line in lines]
        try:
            delimiter = None if separator == " " else separator
            parsed = np.loadtxt(
                lines, self.layout, comments=None, delimiter=delimiter, quotechar='"', ndmin=1
            )
        except ValueError:
            return None
        numbers = np.column_stack([parsed[str(column)] for column in self.numeric])
        texts = {column: parsed[str(column)].tolist() for column in self.text_columns}
        unnamed = (texts.get(column, ()) for column in self.unnamed_columns)
        if len(parsed) != len(lines) or not _fit_float32(numbers) or any(map(any, unnamed)):
            return None
        if self.mark == "," and self.label is not None:
            texts[self.label] = [cell.translate(SWAP_MARKS) for cell in texts[self.label]]
        return Block(places, numbers, texts)

    def _read_cells(self, rows: list[tuple[int, list[str]]]) -> Block:
        lines = [line for line, _ in rows]
        columns = list(zip(*(cells for _, cells in rows), strict=True))
        numbers = np.column_stack([parse_column(columns[column], self.mark) for column in self.numeric])
        if not _fit_float32(numbers):
            row, place = np.argwhere(~(np.abs(numbers) <= FLOAT32_MAX))[0]
            column = self.numeric[place]
            raise self._cell_error(lines[row], column, columns[column][row], numbers[:, place])
        if not self.mark_is_given:
            for column in self.numeric:
                self._refuse_stray_mark(column, columns[column], lines)
        return Block(lines, numbers, {column: columns[column] for column in self.text_columns})

    def _refuse_stray_mark(self, column: int, cells: Sequence[str], lines: list[int]) -> None:
        """Among 1,231 and 0,98, a lone 1.234 is likelier a slip than a thousand and more."""
        text, other = "".join(cells), OTHER_MARK[self.mark]
        if self.mark in text and other in text:
            grouped = [row for row, cell in enumerate(cells) if other in cell]
            if all(doubt_about(cells[row]) for row in grouped):
                problem = (
                    f'{doubt_about(cells[grouped[0]])}; other cells here have the decimal mark "{self.mark}"'
                )
                raise self.table.error(lines[grouped[0]], f"{problem}, so correct it if it is a slip", column)

    def _cell_error(self, line: int, column: int, cell: str, values: Array) -> InputError:
        problem = cell_problem(cell, self.mark) or f"{quoted(cell)} is not a number"
        if cell.strip() == self.table.names[column]:
            problem = "the header is repeated here; delete this line"
        elif cell.strip() and not is_number(cell) and len(values) > 1 and np.isnan(values).all():
            problem = (
                f"{quoted(cell)} is not a number, nor are the cells below it; write the column as plain "
                "numbers, or leave it out by listing `inputs` (only class labels may be text)"
            )
        return self.table.error(line, problem, column)

    def _rows(
        self, lines: Iterator[str], done: int, until: float = float("inf")
    ) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not empty, each with a cell for every column, up to the line `until`."""
        table, line = self.table, done
        width, unnamed = len(table.names), self.unnamed_columns
        try:
            for count, cells in split_rows(lines, table.separator):
                start, line, text = line + 1, done + count, "".join(cells)
                if "\n" in text:
                    self._refuse_open_quote(start, cells)
                if text.strip():
                    if len(cells) != width or (unnamed and any(cells[column] for column in unnamed)):
                        cells = self._fitted(line, cells)
                    yield line, cells
                if line >= until:
                    return
        except csv.Error:
            limit = f"{csv.field_size_limit():,} characters"
            raise table.error(line + 1, f'a cell runs on for over {limit}; is a " never closed?') from None

    def _refuse_open_quote(self, line: int, cells: list[str]) -> None:
        """A stray quote swallows the rows up to the next one, which would drop them without a word."""
        separator = self.table.separator
        for cell in cells:
            for part in cell.split("\n")[1:]:
                pieces = part.split(None if separator == " " else separator)
                if len(pieces) > max(*self.numeric, 1) and any(map(is_number, pieces)):
                    raise self.table.error(line, 'a " opens a cell that runs into the next rows; close it')

    def _fitted(self, line: int, cells: list[str]) -> list[str]:
        """A row may have more or fewer empty cells at its end than the header, and differ in nothing else."""
        names = self.table.names
        last, longer = self.last_named, len(cells) > len(names)
        # Cells that were pushed to the right would go unnoticed in a last column that nobody reads.
        pushed = longer and cells[last].strip() and not self.reads_last_named
        if len(cells) <= last or pushed or "".join(cells[len(names) :]).strip():
            fix = "fill in what is missing, or delete the line if it is a note"
            if longer:
                fix = f"put quotes around any cell with a {self.table.separator!r} in it, or name the column"
            count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
            shown = quoted(self.table.separator.join(cells))
            raise self.table.error(line, f"{shown} has {count} where the header has {last + 1}; {fix}")
        cells = (cells + [""] * len(names))[: len(names)]
        for column in self.unnamed_columns:
            if cells[column].strip():
                problem = f"{quoted(cells[column])} is in a column with no name; name or delete the column"
                raise self.table.error(line, problem, column)
        return cells

    @cached_property
    def last_named(self) -> int:
        return max(column for column, name in enumerate(self.table.names) if name)

    @cached_property
    def reads_last_named(self) -> bool:
        return self.last_named in (*self.numeric, self.label)

    @cached_property
    def text_columns(self) -> list[int]:
        return sorted(set(range(self.last_named + 1)) - set(self.numeric))

    @cached_property
    def unnamed_columns(self) -> list[int]:
        """Those that must be empty: all without a name, except an index."""
        names = self.table.names
        return [column for column in range(self.table.index_columns, len(names)) if not names[column]]


def _fit_float32(numbers: Array) -> bool:
    return bool((np.abs(numbers) <= FLOAT32_MAX).all())
