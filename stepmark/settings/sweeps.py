"""The values of --set and --shard."""

import tomllib
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from stepmark.suite.errors import InputError

MAX_VARIANTS = 1000


def _values(text: str) -> list[Any]:
    """TOML values, separated by commas. Words need no quotes."""
    try:
        return tomllib.loads(f"values = [{text}]")["values"]
    except RecursionError:
        raise InputError("--set: a value is nested too deeply") from None
    except tomllib.TOMLDecodeError:
        items = [item.strip() for item in text.split(",")]
        return [text.strip()] if len(items) == 1 else [value for item in items for value in _values(item)]


def variants(settings: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of the values in KEY=V1,V2,... settings."""
    axes: dict[str, list[Any]] = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        if not key or not (values := _values(text)):
            raise InputError(f"--set {setting}: write it as KEY=V1,V2,... such as batch=32,64")
        if axes.setdefault(key, values) != values:
            raise InputError(f"--set {setting}: the key is given twice")
    return combinations(axes)


def combinations(axes: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key, values in axes.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"--set {key}: needs a list of values, not {values!r}")
        if len(set(map(str, values))) < len(values):
            raise InputError(f"--set {key}: a value is given twice")
    if (count := prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise InputError(f"--set: comes to {count:,} combinations; the limit is {MAX_VARIANTS:,}")
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise InputError(f"--shard {text}: write it as I/N, with I from 1 to N")
    return int(number), int(count)
