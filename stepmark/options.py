"""The settings of a run."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """No backends, modes or devices means all that work here. One that is named must work."""

    backends: Sequence[str] = ()
    modes: Sequence[str] = ()
    devices: Sequence[str] = ()
    threads: int | None = None
    seeds: int = 1
    timeout: float | None = None  # seconds for a cell; None: only a worker that falls silent is ended
    out: Path | None = None  # None: a new folder under results/
    resume: bool = False
    checkpoint_every: int | None = None  # None: ten times in a training
    tf32: bool = False
    export: bool = True
    inference: bool = True
    shard: tuple[int, int] | None = None  # (number from 1, count)
    cluster: str | None = None  # the address of a Dask scheduler
    pythons: Mapping[str, str] = field(default_factory=dict)  # by backend, or for "onnxruntime"
    environment: Mapping[str, str] = field(default_factory=dict)  # added to that of the workers
    command: Sequence[str] = ()  # recorded in the results, as the way to repeat the run

    def python(self, name: str) -> str:
        return self.pythons.get(name, sys.executable)
