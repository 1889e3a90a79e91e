"""What the gate needs from a source of benchmarks, be it specs or pytest files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from stepmark.gate.pairs.players import Player
from stepmark.gate.pairs.sides import Side
from stepmark.suite.errors import Unsupported


class NotComparable(Unsupported):
    """A benchmark that the gate can't time. The run then has no verdict."""


class NotABenchmark(Unsupported):
    """A test that might have asked for the fixture, and failed or was skipped without doing so."""


class Host(Protocol):
    """One side's process. Its methods raise WorkerError, and Unsupported for a benchmark that is skipped."""

    versions: dict[str, str]

    @property
    def alive(self) -> bool: ...

    def collect(self) -> list[str]:
        """The names of its benchmarks. Running them may show more, which a later call includes."""

    def plan(self, names: Sequence[str]) -> None:
        """Announces the order in which `open` will be called, which includes names that it lacks."""

    def open(self, name: str) -> Player | None:
        """None if this side has no such benchmark."""

    def finish(self) -> None:
        """Ends the benchmark that is open, if any."""

    def close(self, gently: bool = False) -> None: ...


class BenchmarkGroup(Protocol):
    """Benchmarks that one pair of processes can host."""

    # Users' fixtures may write to the same files on both sides; compiling specs at once saves time.
    @property
    def opens_at_once(self) -> bool: ...

    @property
    def title(self) -> str: ...

    def start(self, side: Side, environment: Mapping[str, str]) -> Host: ...
