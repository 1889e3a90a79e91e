"""What one cell of a table means: a number in either decimal convention, or a column's name."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np

from stepmark.suite.aliases import Array

DecimalMark: TypeAlias = Literal[".", ","]

OTHER_MARK: dict[DecimalMark, DecimalMark] = {".": ",", ",": "."}
FLOAT32_MAX = float(np.finfo(np.float32).max)
MISSING = frozenset({"na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "#nv", "\\n", "?", "-", "–", "—"})


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    # Thousands come in threes, with the other mark, an apostrophe or one of the spaces between them.
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{other}'’ \u00a0\u202f\u2009])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(rf"[-+]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_NUMBERS = {mark: _number_pattern(mark, other) for mark, other in OTHER_MARK.items()}


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    match = _NUMBERS[mark].fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if not match:
        return None
    digits = match[0].replace(match["gap"], "") if match["gap"] else match[0]
    return float(digits.replace(",", "."))


def parse_column(cells: Sequence[str], mark: DecimalMark) -> Array:
    """`parse_number` for many cells, and faster. Cells that are not numbers are not finite."""
    text, other = "".join(cells), OTHER_MARK[mark]
    # float() takes underscores, and would take the other mark wherever it stands once that is removed.
    if "_" not in text and (other not in text or all(map(_NUMBERS[mark].fullmatch, cells))):
        marked = "," in text or other in text
        plain = [cell.replace(other, "").replace(",", ".") for cell in cells] if marked else cells
        with suppress(ValueError):
            return np.fromiter(map(float, plain), float, len(cells))
    return np.array([parse_number(cell, mark) for cell in cells], float)


def is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def doubt_about(cell: str) -> str | None:
    """The question that a cell such as 1.234 or 1,234 raises. None if it has one reading at most."""
    as_point, as_comma = parse_number(cell, "."), parse_number(cell, ",")
    if as_point is None or as_comma is None or as_point == as_comma:
        return None
    return f'{quoted(cell)} may mean {as_point:g} (set decimal = ".") or {as_comma:g} (set decimal = ",")'


def cell_problem(cell: str, mark: DecimalMark) -> str | None:
    """Why a cell can't be used as a number, and the fix."""
    value, shown = parse_number(cell, mark), quoted(cell)
    if value is not None:
        return None if abs(value) <= FLOAT32_MAX else f"{shown} does not fit in float32; rescale the column"
    if missing := missing_problem(cell):
        return missing
    if cell.strip().lstrip("+-").lower() in ("inf", "infinity", "∞"):
        return f"{shown} is not finite; give a number or delete the row"
    if is_number(cell):
        return (
            f'{shown} is not a number when the decimal mark is "{mark}"; '
            f'use one mark throughout, or set decimal = "{OTHER_MARK[mark]}" if that is the file\'s'
        )
    if re.fullmatch(r"#[A-Z0-9/]+[!?]|#+", cell.strip()):
        return f"{shown} is a spreadsheet's error value; correct the cell there and save again"
    if re.search(r"\d", cell):
        return f"{shown} is not a number; write it plainly, like -1{mark}5, with no unit, % or currency sign"
    return f"{shown} is not a number; correct it, or delete the row if it holds units, totals or a note"


def missing_problem(cell: str) -> str | None:
    if not cell.strip():
        return "the cell is empty; fill it in or delete the row"
    if cell.strip().lower() in MISSING:
        return f"{quoted(cell)} marks a missing value; fill it in or delete the row"
    return None


def quoted(cell: str) -> str:
    cell = cell.strip()
    return repr(cell if len(cell) <= 40 else f"{cell[:40]}...")


def tidy(cell: str) -> str:
    """Text without what an editor doesn't show: stray spaces, and how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", cell)).split())


def loosely(name: str) -> str:
    """A name without its case, its choice of word gaps, and the # that numpy.savetxt puts before a header."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold()).lstrip("# ")


class Names:
    """Finds columns or arrays by name. The exact spelling wins, because `t` and `T` may both be there."""

    def __init__(self, names: Sequence[str]) -> None:
        self.exact: dict[str, list[int]] = {}
        self.loose: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if name:
                self.exact.setdefault(tidy(name), []).append(place)
                self.loose.setdefault(loosely(name), []).append(place)

    def places_of(self, name: str) -> list[int]:
        return self.exact.get(tidy(name)) or self.loose.get(loosely(name), [])
