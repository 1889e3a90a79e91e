"""Which backends, modes and devices a run covers, and how it is judged when it has ended."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from stepmark.backends import session
from stepmark.backends.registry import backend, backend_names
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import DEVICES, MODES, Setup
from stepmark.suite.errors import ExitCode, InputError, Unsupported, WorkerError, nearest, worst
from stepmark.suite.records.results import Cell


class Slot(NamedTuple):
    backend: str
    mode: str
    device: str


def _chosen(what: str, named: Sequence[str], valid: Sequence[str]) -> list[str]:
    for name in named:
        if name not in valid:
            raise InputError(f"unknown {what} {name!r}; {nearest(name, valid)}")
    return [name for name in valid if name in named or not named]


def has_gpu_driver() -> bool:
    """Spares a machine without one the seconds that asking each framework takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def obstacle(pool: WorkerPool, setup: Setup) -> str | None:
    """Why the backend can't use the device, if it can't."""
    try:
        with pool.start(setup) as worker:
            worker.call(session.start, setup)
    except Unsupported as error:
        return str(error)
    except WorkerError:
        return None  # a crash is no sign that there is no device; the cells will record it
    return None


def asked_slots(options: Options) -> list[Slot]:
    backends, modes = (
        _chosen("backend", options.backends, backend_names()),
        _chosen("mode", options.modes, MODES),
    )
    devices = _chosen("device", options.devices, DEVICES)
    for name in backends:
        try:
            backend(name)
        except Exception as error:
            raise InputError(
                f"the backend {name!r} can't be loaded ({type(error).__name__}: {error}); "
                "repair or remove its package, or name the others with --backend"
            ) from error
    return [Slot(name, mode, device) for device in devices for name in backends for mode in modes]


def slots(pool: WorkerPool) -> list[Slot]:
    """The GPU is among them if any backend can use it. The others' cells then say why they can't."""
    options = pool.options
    asked = asked_slots(options)
    on_cpu = [slot for slot in asked if slot.device == "cpu"]
    if on_cpu == asked or not (options.devices or has_gpu_driver()):
        return on_cpu
    backends = dict.fromkeys(slot.backend for slot in asked)
    probes = {name: pool.meanwhile(obstacle, pool, Setup(name, "eager", "gpu", 1)) for name in backends}
    obstacles = {name: probe.result() for name, probe in probes.items()}
    if not all(obstacles.values()):
        return asked
    if options.devices:
        raise InputError(
            "--device gpu: no usable GPU. " + ". ".join(f"{name}: {why}" for name, why in obstacles.items())
        )
    return on_cpu


def absent(cells: Sequence[Cell], options: Options) -> list[str]:
    """A message for each thing that was asked for by name and has no cell that could run."""
    groups = {"nothing that was asked for": list(cells)}
    for what, names in (("backend", options.backends), ("mode", options.modes), ("device", options.devices)):
        for name in names:
            groups[f"no cell of --{what} {name}"] = [cell for cell in cells if getattr(cell, what) == name]
    messages = [
        f"{label} can run here: {'; '.join(dict.fromkeys(str(cell.reason) for cell in group))}"
        for label, group in groups.items()
        if group and all(cell.status == "unsupported" for cell in group)
    ]
    return messages[1:] if len(messages) > 1 and messages[0].startswith("nothing") else messages


def require_named(cells: Sequence[Cell], options: Options) -> None:
    if missing := absent(cells, options):
        raise InputError("\n".join(missing))


def _cell_code(cell: Cell) -> ExitCode:
    if cell.status in ("failed", "timeout"):
        return ExitCode.CHECK_FAILED if cell.diverged_at_step else ExitCode.CRASHED
    # The workers that export and that compute the reference count too.
    if "broke" in (cell.parity.cause, cell.onnx and cell.onnx.cause):
        return ExitCode.CRASHED
    missed = (
        cell.parity.status == "mismatch"
        or cell.target_met is False
        or (cell.onnx and cell.onnx.status != "ok")
    )
    return ExitCode.CHECK_FAILED if missed else ExitCode.OK


def exit_code(cells: Sequence[Cell], options: Options) -> ExitCode:
    return ExitCode.BAD_INPUT if absent(cells, options) else worst(map(_cell_code, cells))
