"""stepmark doctor"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepmark.backends import worker_only
from stepmark.backends.process.calls import ByName
from stepmark.backends.registry import backend, backend_names
from stepmark.backends.session import Session
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import DEVICES, Setup
from stepmark.suite.data.datasets import DATASETS, find_dataset, how_to_supply
from stepmark.suite.errors import InputError, NotInstalled, Unsupported, WorkerError
from stepmark.suite.files import cache_folder
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.spec_files import default_suite
from stepmark.suite.loading.specs import load_spec
from stepmark.suite.records import machine

Diagnosis = tuple[str, bool, str]


def _diagnosis(what: str, look: Callable[[], str]) -> Diagnosis:
    try:
        return what, True, look()
    except (Unsupported, InputError) as error:
        return what, False, str(error)
    except WorkerError as error:
        return what, False, f"broke: {error}"


def _backend(pool: WorkerPool, name: str, device: str) -> list[Diagnosis]:
    """Makes a real eager step. Compiling would take long, so for that mode it only builds the adapter."""
    problem = draw(load_spec(default_suite()[0]), 0)
    with pool.start(Setup(name, "eager", device, 1)) as worker:

        def eager() -> str:
            facts = worker.create(Session, problem, Setup(name, "eager", device, 1)).call(Session.warm_up)
            versions = ", ".join(f"{package} {version}" for package, version in facts.versions.items())
            return f"{versions}; {facts.device_name or pool.options.python(name)}"

        def compiled() -> str:
            worker.create(Session, problem, Setup(name, "compiled", device, 1))
            return "has what it needs to compile"

        diagnoses = [_diagnosis(f"{name} on the {device.upper()}", eager)]
        return diagnoses + ([_diagnosis("  compiled", compiled)] if diagnoses[0][1] else [])


def _private_calls(pool: WorkerPool, name: str) -> list[Diagnosis]:
    if not (function := backend(name).private_calls):
        return []
    try:
        with pool.start(Setup(name, "compiled", "cpu", 1)) as worker:
            faults: dict[str, str | None] = worker.call(ByName(function))
    except (NotInstalled, InputError, WorkerError) as error:
        return [(f"{name}'s private calls", False, f"not tried: {error}")]
    return [(f"{name}: {call}", not fault, fault or "works") for call, fault in faults.items()]


def _onnx_runtime(pool: WorkerPool, device: str) -> list[Diagnosis]:
    def look() -> str:
        runner = pool.onnx_runtime(device, 1)
        try:
            version, provider = runner.call(worker_only.running.describe, runner.setup)
        except WorkerError as error:
            raise Unsupported(f"{error}; install one of stepmark's extras, such as `{device}`") from None
        if device == "gpu" and provider.startswith("CPU"):
            raise Unsupported(
                f"{version} falls back to the CPU. It needs a GPU, the CUDA that it was built for, and "
                "onnxruntime-gpu in place of onnxruntime: install stepmark's `gpu` extra"
            )
        return f"{version}, {provider}"

    return [_diagnosis(f"ONNX Runtime on the {device.upper()}", look)]


def doctor(options: Options, data_dir: Path | None) -> None:
    console, (_, facts) = Console(highlight=False, markup=False), machine.describe()
    console.print(
        f"{facts.processor}, {facts.cores} usable cores, {facts.memory_bytes / 2**30:.0f} GiB; {facts.system}"
    )
    console.print(f"Cache: {cache_folder()}\n")
    with WorkerPool(options) as pool:
        looks = [partial(_backend, pool, name, device) for name in backend_names() for device in DEVICES]
        looks += [partial(_private_calls, pool, name) for name in backend_names()]
        looks += [partial(_onnx_runtime, pool, device) for device in DEVICES]
        diagnoses = [
            diagnosis for future in list(map(pool.meanwhile, looks)) for diagnosis in future.result()
        ]
    for name in DATASETS:
        place = find_dataset(name, data_dir)
        diagnoses.append(
            (name, bool(place), str(place or f"will be downloaded when it is needed. {how_to_supply(name)}"))
        )
    table = Table(box=None, show_header=False, pad_edge=False)
    for _ in range(3):
        table.add_column(overflow="fold")
    for what, works, detail in diagnoses:
        table.add_row(what, Text("ok", "green") if works else Text("no", "yellow"), Text(detail))
    console.print(table)
    console.print(
        "\nA backend can have an interpreter of its own: --python BACKEND=PATH, or [tool.stepmark.python]."
    )
