"""A table's rows as a pandas frame whose index is their line numbers."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import pandas as pd

from stepmark.suite.data.table_cells import FLOAT32_MAX, cell_problem, doubt_about, readings
from stepmark.suite.data.table_text import MAX_VALUES, Table, check_limit
from stepmark.suite.data.table_totals import find_totals

OPTIONS: dict[str, Any] = {
    "header": None,
    "quoting": csv.QUOTE_NONE,
    "keep_default_na": False,
    "na_values": [""],
}
if pd.__version__.startswith(("2.", "3.0.")):  # later versions round correctly without being asked
    OPTIONS["float_precision"] = "round_trip"


def read_rows(
    table: Table, numeric: list[int], used: list[int], decimal: str | None
) -> tuple[pd.DataFrame, str]:
    """Columns by their place, as floats if in `numeric` and otherwise as text, and the decimal mark."""
    check_limit(table.path, (len(table.lengths) - table.header_line) * len(numeric), MAX_VALUES, "values")
    header = table.header_line
    for line, cells in table.rows(0, header - 1):  # sorting a whole sheet moves its header down
        if len(cells) > max(used) and all(readings(cells[column]) for column in numeric):
            raise table.error(line, f"a row of data stands above the header on line {header}; move it below")
    mark = decimal or _find_mark(table, numeric)
    frame = _read_frame(table, numeric, used, mark)
    if frame.empty:
        raise table.error(header, "there are no rows below this header")
    for column in frame.columns[table.index_columns :].astype(int):
        for line in () if table.names[column] else frame[column].dropna().index[:1]:
            raise table.error(line, "a value is in a column with no name; name it", column)
    for column in numeric:
        frame[column] = _numbers(table, frame[column], column, mark, guessed=not decimal)
    if (row := find_totals([frame[column].to_numpy() for column in numeric])) is not None:
        raise table.error(frame.index[row], "this row is a total or a summary of other rows; delete it")
    return frame, mark


def _find_mark(table: Table, numeric: list[int]) -> str:
    """The first number that can be read in only one way settles the decimal mark for the file."""
    doubt, marked = None, b"." in table.text or (b'"' if table.separator == "," else b",") in table.text
    for line, cells in table.rows(table.header_line) if marked else ():
        for column in numeric:
            if column < len(cells) and ("." in (cell := cells[column]) or "," in cell):
                marks = list(readings(cell))
                if len(marks) == 1 or (marks and "." in cell and table.separator in ", "):
                    return marks[0]  # programs that separate with commas or spaces write decimal points
                if not doubt and (problem := doubt_about(cell)):
                    doubt, give_up = table.error(line, problem, column), line + 25_000
        if doubt and line >= give_up:
            break
    if doubt:
        raise doubt
    return "."


def _read_frame(table: Table, numeric: list[int], used: list[int], mark: str) -> pd.DataFrame:
    above, below = np.split(table.lengths, [table.header_line])
    body, lines = table.text[above.sum() :], np.flatnonzero(below > 1) + len(above) + 1
    separator, width, floats = table.separator, len(table.names), set(numeric)
    # pandas fills up short rows and does not count lines, so it is given only full rows of one line each.
    outline = body.translate(None, bytes(set(range(256)) - set(f'{separator}"\n'.encode())))
    full = outline.count(f"{separator * (width - 1)}\n".encode())
    if separator not in ",;\t|" or full != len(lines) or len(outline) != len(below) + full * (width - 1):
        width = max(column for column, name in enumerate(table.names) if name) + 1
        rows = dict(_full_rows(table, numeric, used, width))
        body, lines, separator = "\n".join(rows.values()).encode(), np.array(list(rows)), "\0"
    frame = _parse(body, separator, mark, [float if place in floats else object for place in range(width)])
    frame.index = pd.Index(lines)
    for column in frame.select_dtypes(exclude=float):
        frame[column] = frame[column].str.strip().replace("", None)
    return frame.dropna(how="all")


def _parse(body: bytes, separator: str, mark: str, types: list[type]) -> pd.DataFrame:
    """A column of floats comes as text if pandas finds anything else in it."""
    options = {"sep": separator, "decimal": mark, "skipinitialspace": b" " in body, **OPTIONS}
    with NamedTemporaryFile(prefix="stepmark-") as file:  # pandas reads a file on all cores, and bytes on one
        # Unless a fraction heads its column, pandas takes TRUE for 1, and -0 for an integer without a sign.
        file.writelines([separator.join(["1e-1"] * len(types)).encode(), b"\n", body])
        file.flush()
        if not any(letter in body for letter in b"uUlL"):  # with no true or false, it may read in pieces
            with suppress(ValueError):
                return pd.read_csv(file.name, dtype=dict(enumerate(types)), **options)[1:]
        texts = {place: kind for place, kind in enumerate(types) if kind is object}
        return pd.read_csv(file.name, dtype=texts, low_memory=False, **options)[1:]


def _full_rows(table: Table, numeric: list[int], used: list[int], width: int) -> Iterator[tuple[int, str]]:
    """A row may have more or fewer empty cells at its end than the header, and differ in nothing else."""
    end = table.header_line
    for line, cells in table.rows(table.header_line):
        for part in (part for cell in cells for part in cell.split("\n")[1:]) if line > end + 1 else ():
            pieces = part.split(None if table.separator == " " else table.separator)
            if len(pieces) > max(*numeric, 1) and any(map(readings, pieces)):
                raise table.error(end + 1, 'a " opens a cell that runs into the next rows; close it')
        end = line
        if "".join(cells).strip():
            # Cells that were pushed to the right would go unnoticed in a last column that nobody reads.
            pushed = len(cells) > len(table.names) and width - 1 not in used
            if len(cells) < width or "".join(cells[width - 1 if pushed else width :]).strip():
                count = f"{table.separator.join(cells)[:40]!r} has {len(cells)} cell{'s' * (len(cells) > 1)}"
                raise table.error(line, f"{count} where the header has {width}; correct or delete the row")
            yield line, "\0".join(cells[:width]).replace("\n", "\v")


def _numbers(table: Table, cells: pd.Series, column: int, mark: str, guessed: bool) -> pd.Series:
    values = cells
    if cells.dtype != float:
        cells = cells.fillna("")
        values = cells.map({cell: readings(cell).get(mark, np.nan) for cell in cells.unique()})
    for line in cells.index[~(np.abs(values.to_numpy()) <= FLOAT32_MAX)][:1]:
        cell = next(row for end, row in table.rows(table.header_line) if end == line)[column].strip()
        repeated = cell == table.names[column] and "the header is repeated here; delete this line"
        raise table.error(line, repeated or cell_problem(cell, mark), column)
    if guessed and cells.dtype != float:
        # Among 1,231 and 0,98, a lone 1.234 is likelier a slip than a thousand and more.
        stretch = (cells.index - table.header_line - 1) // max(100, 20_000 // len(table.names))
        for _, near in cells.groupby(stretch):
            grouped = near[near.str.contains(".,".replace(mark, ""), regex=False)]
            if len(grouped) and mark in "".join(near) and all(map(doubt_about, grouped)):
                raise table.error(grouped.index[0], f"{doubt_about(grouped.iloc[0])}; is it a slip?", column)
    return values
