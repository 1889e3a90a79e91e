"""A table's text: its lines, its separator, its header and the columns named there."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from stepmark.suite.data.table_cells import Names, is_number, loosely, parse_number, quoted, tidy
from stepmark.suite.errors import InputError, nearest

MAX_TABLE_BYTES = 2**30
MAX_LINES = 20_000_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_COLUMNS = 20_000
HEADER_WITHIN_LINES = 100
SURELY_DATA_CELLS = 20  # a row with more numbers ends the search, which is slow on a wide table
SEPARATORS = ",;\t|"
SAVE_AS_UTF8 = 'save it as UTF-8 text ("CSV UTF-8" in a spreadsheet)'


@dataclass(frozen=True)
class Table:
    path: Path
    text: str
    separator: str  # " " means any run of spaces
    names: tuple[str, ...]  # "" for a column without one
    header_line: int  # the header's last line, counted from 1
    titles: tuple[tuple[int, list[str]], ...]  # the rows above the header, with their lines

    @cached_property
    def by_name(self) -> Names:
        return Names(self.names)

    @property
    def index_columns(self) -> int:
        """How many columns stand before the first name, as a data frame's index does."""
        return next((column for column, name in enumerate(self.names) if name), 0)

    def body(self) -> Iterator[str]:
        return islice(_lines(self.path, self.text), self.header_line, None)

    def error(self, line: int, problem: str, column: int | None = None) -> InputError:
        if column is None:
            return InputError(f"{self.path}, line {line}: {problem}")
        name = repr(self.names[column]) if self.names[column] else column + 1
        return InputError(f"{self.path}, line {line}, column {name}: {problem}")

    def column(self, name: str) -> int:
        places = self.by_name.places_of(name)
        if not places:
            advice = nearest(name, filter(None, self.names))
            raise self.error(self.header_line, f"the header has no column {name!r}; {advice}")
        if len(places) > 1:
            both = f"columns {places[0] + 1} and {places[1] + 1} are both named {name!r}"
            raise self.error(self.header_line, f"{both}; rename one")
        return places[0]


def split_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, and how many lines have been read by its end: a quoted cell may span several."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, cells


def open_table(path: Path, wanted: Sequence[str]) -> Table:
    """The header is the row near the top that has the most `wanted` names, and then the most words."""
    text = _read_text(path)
    declared = re.match(r'"?sep=([^\w\s"])', text, re.IGNORECASE)
    wanted_names = {loosely(name) for name in wanted}
    best, best_score = None, (0, 0)
    for separator in dict.fromkeys(f"{declared[1] if declared else ''}{SEPARATORS} "):
        rows = _top_rows(path, text, separator)
        for place, (line, cells) in enumerate(rows):
            if separator == " ":
                cells = cells[1:] if cells[:1] in (["#"], ["%"]) else cells
            filled = [cell for cell in cells if cell.strip()]
            if len(filled) < 2:
                continue
            matches = len(wanted_names & {loosely(cell) for cell in filled})
            words = sum(any(map(str.isalpha, cell)) and not is_number(cell) for cell in filled)
            possible = (matches or 2 * words > len(filled)) and (
                separator != " " or _heads_spaced_columns(cells, rows[place + 1 :])
            )
            if possible and (matches, words) > best_score:
                best_score = (matches, words)
                best = Table(path, text, separator, tuple(map(_name, cells)), line, tuple(rows[:place]))
            elif len(filled) - words > SURELY_DATA_CELLS:
                break
    if best is None:
        raise InputError(
            f"{path}: no header in the first {HEADER_WITHIN_LINES} lines; a table needs a row that names "
            "two or more columns, with commas, semicolons, tabs, bars or spaces between them"
        )
    return best


def refuse_unnamed_measurements(table: Table) -> None:
    """Columns before the first name are skipped as an index, unless fractions show that they are data."""
    with suppress(csv.Error):  # reading the rows reports it, with its line
        for count, cells in split_rows(islice(table.body(), HEADER_WITHIN_LINES), table.separator):
            for column, cell in enumerate(cells[: table.index_columns]):
                if (parse_number(cell, ".") or parse_number(cell, ",") or 0) % 1:
                    problem = (
                        f"{quoted(cell)} is in a column with no name; name it, or list `inputs` to skip it"
                    )
                    raise table.error(table.header_line + count, problem, column)


def _top_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    rows = []
    with suppress(csv.Error):  # under the wrong separator, a quote may never close
        for line, cells in split_rows(islice(_lines(path, text), HEADER_WITHIN_LINES), separator):
            if len(cells) > MAX_COLUMNS:
                raise InputError(f"{path}, line {line}: more than the limit of {MAX_COLUMNS:,} columns")
            rows.append((line, cells))
    return rows


def _heads_spaced_columns(cells: list[str], below: list[tuple[int, list[str]]]) -> bool:
    """Spaces are also in titles and names, so they only count as separators above a row of numbers."""
    following = next((row for _, row in below if row), [])
    plain = not set(SEPARATORS) & set("".join(cells))
    return plain and len(following) == len(cells) and any(map(is_number, following))


def _name(cell: str) -> str:
    # "Unnamed: 0" is what pandas calls an index that it has read back and saved again.
    return "" if re.fullmatch(r"#|Unnamed: [\d.]+", tidy(cell)) else tidy(cell)


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_TABLE_BYTES / 2**30:g} GiB for a table")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the file is not in UTF-8; {SAVE_AS_UTF8}") from None
    if "\0" in text:
        raise InputError(f"{path}: has zero bytes, so it is binary or UTF-16; {SAVE_AS_UTF8}")
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: more than the limit of {MAX_LINES:,} lines")
    return text


def _lines(path: Path, text: str) -> Iterator[str]:
    """A piece at a time, because all lines at once would take several times the text's memory."""
    start = 0
    while start < len(text):
        reach = start + MAX_LINE_CHARACTERS + 1
        end = text.rfind("\n", start, reach) + 1 if reach <= len(text) else len(text)
        if not end:
            line = text.count("\n", 0, start) + 1
            raise InputError(f"{path}, line {line}: over the limit of {MAX_LINE_CHARACTERS:,} characters")
        yield from io.StringIO(text[start:end])
        start = end
