"""The settings of a run."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepmark.suite.errors import InputError

_MOST = {"threads": 4096, "seeds": 10_000, "processes": 1000, "checkpoint_every": 10**9}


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
    processes: int | None = None  # that time each cell; None: as many as the intervals need
    stock_modes: Sequence[str] = ()  # those that run without stepmark's environment settings for speed
    tf32: bool = False
    export: bool = True
    inference: bool = True
    shard: tuple[int, int] | None = None  # (number from 1, count)
    cluster: str | None = None  # the address of a Dask scheduler
    pythons: Mapping[str, str] = field(default_factory=dict)  # by backend, or for "onnxruntime"
    environment: Mapping[str, str] = field(default_factory=dict)  # added to that of the workers
    command: Sequence[str] = ()  # recorded in the results, as the way to repeat the run

    def __post_init__(self) -> None:
        for name, most in _MOST.items():
            value = getattr(self, name)
            if (value is not None or name == "seeds") and not (type(value) is int and 1 <= value <= most):
                raise InputError(f"{name}: should be a whole number from 1 to {most:,}, not {value!r}")
        if not (self.timeout is None or (type(self.timeout) in (int, float) and 0 < self.timeout <= 1e9)):
            raise InputError(f"timeout: should be a number of seconds above 0, not {self.timeout!r}")

    def python(self, name: str) -> str:
        return self.pythons.get(name, sys.executable)


def split_names(listed: str | None) -> tuple[str, ...]:
    """The items of a comma-separated option."""
    items = tuple(dict.fromkeys(filter(None, map(str.strip, (listed or "").split(",")))))
    if listed is not None and not items:
        raise InputError(f"{listed!r} selects nothing; give names, separated by commas")
    return items
