"""Makes a worker import the user's code from its own side's tree, however that code is installed."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

import stepmark
from stepmark.backends.user_code.installed_copies import BuiltParts, find_copies


class Redirect:
    """An import finder that takes from `tree` whatever the other finders find in `working_tree`."""

    def __init__(self, working_tree: Path, tree: Path) -> None:
        self._working_tree, self._tree = working_tree, tree
        # An environment may lie inside the repository, and is no part of a revision.
        homes = [Path(home).resolve() for home in (sys.prefix, sys.base_prefix, stepmark.__path__[0])]
        self._foreign = [home for home in [*homes, tree] if working_tree in home.parents]

    def moved(self, location: str) -> str | None:
        """Where this side keeps what the working tree has at `location`."""
        path = Path(location).resolve()
        if (
            not path.is_relative_to(self._working_tree)
            or "site-packages" in path.parts
            or any(path.is_relative_to(home) for home in self._foreign)
        ):
            return None
        return str(self._tree / path.relative_to(self._working_tree))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if not (found and found.has_location and found.origin and (origin := self.moved(found.origin))):
            return found
        if not os.path.exists(origin):
            raise ModuleNotFoundError(f"the base revision has no counterpart of {found.origin}", name=name)
        return spec_from_file_location(name, origin)


def label(path: Path, cwd: Path, trees: tuple[Path, Path] | None) -> str:
    """A name for a file that is the same on both sides."""
    return str(path) if trees and not path.is_relative_to(trees[1]) else os.path.relpath(path, cwd)


def use_tree(working_tree: Path, tree: Path) -> None:
    copies = find_copies(working_tree, tree)
    sys.meta_path.append(BuiltParts(working_tree, copies))
    # These come first so that an ordinary installation, which is a copy, stands in for neither side.
    folders = dict.fromkeys([tree / "src", tree, *sorted(tree / source.parent for source in copies)])
    first = [str(folder) for folder in folders if folder.is_dir()]
    inherited = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if tree != working_tree:
        redirect = Redirect(working_tree, tree)
        sys.meta_path.insert(0, redirect)
        first += [moved for entry in sys.path if os.path.isdir(entry) and (moved := redirect.moved(entry))]
    sys.path[:0] = first
    # Processes that a test starts have no Redirect.
    os.environ["PYTHONPATH"] = os.pathsep.join([*first, *inherited])
