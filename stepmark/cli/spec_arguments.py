"""The specs that a command's arguments stand for. Heavy modules are imported late, as in the commands."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepmark.suite.errors import InputError

if TYPE_CHECKING:
    from stepmark.suite.spec import Spec

BATCH = 8


def load(
    sources: Sequence[str] | None,
    python: Sequence[str] | None,
    full: bool,
    data_dir: Path | None,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> list[Spec]:
    from stepmark.runs.pool import capturing
    from stepmark.suite.loading.specs import load_specs

    with capturing(python or ()) as capture:
        return load_specs(sources or (), full=full, data_dir=data_dir, variants=variants, capture=capture)


def _args(text: str) -> dict[str, Any]:
    for parse in (json.loads, lambda table: tomllib.loads(f"args = {table}")["args"]):
        with suppress(ValueError, RecursionError):
            if isinstance(args := parse(text), dict):
                return args
    raise InputError(f"--args {text}: write a table, as '{{ classes = 10 }}' or in JSON")


def _row_shape(text: str | None) -> list[int]:
    sizes = [size.strip() for size in (text or "").split(",")]
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise InputError(
            f"--input: give the shape of one row, such as 3,32,32{f', not {text!r}' * bool(text)}"
        )
    return list(map(int, sizes))


def of_module(
    target: str,
    shape: str | None,
    tokens: int | None,
    batch: int | None,
    args: str | None,
    python: Sequence[str] | None,
) -> Spec:
    """Adam on random rows, with normal numbers as targets."""
    from stepmark.runs.pool import capturing
    from stepmark.suite.loading.specs import build_spec

    tables = {
        "loss": "mse",
        "model": {"pytorch": target, "args": {} if args is None else _args(args)},
        "data": {"random": {"x": _row_shape(shape), "tokens": tokens}},
        "train": [{"optimizer": "adam", "lr": 1e-3, "batch": batch or BATCH, "steps": 20}],
    }
    with capturing(python or ()) as capture:
        return build_spec(target.rpartition(":")[2], tables, capture=capture)
