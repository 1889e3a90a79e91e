"""Finds the packages of a repository that are installed as copies, wherever their sources lie in it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=folder, input=given, stderr=subprocess.PIPE)


def walk_files(tree: Path) -> Iterator[Path]:
    """Without links, which is what a revision's copy has for the files that git ignores."""
    for folder, inner, names in os.walk(tree):
        inner[:] = [name for name in inner if name not in (".git", "site-packages")]
        files = (Path(folder, name) for name in names)
        yield from (file.relative_to(tree) for file in files if not file.is_symlink())


def source_files(tree: Path) -> Iterator[Path]:
    """The files of a working tree that git does not ignore, or those of a revision's copy."""
    if not (tree / ".git").exists():
        yield from walk_files(tree)
        return
    listed = _git(tree, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for file in map(Path, filter(None, os.fsdecode(listed).split("\0"))):
        if (tree / file).is_symlink() or "site-packages" in file.parts:
            continue
        if (tree / file / ".git").exists():
            yield from (file / inner for inner in source_files(tree / file))
        elif (tree / file).is_file():
            yield file


def place_of(spec: ModuleSpec | None) -> Path | None:
    """A package's folder, or a module's file."""
    if spec and spec.has_location and spec.origin:
        origin = Path(spec.origin).resolve()
        return origin if spec.submodule_search_locations is None else origin.parent
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0]).resolve() if folders else None


def _top_level(files: set[Path]) -> dict[str, list[Path]]:
    """By name, the packages and modules that are part of no package."""
    packages = {file.parent for file in files if file.name == "__init__.py"}
    found = defaultdict(list)
    for place in packages | {file for file in files if file.suffix == ".py"}:
        if packages.isdisjoint(place.parents) and place.stem.isidentifier():
            found[place.stem].append(place)
    return found


def _is_copy(installed: Path, source: Path, working_tree: Path) -> bool:
    """A name proves nothing. A file that the repository has, or once had, does."""
    if installed.name != source.name:
        return False
    current = working_tree / source
    files = [
        file
        for file in (installed.rglob("*.py") if installed.is_dir() else [installed])
        if file.read_bytes().strip()
    ]
    for file in files:
        counterpart = current / file.relative_to(installed)
        if counterpart.is_file() and counterpart.read_bytes() == file.read_bytes():
            return True
    repository = next(folder for folder in current.parents if folder.is_dir())  # it may be a submodule
    paths = b"".join(os.fsencode(file) + b"\n" for file in files)
    hashes = _git(repository, "hash-object", "--no-filters", "--stdin-paths", given=paths)
    return b" blob " in _git(repository, "cat-file", "--batch-check", given=hashes)


def find_copies(working_tree: Path, tree: Path) -> dict[Path, Path]:
    """From each source, relative to `tree`, to the copy of it that this interpreter would import."""
    files, copies = set(source_files(tree)), {}
    for name, sources in _top_level(files).items():
        if name in sys.modules or name in sys.stdlib_module_names:
            continue
        installed = place_of(find_spec(name))
        if not installed or any(installed == working_tree / source for source in sources):
            continue
        matching = [source for source in sources if _is_copy(installed, source, working_tree)]
        if len(matching) == 1:
            copies[matching[0]] = installed
    return copies


class BuiltParts:
    """The last import finder. It takes from a copy what installing made, such as an extension."""

    def __init__(self, working_tree: Path, copies: Mapping[Path, Path]) -> None:
        self._places = {source.name: (working_tree / source, copy) for source, copy in copies.items()}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, *inner = name.split(".")
        if not inner or package not in self._places:
            return None
        source, copy = self._places[package]
        found = PathFinder.find_spec(name, [str(copy.joinpath(*inner[:-1]))])
        if found and found.origin and found.origin.endswith(".py"):
            return None if (source / Path(found.origin).relative_to(copy)).exists() else found
        return found
