"""The [tool.stepmark] table of the user's pyproject.toml."""

import os
import shutil
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepmark.suite.errors import InputError, nearest

KEYS = ("python", "thresholds")


def _nearest_file() -> Path | None:
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    return next((file for file in files if file.is_file()), None)


def settings() -> dict[str, Any]:
    if (path := _nearest_file()) is None:
        return {}
    try:
        tools = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {})
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: can't be read as TOML: {error}") from None
    if not (isinstance(tools, dict) and isinstance(table := tools.get("stepmark", {}), dict)):
        raise InputError(f"{path}: tool.stepmark: should be a table")
    for key, value in table.items():
        if key not in KEYS:
            raise InputError(f"{path}: tool.stepmark: unknown key {key!r}; {nearest(key, KEYS)}")
        if not isinstance(value, dict):
            raise InputError(f"{path}: tool.stepmark.{key}: should be a table")
    return table


def interpreters(flags: Sequence[str] = ()) -> dict[str, str]:
    """The interpreter of each backend that has its own, from NAME=PATH flags and then from the settings."""
    from stepmark.backends.registry import backend_names

    folder = (_nearest_file() or Path()).parent
    named = {name: (str(path), folder) for name, path in settings().get("python", {}).items()}
    for flag in flags:
        name, equals, path = flag.partition("=")
        if not equals:
            raise InputError(f"--python {flag}: write it as BACKEND=PATH")
        named[name] = (path, Path())
    found = {}
    for name, (path, base) in named.items():
        if name not in (valid := [*backend_names(), "onnxruntime"]):
            raise InputError(
                f"an interpreter is set for {name!r}, which is no backend; {nearest(name, valid)}"
            )
        if not (
            program := shutil.which((base / Path(path).expanduser()).absolute() if os.sep in path else path)
        ):
            raise InputError(f"the interpreter for {name}, {path}, is not a program that can be run")
        # Not resolved: a virtual environment's python is a link, and is known by where that stands.
        found[name] = os.path.abspath(program)
    return found


def interpreters_for_run(flags: Sequence[str], cluster: str | None) -> dict[str, str]:
    """A path on this machine means nothing on a cluster, whose workers read their own settings."""
    if cluster is None:
        return interpreters(flags)
    if flags:
        raise InputError(
            "--python: can't be used with --cluster; set [tool.stepmark.python] where the workers start"
        )
    return {}
