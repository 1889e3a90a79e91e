"""What a table's cells mean: numbers in either decimal convention, and names."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import product

import numpy as np

FLOAT32_MAX = float(np.finfo(np.float32).max)
MISSING = {"", "na", "n/a", "n.a.", "nan", "null", "<na>", "#n/a", "#nv", "\\n", "?", "-", "–", "—"}
# Thousands come in threes, with the other mark, an apostrophe or one of the spaces between them.
WHOLE = r"(?:\d+|[1-9]\d{0,2}(?P<gap>(?!MARK)[.,'’ \u00a0\u202f\u2009])\d{3}(?:(?P=gap)\d{3})*)"
NUMBER = rf"[-+]?(?:{WHOLE}(?:MARK\d*)?|MARK\d+)(?:[eE][-+]?\d+)?"
NUMBERS = {mark: re.compile(NUMBER.replace("MARK", f"[{mark}]")) for mark in ".,"}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    found = {mark: match for mark, number in NUMBERS.items() if (match := number.fullmatch(cell))}
    return {mark: float(cell.replace(found[mark]["gap"] or "", "").replace(",", ".")) for mark in found}


def doubt_about(cell: str) -> str:
    """The question that a cell such as 1.234 or 1,234 raises, if it does."""
    values = readings(cell)
    choices = " or ".join(f'{value:g} (set decimal = "{mark}")' for mark, value in values.items())
    return f"{cell.strip()!r} may mean {choices}" if len(set(values.values())) > 1 else ""


def cell_problem(cell: str, mark: str) -> str:
    causes = {
        "the cell is empty; fill it in or delete the row": not cell,
        "{} marks a missing value; fill it in or delete the row": cell.lower() in MISSING,
        "{} does not fit in float32; rescale the column": mark in readings(cell),
        '{} is not a number when the decimal mark is "{}"; use one mark, or set `decimal`': readings(cell),
        "{} is not finite; give a number or delete the row": re.fullmatch(r"(?i)[-+]?(inf(inity)?|∞)", cell),
        "{} is a spreadsheet's error value; correct it there": re.fullmatch(r"#[A-Z0-9/]+[!?]|#+", cell),
        "{} is not a number; write one with no unit, % or currency sign, delete the row, "
        "or leave the column out by listing `inputs`": True,
    }
    return next(filter(causes.get, causes)).format(repr(cell[:40]), mark)


def tidy(cell: str) -> str:
    """Text without what an editor doesn't show: stray spaces, and how an accent is encoded."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", cell)).split())


def loosely(name: str) -> str:
    """A name without its case, its choice of word gaps, and the # that numpy.savetxt puts before a header."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold()).lstrip("# ")


def places_of(wanted: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """Where each wanted name stands. The exact spelling wins, because `t` and `T` may both be there."""
    places: dict[tuple[object, str], list[int]] = {}
    for (place, name), spell in product(enumerate(names), (tidy, loosely)):
        places.setdefault((spell, spell(name)), []).extend([place] if name else [])
    return [places.get((tidy, tidy(name))) or places.get((loosely, loosely(name)), []) for name in wanted]
