"""A worker's account of the code that it has loaded."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from stepmark.backends.user_code.installed_copies import place_of

_PYTHON_LIBRARIES = {Path(prefix, "lib").resolve() for prefix in (sys.prefix, sys.base_prefix)}


@dataclass
class Loaded:
    files: dict[str, Path] = field(default_factory=dict)  # by module; a shared library goes by its file name
    # Where the interpreter alone would find a top-level name, before pytest or a test added to its path.
    installed: dict[str, Path] = field(default_factory=dict)

    def update(self, other: Loaded) -> None:
        self.files |= other.files
        self.installed |= other.installed


def is_compiled(file: Path) -> bool:
    return not {".so", ".dylib"}.isdisjoint(file.suffixes)


def is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _comes_with_python(file: Path) -> bool:
    return not is_installed(file) and any(map(file.is_relative_to, _PYTHON_LIBRARIES))


def _modules() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for any attribute would load it.
        file = object.__getattribute__(module, "__dict__").get("__file__") if _has_dict(module) else None
        if isinstance(file, str):
            yield name, file


def _has_dict(module: object) -> bool:
    return type(module).__dictoffset__ != 0


def _libraries() -> Iterator[tuple[str, str]]:
    """Those that ctypes or an extension loaded are no modules. Only Linux lists them."""
    maps = Path("/proc/self/maps")
    lines = os.fsdecode(maps.read_bytes()).splitlines() if maps.exists() else []
    for file in {line[line.index("/") :] for line in lines if "/" in line}:
        if ".so" in file and is_compiled(Path(file)):
            yield os.path.basename(file), file


class ImportWatch:
    """Make it before anything changes the import path."""

    def __init__(self) -> None:
        self._path, self._finders = list(sys.path), list(sys.meta_path)
        self._seen: set[tuple[str, str]] = set()
        self._files: set[Path] = set()

    def _installed(self, name: str) -> Path | None:
        specs = (
            finder.find_spec(name, self._path if finder is PathFinder else None) for finder in self._finders
        )
        return place_of(next(filter(None, specs), None))

    def news(self) -> Loaded:
        """What was loaded since the last call."""
        loaded = Loaded()
        for name, file in [*_modules(), *_libraries()]:
            if (name, file) in self._seen or name.partition(".")[0] in sys.stdlib_module_names:
                continue
            self._seen.add((name, file))
            path = Path(file).resolve()
            # An extension is listed as a library too.
            if path not in self._files and path.is_file() and not _comes_with_python(path):
                self._files.add(path)
                loaded.files[name] = path
        local = (name for name, path in loaded.files.items() if not is_installed(path))
        for name in {name.partition(".")[0] for name in local if not is_compiled(Path(name))}:
            if name.isidentifier() and (place := self._installed(name)):
                loaded.installed[name] = place
        return loaded
