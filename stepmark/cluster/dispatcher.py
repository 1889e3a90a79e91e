"""Spreads a run over the workers of a Dask scheduler.

Dask sees workers and threads, but timing needs a whole machine. So each spec and seed is sent to a worker
that is chosen here, once nothing else of the run is on its machine.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from stepmark import __version__
from stepmark.cluster.task import GPU, Delivery, introduce, pack, run_task
from stepmark.runs import selection
from stepmark.runs.cell_groups import blank_cell, is_final
from stepmark.runs.local import Job
from stepmark.runs.progress import Listener
from stepmark.runs.results_writer import ResultsWriter, is_of
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError, at
from stepmark.suite.files import replacing
from stepmark.suite.records.results import Cell, Machine

try:
    import dask
    import distributed
except ImportError:
    raise InputError("--cluster: needs Dask; install stepmark's `cluster` extra") from None

ATTEMPTS = 3
POLL_SECONDS = 0.5
TRANSFER_SECONDS = 600
_UNKNOWN = Machine("unknown", 0, 0, "unknown", "a lost worker")
_log = logging.getLogger("stepmark")


@dataclass(frozen=True, eq=False)
class _Node:
    address: str
    machine: Machine
    has_gpu: bool


def _patience() -> float:
    """Seconds to wait for the scheduler, and for a worker when there is none."""
    return float(dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


def _met(who: str, answer: Any) -> dict[str, Any]:
    if isinstance(answer, BaseException):
        raise InputError(f"{who} can't run stepmark ({answer}); install stepmark {__version__} there")
    if answer["version"] != __version__:
        raise InputError(f"{who} has stepmark {answer['version']}; install stepmark {__version__} there")
    return answer


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        client = distributed.Client(address, timeout=_patience(), set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"no Dask scheduler can be reached there: {error}") from None
    with client:
        try:
            answer = client.run_on_scheduler(introduce)
        except Exception as error:
            answer = error
        # It reads each task's function before it passes it on.
        _met("the scheduler", answer)
        yield client


def _is_complete(cells: Sequence[Cell], options: Options) -> bool:
    """Where it is not, all cells run again, for those that are compared must share a machine."""
    devices = options.devices or {"cpu", *(cell.device for cell in cells)}
    due = {slot for slot in selection.asked_slots(options) if slot.device in devices}
    return (
        due <= {(cell.backend, cell.mode, cell.device) for cell in cells}
        and any(map(is_final, cells))
        and all(is_final(cell) or cell.status == "unsupported" for cell in cells)
        and not any(cell.weights and not cell.onnx and options.export for cell in cells)
    )


class _Dispatcher:
    def __init__(
        self, client: Any, options: Options, folder: Path, writer: ResultsWriter, listener: Listener
    ) -> None:
        self._client, self._options, self._folder = client, options, folder
        self._writer, self._listener = writer, listener
        self._nodes: dict[str, _Node] = {}
        self._needs_gpu = "gpu" in options.devices
        self._waiting: dict[int, Job] = {}
        self._running: dict[Any, tuple[int, Job, _Node]] = {}
        self._failed_on: defaultdict[int, list[str]] = defaultdict(list)
        self._hardware: dict[tuple[str, int], object] = {}  # that each model and seed is held to

    def run(self, work: Sequence[Job]) -> None:
        self._waiting = dict(enumerate(work))
        if not self._await_workers():
            wanted = f"worker with --resources {GPU}=1" if self._nodes else "workers"
            raise InputError(f"the scheduler has no {wanted}, and none came within {_patience():g} s")
        if not self._options.devices:
            self._needs_gpu = any(node.has_gpu for node in self._nodes.values())
        for cell in filter(is_final, self._writer.earlier.values()):
            if machine := self._writer.results.machines.get(cell.machine):
                self._hardware[cell.model, cell.seed] = self._kind(machine)
        while self._waiting or self._running:
            if not (self._running or self._await_workers()):
                raise ConnectionError(f"every worker was lost, and none came within {_patience():g} s")
            self._dispatch()
            sleep(POLL_SECONDS)
            self._look_around()
            self._collect()

    def _able(self) -> list[_Node]:
        return [node for node in self._nodes.values() if node.has_gpu or not self._needs_gpu]

    def _await_workers(self) -> bool:
        deadline = monotonic() + _patience()
        self._look_around()
        while not self._able() and monotonic() < deadline:
            sleep(POLL_SECONDS)
            self._look_around()
        return bool(self._able())

    def _look_around(self) -> None:
        try:
            addresses = self._client.nthreads()
        except Exception as error:
            raise ConnectionError(f"the scheduler at {self._options.cluster} was lost: {error}") from None
        self._nodes = {address: node for address, node in self._nodes.items() if address in addresses}
        for address in sorted(addresses.keys() - self._nodes.keys()):
            answer = self._client.run(introduce, workers=[address], on_error="return")[address]
            if not isinstance(answer, OSError):  # or else it has just gone
                facts = _met(f"the worker at {address}", answer)
                self._nodes[address] = _Node(address, Machine(**facts["machine"]), facts["has_gpu"])

    def _kind(self, machine: Machine) -> object:
        """A sweep's variants are set side by side, so they get equal hardware. Cards aren't known here."""
        return machine.processor, machine.cores, self._needs_gpu and machine.hostname

    def _dispatch(self) -> None:
        hosts = defaultdict(set)
        for node in self._able():
            hosts[self._kind(node.machine)].add(node.machine.hostname)
        self._hardware = {unit: kind for unit, kind in self._hardware.items() if kind in hosts}
        busy = {node.machine.hostname for _, _, node in self._running.values()}
        for node in self._able():
            host, kind = node.machine.hostname, self._kind(node.machine)
            for number, (spec, seed) in self._waiting.items() if host not in busy else ():
                # A broken machine fails fast, and would use up every attempt while the others are busy.
                if host in (failed := self._failed_on[number]) and hosts[kind].difference(failed):
                    continue
                if self._hardware.setdefault((spec.name, seed), kind) == kind:
                    self._send(number, self._waiting.pop(number), node)
                    busy.add(host)
                    break

    def _send(self, number: int, job: Job, node: _Node) -> None:
        slots = selection.asked_slots(self._options)
        options = replace(
            self._options,
            backends=list(dict.fromkeys(slot.backend for slot in slots)),
            devices=self._options.devices if self._needs_gpu else ("cpu",),
        )
        with warnings.catch_warnings():
            # The data goes to one worker, once, so there is nothing to gain from scattering it.
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self._client.submit(
                run_task,
                pack(job, options),
                workers=[node.address],
                resources={GPU: 1} if self._needs_gpu else None,
                pure=False,
            )
        self._running[future] = number, job, node
        self._listener.working(f"{job[0].name}, seed {job[1]}: on {node.machine.hostname}")

    def _collect(self) -> None:
        for future, (number, job, node) in list(self._running.items()):
            present = self._nodes.get(node.address) is node
            if present and not future.done():
                continue
            del self._running[future]
            try:
                if not present:
                    raise ConnectionResetError("its worker was lost")
                with at(node.machine.hostname):
                    delivery = future.result(timeout=TRANSFER_SECONDS)
            except InputError:
                raise
            except Exception as error:
                self._try_again(number, job, node.machine.hostname, str(error) or type(error).__name__)
            else:
                self._store(delivery)
            finally:
                future.release()

    def _try_again(self, number: int, job: Job, host: str, why: str) -> None:
        spec, seed = job
        self._failed_on[number].append(host)
        if len(self._failed_on[number]) < ATTEMPTS:
            _log.warning("%s, seed %d, will run again. On %s: %s", spec.name, seed, host, why)
            self._waiting[number] = job
            return
        reason = f"failed {ATTEMPTS} times, last on {host}: {why}"
        slots = [s for s in selection.asked_slots(self._options) if s.device == "cpu" or self._needs_gpu]
        finished = {key for key, cell in self._writer.earlier.items() if is_final(cell)}
        cells = [
            replace(cell, machine="lost", status="failed", reason=reason)
            for slot in slots
            if (cell := blank_cell(spec, seed, slot, self._options)).key not in finished
        ]
        self._store(Delivery(cells, {"lost": _UNKNOWN}, {}))

    def _store(self, delivery: Delivery) -> None:
        for path, content in delivery.files.items():
            with replacing(self._folder / path) as draft:
                draft.write_bytes(content)
        self._writer.keep(*delivery.cells, machines=delivery.machines)
        for cell in delivery.cells:
            self._listener.finished(cell)
            if cell.onnx:
                self._listener.exported(cell)


def run_there(
    work: Sequence[Job], options: Options, folder: Path, writer: ResultsWriter, listener: Listener
) -> None:
    def earlier(job: Job) -> list[Cell]:
        return [cell for cell in writer.earlier.values() if cell.seed == job[1] and is_of(cell, job[0])]

    if due := [job for job in work if not _is_complete(earlier(job), options)]:
        with at(f"--cluster {options.cluster}"), _connected(str(options.cluster)) as client:
            _Dispatcher(client, options, folder, writer, listener).run(due)
