"""A table's text: its lines, its separator and its header."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from stepmark.suite.aliases import Array
from stepmark.suite.data.table_cells import loosely, places_of, readings, tidy
from stepmark.suite.errors import InputError, nearest

MAX_TABLE_BYTES, MAX_LINES, MAX_LINE_BYTES, MAX_COLUMNS = 2**30, 20_000_000, 1_000_000, 20_000
MAX_VALUES = 250_000_000
TOP_LINES = 100
SAVE_AS_UTF8 = 'save it as UTF-8 text ("CSV UTF-8" in a spreadsheet)'


@dataclass(frozen=True)
class Table:
    path: Path
    text: bytes
    lengths: Array  # of each line in `text`, with its line end
    separator: str  # " " means any run of spaces
    names: tuple[str, ...] = ()  # "" for a column without one
    header_line: int = 0
    index_columns: int = 0  # how many stand before the first name, as a data frame's index does

    def rows(self, after: int, until: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """Each row's last line, counted from 1, and its cells."""
        lines: Iterator[str] = map(bytes.decode, islice(io.BytesIO(self.text), after, until))
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader, line = csv.reader(lines, delimiter=self.separator, skipinitialspace=True), after
        try:
            for cells in reader:
                yield (line := after + reader.line_num), cells
        except csv.Error:
            raise self.error(line + 1, 'a cell runs on and on; is a " never closed?') from None

    def error(self, line: int, problem: str, column: int | None = None) -> InputError:
        place = "" if column is None else f", column {self.names[column] or column + 1!r}"
        return InputError(f"{self.path}, line {line}{place}: {problem}")

    def columns(self, wanted: Sequence[str]) -> list[int]:
        chosen: list[int] = []
        for name, places in zip(wanted, places_of(wanted, self.names), strict=True):
            if not places:
                advice = nearest(name, filter(None, self.names))
                raise self.error(self.header_line, f"the header has no column {name!r}; {advice}")
            if len(places) > 1:
                both = f"columns {places[0] + 1} and {places[1] + 1}"
                raise self.error(self.header_line, f"{both} are both named {name!r}; rename one")
            if places[0] in chosen:
                raise self.error(self.header_line, "is asked for twice; use each column once", places[0])
            chosen.append(places[0])
        return chosen


def check_limit(path: Path, amount: int, limit: int, unit: str) -> None:
    if amount > limit:
        raise InputError(f"{path}: more than the limit of {limit:,} {unit}")


def open_table(path: Path, wanted: Sequence[str]) -> Table:
    """The header is the row near the top that has the most `wanted` names, and then the most words."""
    check_limit(path, path.stat().st_size, MAX_TABLE_BYTES, "bytes")
    try:
        text = path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the file is not in UTF-8; {SAVE_AS_UTF8}") from None
    if b"\0" in text:
        raise InputError(f"{path}: has zero bytes, so it is binary or UTF-16; {SAVE_AS_UTF8}")
    text += b"" if text.endswith(b"\n") else b"\n"
    ends = np.frombuffer(text, np.uint8) == ord("\n")
    check_limit(path, int(np.count_nonzero(ends)), MAX_LINES, "lines")
    lengths = np.diff(np.flatnonzero(ends).astype(np.int32), prepend=np.int32(-1))
    check_limit(path, lengths.max() - 1, MAX_LINE_BYTES, f"bytes in line {lengths.argmax() + 1}")
    declared = re.findall(r'(?i)^"?sep=([^\w\s"])', text[: lengths[0]].decode())
    tables = [Table(path, text, lengths, separator) for separator in [*declared, *",;\t| "]]
    if headers := [found for table in tables for found in _headers(table, set(map(loosely, wanted)))]:
        return max(headers, key=lambda header: header[0])[1]
    raise InputError(f"{path}: empty, or no header with two or more names in its first {TOP_LINES} lines")


def _headers(table: Table, wanted: set[str]) -> Iterator[tuple[tuple[int, int], Table]]:
    rows: list[tuple[int, list[str]]] = []
    with suppress(InputError):  # under the wrong separator, a quote may never close
        rows.extend(row for row in table.rows(0, TOP_LINES) if row[1])
    for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, [])], strict=False):
        check_limit(table.path, len(cells), MAX_COLUMNS, f"columns in line {line}")
        cells = cells[1:] if table.separator == " " and cells[0] in ("#", "%") else cells
        if len(filled := [cell for cell in cells if cell.strip()]) < 2:
            continue
        matches = len(wanted & set(map(loosely, filled)))
        words = sum(any(map(str.isalpha, cell)) and not readings(cell) for cell in filled)
        # Spaces are also in titles and names, so they only count as separators above a row of numbers.
        aligned = len(below) == len(cells) and any(map(readings, below)) and not {*",;|"} & {*"".join(cells)}
        if (matches or 2 * words > len(filled)) and (table.separator != " " or aligned):
            # "Unnamed: 0" is what pandas calls an index that it has read back and saved again.
            names = tuple(re.sub(r"^(#|Unnamed: [\d.]+)$", "", tidy(cell)) for cell in cells)
            first = next((column for column, name in enumerate(names) if name), 0)
            yield (matches, words), replace(table, names=names, header_line=line, index_columns=first)
        elif len(filled) - words > 20:  # surely data, and the search is slow on a wide table
            return
