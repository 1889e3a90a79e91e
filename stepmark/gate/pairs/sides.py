"""The two things that are compared: for each, a tree of files, an interpreter and an environment."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stepmark.backends.process.calls import P, R
from stepmark.backends.process.worker import BOOT, PACKAGE, Worker
from stepmark.backends.user_code.loaded_files import Loaded
from stepmark.suite.errors import InputError
from stepmark.suite.storage.gate_results import Gate

OWN_PACKAGE = PACKAGE.resolve()
_BUILT = (".so", ".dylib", ".pyc")


@dataclass(frozen=True)
class Side:
    name: str
    cwd: Path
    python: str | None = None  # None: the usual one
    environment: Mapping[str, str] = field(default_factory=dict)
    package: Path = OWN_PACKAGE  # the stepmark that its workers run
    revision: str = ""
    trees: tuple[Path, Path] | None = None  # the working tree and this side's, where the sides are revisions
    loaded: Loaded = field(default_factory=Loaded, init=False, compare=False)  # by its workers, so far

    def locate(self, path: str | Path) -> Path:
        """This side's counterpart of a path that the user gave."""
        given = Path(path).resolve()
        if self.trees and given.is_relative_to(self.trees[0]):
            return self.trees[1] / given.relative_to(self.trees[0])
        return given

    def worker(self, python: str, environment: Mapping[str, str]) -> Worker:
        return Worker(python, {**environment, **self.environment}, cwd=self.cwd, package=self.package)

    def call(self, function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Calls a function of this side's stepmark, under our interpreter, which has its dependencies."""
        with self.worker(sys.executable, {}) as worker:
            return worker.call(function, *arguments, **keywords)


def note_differences(gate: Gate, base: Side, head: Side) -> None:
    # What a side inherits may be a secret, and the summary is made to be posted.
    unnamed = {
        name: "(inherited)" if name in os.environ else "(not set)"
        for name in {**base.environment, **head.environment}
    }
    gate.note_differences(
        *(
            {
                "revision": side.revision,
                "interpreter": side.python or sys.executable,
                **unnamed,
                **side.environment,
            }
            for side in (base, head)
        )
    )


def parse_environment(flag: str, settings: Sequence[str]) -> dict[str, str]:
    for setting in settings:
        if setting.find("=") < 1:
            raise InputError(f"{flag} {setting}: write NAME=VALUE")
    return dict(setting.split("=", 1) for setting in settings)


def find_interpreter(given: str) -> str:
    if not (found := shutil.which(given)):
        raise InputError(f"--base-python {given}: no such program")
    # Following the link would lead out of a virtual environment.
    return os.path.abspath(found)


def _git(folder: Path, *arguments: str, **environment: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=os.environ | environment, capture_output=True, check=True
        )
    except FileNotFoundError as error:
        raise InputError("--base-ref: git is not installed") from error
    except subprocess.CalledProcessError as error:
        raise InputError(f"--base-ref: in {folder}: {os.fsdecode(error.stderr).strip()}") from error
    return os.fsdecode(done.stdout).removesuffix("\n")


def _check_out(repository: Path, commit: str, tree: Path, index: Path) -> None:
    """An index of its own leaves no trace in the repository; an archive would drop `export-ignore` files."""
    tree.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={tree}/"]):
        _git(repository, "-c", "core.sparseCheckout=false", *command, GIT_INDEX_FILE=str(index))
    for entry in _git(repository, "ls-tree", "-rz", commit).split("\0"):
        if entry.startswith("160000"):
            described, path = entry.split("\t", 1)
            if (repository / path / ".git").exists():
                _check_out(repository / path, described.split()[2], tree / path, index)


def _share_ignored(root: Path, tree: Path) -> None:
    """Data and generated files are in no revision, so both sides use the same. Built code is the head's."""
    ignored = _git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    for name in filter(None, ignored.split("\0")):
        source, link = root / name, tree / name
        if name.endswith(_BUILT) or any(path.name.endswith(_BUILT) for path in source.rglob("*")):
            continue
        if link.parent.is_dir() and not os.path.lexists(link):
            link.symlink_to(source)


def at_revisions(base: Side, head: Side, ref: str, scratch: Path) -> tuple[Side, Side]:
    """Puts the base on a copy of `ref` under `scratch`, and the head on the working tree as it stands."""
    root = Path(_git(head.cwd, "rev-parse", "--show-toplevel")).resolve()
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except InputError as error:
        raise InputError(
            f"--base-ref {ref}: no such revision; a shallow clone must fetch it first"
        ) from error
    tree = scratch.resolve() / "base" / root.name
    _check_out(root, commit, tree, scratch / "index")
    _share_ignored(root, tree)
    edited = _git(root, "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    current = _git(root, "rev-parse", "HEAD")[:10] + (" with uncommitted changes" if edited else "")
    base = replace(base, revision=commit[:10], trees=(root, tree), cwd=tree / head.cwd.relative_to(root))
    head = replace(head, revision=current, trees=(root, root))
    base.cwd.mkdir(parents=True, exist_ok=True)
    if (root / "stepmark").is_dir() and (root / BOOT).exists():  # stepmark itself is under test
        if not (tree / BOOT).exists():
            raise InputError(
                f"--base-ref {ref}: that stepmark starts its workers another way; use --baseline"
            )
        return replace(base, package=tree / "stepmark"), replace(head, package=root / "stepmark")
    return base, head
