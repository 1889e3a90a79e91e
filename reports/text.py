"""Numbers in words, and escaping that keeps users' text as text in Markdown, CSV and XML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite

from stepmark.suite.stats.ratios import Estimate

MISSING = "–"
# Control characters, lone surrogates and non-characters: XML forbids them and terminals obey some.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=[/A-Za-z])|(?<=www)\.")


def printable(text: str) -> str:
    """Text that any XML writer (which escapes markup itself) or terminal can be given."""
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def markdown(text: str) -> str:
    """One line of Markdown that shows `text` as it is, in a paragraph, a list item or a table cell."""
    escaped = _MARKDOWN_MARKS.sub(r"\\\g<0>", one_line(text))
    return re.sub(r"^(\d*)([-+=.)])(?=[-= ]|$)", r"\1\\\2", escaped)  # would start a list or a rule


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Escapes every cell."""
    lines = [[markdown(cell) for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def spreadsheet(text: str) -> str:
    """A CSV field that a spreadsheet shows instead of computing."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def number(value: float | None, digits: int = 3) -> str:
    if value is None or not isfinite(value):
        return MISSING if value is None else "not finite"
    rounded = float(f"{value:.{digits}g}")
    if 10 ** (digits - 1) <= abs(rounded) < 1e9:
        return f"{value:,.0f}"
    if rounded == 0 or 0.01 <= abs(rounded) < 1e9:
        return f"{rounded:#.{digits}g}" if rounded else "0"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def times(estimate: Estimate) -> str:
    return f"{number(estimate.ratio)}×"


def interval(estimate: Estimate) -> str:
    return f"{number(estimate.low)} to {number(estimate.high)}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    unit, scale = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{number(seconds * scale)} {unit}"


def size(count: float | None) -> str:
    """Bytes, in powers of 1,000."""
    if count is None:
        return MISSING
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * scale:
            return f"{number(count / scale)} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str], most: int = 6) -> str:
    """ "a, b and c", without repeats, and cut short after `most` names."""
    unique = list(dict.fromkeys(names))
    if len(unique) > most:
        unique[most - 1 :] = [f"{len(unique) - most + 1:,} more"]
    return " and ".join([", ".join(unique[:-1]), unique[-1]]) if len(unique) > 1 else "".join(unique)


def metric_value(value: float | None) -> str:
    """One digit more than other figures get, since it is read against a target."""
    return number(value, 4)


def target_in_words(target: Mapping[str, float]) -> str:
    bounds = (f"{name} {'≥' if name == 'accuracy' else '≤'} {bound:g}" for name, bound in target.items())
    return listed(bounds) or "not recorded"
