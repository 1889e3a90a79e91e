"""Holds the sides to what they loaded: times say nothing about a change that one of them did not run."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from subprocess import CalledProcessError

from stepmark.backends.user_code.installed_copies import source_files, walk_files
from stepmark.backends.user_code.loaded_files import is_compiled, is_installed
from stepmark.gate.pairs.sides import Side
from stepmark.suite.storage.gate_results import Origin

_NATIVE_SUFFIXES = {
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".cu", ".cuh", ".m", ".mm"),
    *(".pyx", ".pxd", ".pxi", ".i", ".rs", ".go", ".zig", ".nim", ".f", ".f90", ".f95", ".pyf", ".s", ".asm"),
}
_PROJECT_FILES = {"pyproject.toml", "setup.py", "setup.cfg", "Cargo.toml"}
_BUILD_FILES = {*_PROJECT_FILES, "CMakeLists.txt", "Makefile", "meson.build", "Cargo.lock"}
_BUILD_BOTH = "Install each revision into an environment of its own, and give --base-python and --base-ref."


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _is_native(source: Path) -> bool:
    return not _NATIVE_SUFFIXES.isdisjoint(map(str.lower, source.suffixes))


def _import_path(name: str, file: Path) -> Path:
    """The end of `file` that the module's name accounts for."""
    if name == file.name:
        return Path(name)
    return Path(*file.parts[-(name.count(".") + 1 + file.name.startswith("__init__.")) :])


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]


class Origins:
    """What the sides have loaded so far, set against the repository's files."""

    def __init__(self, base: Side, head: Side) -> None:
        self._base, self._head = self._sides = base, head
        around = [head.cwd.resolve(), *head.cwd.resolve().parents]
        self._root = next((folder for folder in around if (folder / ".git").exists()), around[0])
        self._trees = {side.name: side.trees[1] if side.trees else self._root for side in self._sides}
        self._reviewed: list[dict[str, Path]] = [{}, {}]
        self._review: tuple[list[Origin], str | None] = [], None

    @cached_property
    def _sources(self) -> set[Path]:
        if self._head.trees:
            return {file for tree in self._trees.values() for file in source_files(tree)}
        if (self._root / ".git").exists():
            with suppress(OSError, CalledProcessError):  # only revisions need git to work
                return set(source_files(self._root))
        # Any folder may be the working directory, so it is walked only where a verdict depends on it.
        return set(walk_files(self._root)) if self._base.python else set()

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for source in sorted(self._sources):
            found[_stem(source)].append(source)
        return found

    @cached_property
    def _build_inputs(self) -> list[Path]:
        """Native code first. Which of them an extension is made from can't be told without building it."""
        recipes = (each for each in self._sources if each.name in _BUILD_FILES or each.suffix == ".cmake")
        return [*sorted(filter(_is_native, self._sources)), *sorted(recipes)]

    def _in_tree(self, file: Path) -> Path | None:
        trees = [tree for tree in self._trees.values() if file.is_relative_to(tree)]
        return file.relative_to(trees[0]) if trees and not is_installed(file) else None

    def _changed(self, source: Path) -> bool:
        return len({_content(tree / source) for tree in self._trees.values()}) > 1

    @cached_property
    def _changed_native(self) -> Path | None:
        return next(filter(self._changed, self._build_inputs), None)

    @cached_property
    def _projects(self) -> set[str]:
        texts = (_content(self._trees["head"] / f) for f in self._sources if f.name in _PROJECT_FILES)
        pattern = rb"""\bname\s*=\s*["']?([\w.-]+)"""
        return {_canonical(name.decode()) for text in texts for name in re.findall(pattern, text or b"")}

    def _is_dependency(self, file: Path) -> bool:
        """Whether it was installed as part of a project that the repository does not declare."""
        return _project_of(file) not in (None, *self._projects)

    def _sources_of(self, name: str, file: Path) -> list[Path]:
        """The repository's files that `file` is, or may be a copy or a build of."""
        if (inside := self._in_tree(file)) in self._sources:
            return [inside] if inside else []
        inner = _import_path(name, file).with_name(_stem(file)).parts
        namesakes = [
            source
            for source in self._by_stem.get(_stem(file), ())
            if (source.suffix == ".py" or (is_compiled(file) and _is_native(source)))
            and source.parts[-len(inner) : -1] == inner[:-1]
            and Path(*source.parts[: -len(inner)], "__init__.py") not in self._sources
        ]
        return [] if not namesakes or self._is_dependency(file) else namesakes

    def _own(self, side: Side) -> dict[str, Path]:
        """The modules under test, with every part of their packages and the libraries in their folders."""
        files = side.loaded.files
        own = {name for name, file in files.items() if self._in_tree(file) or self._sources_of(name, file)}
        packages = tuple(f"{name}." for name in own)
        own |= {name for name in files if name.startswith(packages)}
        own |= {name for name, file in files.items() if self._is_own_extension(name, file)}
        folders = {files[name].parent for name in own if "." in name and name != files[name].name}
        own |= {name for name, file in files.items() if is_compiled(file) and file.parent in folders}
        return {name: files[name] for name in sorted(own)}

    def _is_own_extension(self, name: str, file: Path) -> bool:
        """One that is installed beside the packages that it serves, and not inside them."""
        if name == file.name or not is_compiled(file) or not any(map(_is_native, self._build_inputs[:1])):
            return False
        project = _project_of(file)
        return project in self._projects if project else "." not in name

    def review(self) -> tuple[list[Origin], str | None]:
        """The modules under test, and the first reason to doubt that each side ran its own."""
        if (loaded := [dict(side.loaded.files) for side in self._sides]) != self._reviewed:
            own = {side.name: self._own(side) for side in self._sides}
            base, head = ({name: str(file) for name, file in files.items()} for files in own.values())
            origins = [Origin(name, base.get(name), head.get(name)) for name in sorted(base | head)]
            self._reviewed, self._review = loaded, (origins, next(self._doubts(own), None))
        return self._review

    def _doubts(self, own: dict[str, dict[str, Path]]) -> Iterator[str]:
        for side, other in (self._sides, self._sides[::-1]):
            for name, file in own[side.name].items():
                if side.trees:
                    yield from self._from_elsewhere(side, other, name, file)
                if is_compiled(file) and (side.trees or self._base.python):
                    yield from self._built_once(side, other, name, file)
            if not side.trees and _has_own_packages(side):
                yield from _hidden_installations(side, other)

    def _from_elsewhere(self, side: Side, other: Side, name: str, file: Path) -> Iterator[str]:
        tree, shared = self._trees[side.name], other.loaded.files.get(name) == file
        who = "both sides" if shared else f"the {side.name}"
        changed = [source for source in self._sources_of(name, file) if self._changed(source)]
        if not is_compiled(file) or self._in_tree(file) in self._sources:
            if changed and all(_content(tree / source) != _content(file) for source in changed):
                yield (
                    f"{changed[0]} changed, but {who} loaded {name} from {file}. "
                    "Uninstall any copy and install the project with `pip install -e`; "
                    "in tests, build import paths from `__file__`."
                )
            return
        if not (source := changed[0] if changed else self._changed_native):
            return
        twin = other.loaded.files.get(name)
        if shared or (_is_native(source) and twin and _content(twin) == _content(file)):
            yield f"{source} changed, but both sides loaded one build of {name}, {file}. {_BUILD_BOTH}"
        elif side is self._base and not (_has_own_packages(side) or file.is_relative_to(tree)):
            yield f"{source} changed, but the base loaded {name} from the head's {file}. {_BUILD_BOTH}"

    def _could_build(self, side: Side, file: Path) -> bool:
        word, tree = _stem(file).removeprefix("lib").strip("_"), self._trees[side.name]
        texts = ((source, _content(tree / source)) for source in self._build_inputs)
        return any(text and (word in str(source) or os.fsencode(word) in text) for source, text in texts)

    def _built_once(self, side: Side, other: Side, name: str, file: Path) -> Iterator[str]:
        if name in other.loaded.files:
            return
        folder = self._trees[other.name] / inside.parent if (inside := self._in_tree(file)) else file.parent
        for module, path in side.loaded.files.items():
            if path == file.with_name("__init__.py") and module in other.loaded.files:
                folder = other.loaded.files[module].parent
        # What lies in one interpreter's packages is out of the other's reach.
        reachable = folder != file.parent or inside or not self._base.python
        if reachable and any(map(is_compiled, folder.glob(f"{_stem(file)}.*"))):
            return  # it has one, and chose not to load it
        if self._could_build(side, file) and not self._could_build(other, file):
            return  # the change adds or removes it
        yield (
            f"The {side.name} loaded the compiled {name} from {file}, which the {other.name} has not built. "
            f"{_BUILD_BOTH} Or remove that file, to compare both without it."
        )


def _has_own_packages(side: Side) -> bool:
    return bool(side.python) or "PYTHONPATH" in side.environment


@cache
def _installed_in(folder: Path) -> dict[str, str]:
    """From each file that an installer put under `folder` to its project."""
    return {
        line.partition(",")[0]: project
        for each in distributions(path=[str(folder)])
        if (record := each.read_text("RECORD")) and (project := _canonical(each.name))
        for line in record.splitlines()
    }


def _project_of(file: Path) -> str | None:
    projects = (_installed_in(folder).get(str(file.relative_to(folder))) for folder in file.parents)
    return next(filter(None, projects), None)


def _canonical(project: str) -> str:
    return re.sub(r"[-_.]+", "-", project).lower()


def _hidden_installations(side: Side, other: Side) -> Iterator[str]:
    """Packages that `side` was given a version of, and that the working tree stood in for on both sides."""
    for package, place in side.loaded.installed.items():
        shared = {
            _import_path(name, file): file
            for name, file in side.loaded.files.items()
            if name.partition(".")[0] == package and other.loaded.files.get(name) == file
        }
        if not shared:
            continue
        inner, file = next(iter(shared.items()))
        used = file.parents[len(inner.parts) - 1]
        others = other.loaded.installed.get(package, used / package).parent
        built = [part.relative_to(place.parent) for part in place.rglob("*") if is_compiled(part)]
        for part in [*shared, *built]:
            if _content(place.parent / part) not in (None, _content(used / part), _content(others / part)):
                yield (
                    f"The {side.name} has its own {place.parent / part}, but both sides loaded {package} "
                    f"from {used}, which pytest's `pythonpath` or a conftest.py puts first. Add --base-ref "
                    "with the base's revision, or uninstall that copy if the sides are to share this code."
                )
