"""What runs on a Dask worker: one spec and seed, with the machine to itself."""

import os
import platform
import threading
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

from filelock import FileLock

from stepmark import __version__
from stepmark.backends.process import wire
from stepmark.backends.process.worker import Worker
from stepmark.runs.local import Job, run_here
from stepmark.runs.progress import Silent
from stepmark.settings import config
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError
from stepmark.suite.files import cache_folder, writable
from stepmark.suite.records import machine
from stepmark.suite.records.results import Cell, Machine

GPU = "GPU"
_NANNY_TRIM_THRESHOLD = "65536"


@dataclass(frozen=True)
class Delivery:
    cells: list[Cell]
    machines: dict[str, Machine]
    files: dict[str, bytes]  # by their paths in the run's folder


def pack(job: Job, options: Options) -> bytes:
    """The scheduler passes bytes on without reading them, and a worker's NumPy may be another."""
    wire.send(packed := BytesIO(), (job, options))
    return packed.getvalue()


def introduce(dask_worker: Any = None) -> dict[str, Any]:
    """Plain values, which any version can read. The scheduler answers too, and has no `state`."""
    has_gpu = bool(hasattr(dask_worker, "state") and dask_worker.state.total_resources.get(GPU))
    return {"version": __version__, "has_gpu": has_gpu, "machine": vars(machine.describe()[1])}


def run_task(packed: bytes) -> Delivery:
    """Dask can't stop a thread, so the work is done in a process that ends with the task or the worker."""
    from distributed import get_worker

    dask_worker, ended = get_worker(), threading.Event()
    task = dask_worker.state.tasks[dask_worker.get_current_task()]

    def end_if_cancelled() -> None:
        while not ended.wait(1):
            if task.state == "cancelled" or dask_worker.status.name in ("closing", "closed"):
                process.kill()

    with Worker() as process:
        threading.Thread(target=end_if_cancelled, daemon=True).start()
        try:
            return process.call(run_alone, packed, config.interpreters())
        finally:
            ended.set()


def run_alone(packed: bytes, pythons: dict[str, str]) -> Delivery:
    job, options = wire.receive(BytesIO(packed))
    folder = Path(os.environ[wire.SCRATCH], "run")
    cells: dict[object, Cell] = {}

    def keep(*changed: Cell) -> None:
        cells.update((cell.key, cell) for cell in changed)

    # Dask's nanny sets this for its own worker. It is not the user's choice, and would slow a compiled step.
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _NANNY_TRIM_THRESHOLD:
        del os.environ["MALLOC_TRIM_THRESHOLD_"]

    try:
        cache = writable(cache_folder())
    except InputError as error:
        raise OSError(str(error)) from None  # this machine's fault, so another may take the task
    # This holds back other clients' tasks too. Machines may share the folder, so the name tells them apart.
    with FileLock(cache / f"timing-{platform.node()}.lock", poll_interval=1):
        run_here([job], replace(options, pythons=pythons), folder, {}, keep, Silent())
    paths = (path for c in cells.values() for path in (c.log, c.weights, c.onnx and c.onnx.path) if path)
    files = {path: (folder / path).read_bytes() for path in paths}
    return Delivery(list(cells.values()), dict([machine.describe()]), files)
