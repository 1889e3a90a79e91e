"""Importing what a spec names, and wording what goes wrong in it."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from stepmark.suite.errors import InputError, nearest

_PACKAGE = Path(__file__).parents[2]
# As checked out, stepmark's folders lie beside the tests' and the users' own.
_OURS = tuple(f"{_PACKAGE / name}{os.sep}" for name in ("backends", "suite"))
_PLUMBING = (
    *_OURS,
    "<frozen ",
    f"{Path(importlib.__file__).parent}{os.sep}",
    sys.modules["contextlib"].__file__,
)
_roots: list[str] = []  # the folders that the user's code is imported from


def is_ours(filename: str) -> bool:
    return filename.startswith(_PLUMBING)  # type: ignore[arg-type]


@contextmanager
def blaming_user(doing: str) -> Iterator[None]:
    """Turns whatever the block raises into an InputError with the user's part of the traceback."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not is_ours(frame.filename) and not frame.name.endswith("_call_impl")
        ]
        heading = ["Traceback (most recent call last):\n"] if frames else []
        lines = [*heading, *traceback.format_list(frames), *traceback.format_exception_only(error)]
        raise InputError(f"failed while {doing}:\n{''.join(lines).rstrip()}") from None


@contextmanager
def working_in(folder: str) -> Iterator[None]:
    """A worker's own folder is another, and the user's code may open files by relative paths."""
    before = os.getcwd()
    os.chdir(folder if os.path.isdir(folder) else before)  # a cluster's machine may lack it
    try:
        yield
    finally:
        os.chdir(before)


def own_modules(package: str = "") -> dict[str, Path]:
    """The loaded modules of the user's folders or of `package`, other than installed ones."""
    installed = (*_OURS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))

    def is_own(top: str, file: str) -> bool:
        in_folders = any(file.startswith(os.path.join(root, top)) for root in _roots)
        return (
            top not in ("stepmark", "__main__")
            and not file.startswith(installed)
            and (in_folders or top == package)
        )

    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    return {
        name: Path(file)
        for name, file in files.items()
        if isinstance(file, str) and is_own(name.partition(".")[0], file)
    }


def import_from(*roots: str) -> None:
    """Forgets the user's code that was imported before, since two specs may each have a `nets.py`."""
    if list(roots) == _roots:
        return
    for name in own_modules():
        del sys.modules[name]
    for root in _roots:
        sys.path.remove(root)
    _roots[:] = roots
    sys.path[:0] = roots
    sys.dont_write_bytecode = True


def _file_module(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(
            f"{path}: no such file; {nearest(path.name, [p.name for p in path.parent.glob('*.py')])}"
        )
    known = sys.modules.get(path.stem)
    if known and getattr(known, "__file__", None) == str(path):
        return known
    # A file such as `random.py` must not replace the module of that name.
    spec = importlib.util.spec_from_file_location(f"{path.stem}_" if known else path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def imported(target: str, folder: str) -> tuple[ModuleType, Any]:
    """The Python module of "FILE.py:NAME" or "package.module:NAME", and what the name stands for in it."""
    place, _, name = target.rpartition(":")
    is_file = place.endswith(".py")
    import_from(*dict.fromkeys([str(Path(place).parent), folder] if is_file else [folder]))
    with blaming_user(f"importing {place}"):
        module = _file_module(Path(place)) if is_file else importlib.import_module(place)
        first = name.partition(".")[0]
        if not hasattr(module, first):
            choices = [each for each in dir(module) if not each.startswith("_")]
            raise InputError(f"{place} has no {first!r}; {nearest(first, choices)}")
        return module, reduce(getattr, name.split("."), module)
