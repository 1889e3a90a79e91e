"""Marks the settings in a cell's source, and makes arguments of those that differ between its instances."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepmark.backends.port.text.identifiers import Namespace

# Source is ASCII otherwise, so nothing else looks like a mark.
_MARK = re.compile(r"«(\w+)\|(\w+)\|([^»]*)»")


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, tuple | list):
        return f"({''.join(f'{literal(item)}, ' for item in value)})"
    return ascii(value)


def marked(name: str, code: str, kind: str | None = None) -> str:
    """Settings of one kind that are equal in every instance share an argument."""
    return f"«{name}|{kind or name}|{code}»"


def setting(name: str, value: Any) -> str:
    return marked(name, literal(value))


def size(name: str, value: int) -> str:
    return marked(name, literal(value), "size")


def sizes(name: str, shape: Sequence[int]) -> str:
    return f"({''.join(f'{size(name, length)}, ' for length in shape)})"


def without_values(source: str) -> str:
    return _MARK.sub("«»", source)


def with_values(source: str) -> str:
    return _MARK.sub(r"\3", source)


@dataclass(frozen=True)
class Argument:
    name: str
    kind: str
    values: tuple[str, ...]  # for each instance


class SharedSource:
    """The sources of a class's instances, which differ in their settings alone."""

    def __init__(self, sources: Sequence[str], scope: Namespace) -> None:
        marks = list(zip(*map(_MARK.findall, sources), strict=True))
        self._keys = [(column[0][1], tuple(value for *_, value in column)) for column in marks]
        wishes = [(column[0][0], key) for column, key in zip(marks, self._keys, strict=True)]
        ends = {
            "in_channels": next((key for name, key in wishes if name == "in_channels"), None),
            "out_channels": next((key for name, key in reversed(wishes) if name == "out_channels"), None),
        }
        self._source, self._arguments = sources[0], dict[tuple[str, tuple[str, ...]], Argument]()
        for wish, key in wishes:
            if len(set(key[1])) > 1 and key not in self._arguments:
                inner = "hidden_channels" if wish in ends else wish
                name = next((end for end, at in ends.items() if at == key), inner)
                name = "channels" if set(ends.values()) == {key} else name
                self._arguments[key] = Argument(scope.take(name), *key)

    @property
    def arguments(self) -> list[Argument]:
        return list(self._arguments.values())

    def parts(self, separator: str) -> tuple[str, str, list[str]]:
        """The constructor's body, the methods, and the arguments that the methods read from `self`."""
        keys, start, kept = iter(self._keys), self._source.index(separator), dict[str, None]()

        def fill(mark: re.Match[str]) -> str:
            if not (argument := self._arguments.get(next(keys))):
                return mark[3]
            if mark.start() < start:
                return argument.name
            kept[argument.name] = None
            return f"self.{argument.name}"

        constructor, _, methods = _MARK.sub(fill, self._source).partition(separator)
        return constructor, methods, list(kept)
