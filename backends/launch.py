"""Starting a worker with the threads and the environment that a cell calls for."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from stepmark.backends.process.worker import PACKAGE, Worker
from stepmark.backends.registry import backend
from stepmark.suite.adapter import Setup
from stepmark.suite.records.machine import usable_cores
from stepmark.suite.spec import Spec


def choose_threads(spec: Spec, backend_name: str, mode: str, requested: int | None) -> int:
    """Eager keeps the stock choice of every core. Compiled, a small step is faster on one."""
    if requested:
        return requested
    small = mode == "compiled" and spec.work_per_step < backend(backend_name).one_thread_below
    return 1 if small else usable_cores()


def worker_environment(setup: Setup) -> dict[str, str]:
    """What the user has set stands, except for thread counts, which the cell records."""
    tuning = {"ORT_DISABLE_TELEMETRY": "1", **backend(setup.backend).environment(setup)}
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(setup.threads)
    )
    return {name: os.environ.get(name, value) for name, value in tuning.items()} | threads


def start_worker(
    setup: Setup,
    python: str = sys.executable,
    environment: Mapping[str, str] | None = None,
    log: Path | None = None,
    package: Path = PACKAGE,
) -> Worker:
    return Worker(python, worker_environment(setup) | dict(environment or {}), log, package=package)
