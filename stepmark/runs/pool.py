"""Workers that do untimed work for many cells, and sleep while any cell is timed."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from stepmark.backends import session, worker_only
from stepmark.backends.launch import start_worker
from stepmark.backends.process.calls import Caller, WorkerRequest
from stepmark.backends.process.worker import Worker
from stepmark.backends.registry import REFERENCE_BACKEND
from stepmark.settings import config
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Arrays
from stepmark.suite.errors import InputError, Unsupported, WorkerError, at
from stepmark.suite.loading.networks import Capture
from stepmark.suite.loading.sampling import draw
from stepmark.suite.records.machine import usable_cores
from stepmark.suite.spec import Spec
from stepmark.suite.spec.captured import CapturedNetwork, ModuleSource
from stepmark.suite.spec.problem import Problem
from stepmark.suite.storage.weights_file import is_from_run, with_weights

# A worker that says nothing for this long, or for a longer --timeout, counts as hung.
SILENCE_SECONDS = 1800
T = TypeVar("T")


class SharedWorker(Caller):
    """A worker that starts when it is first needed, and again after it has died."""

    def __init__(self, pool: "WorkerPool", setup: Setup, python: str) -> None:
        self._pool, self.setup, self._python = pool, setup, python
        self._worker: Worker | None = None
        self._lock = threading.Lock()

    def send(self, request: WorkerRequest) -> Any:
        with self._lock:
            if not (self._worker and self._worker.alive):
                self._worker = self._pool.start(self.setup, self._python)
            return self._worker.send(request)


class WorkerPool:
    """Owns every worker of a run, so that however the run ends, none is left."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._workers: list[Worker] = []
        self._shared_workers: dict[tuple[str, Setup], SharedWorker] = {}
        self._threads = ThreadPoolExecutor(16)
        self._lock = threading.Lock()
        self._closed = False

    def start(self, setup: Setup, python: str | None = None, **settings: Any) -> Worker:
        with self._lock:
            if self._closed:
                raise WorkerError("the run has ended")
            for ended in [worker for worker in self._workers if not worker.alive]:
                ended.close()
                self._workers.remove(ended)
            python = python or self.options.python(setup.backend)
            self._workers.append(start_worker(setup, python, self.options.environment, **settings))
            self._workers[-1].patience = max(self.options.timeout or 0, SILENCE_SECONDS)
            return self._workers[-1]

    def _shared(self, name: str, setup: Setup) -> SharedWorker:
        return self._shared_workers.setdefault(
            (name, setup), SharedWorker(self, setup, self.options.python(name))
        )

    def framework(self, backend: str) -> SharedWorker:
        # Compiled mode brings a backend's best settings. Files are the same from any device.
        return self._shared(backend, Setup(backend, "compiled", "cpu", min(usable_cores(), 4)))

    def onnx_runtime(self, device: str, threads: int) -> SharedWorker:
        return self._shared(
            "onnxruntime", Setup(REFERENCE_BACKEND, "eager", device, threads, self.options.tf32)
        )

    def reference(self) -> Caller:
        """The float64 reference's worker, started. Raises Unsupported where its framework is missing."""
        shared = self.framework(REFERENCE_BACKEND)
        shared.call(session.start, shared.setup)
        return shared

    @contextmanager
    def _module_worker(self, doing: str) -> Iterator[Caller]:
        try:
            yield self.reference()
        except Unsupported as error:
            raise InputError(f"a module needs PyTorch, whichever backend trains it: {error}") from None
        except WorkerError as error:
            raise WorkerError(f"while {doing}: {error}") from None

    def capture(self, source: ModuleSource) -> CapturedNetwork:
        with self._module_worker(f"capturing {source.target}") as worker:
            return worker.call(worker_only.tracing.capture, source)

    def _first_weights(self, source: ModuleSource, seed: int) -> Arrays:
        with (
            at(f"{source.target}, with seed {seed}"),
            self._module_worker(f"building {source.target}") as worker,
        ):
            return worker.call(worker_only.building.first_weights, source, seed)

    def draw(self, spec: Spec, seed: int, weights: Path | None = None) -> Problem:
        """`weights` is a run's file or, for a module, a state_dict."""
        if weights and spec.module and not is_from_run(weights):
            source = replace(spec.module.source, weights=str(weights.absolute()))
            return draw(spec, seed, lambda *_: self._first_weights(source, seed))
        problem = draw(spec, seed, self._first_weights)
        return with_weights(problem, weights) if weights else problem

    def meanwhile(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(function, *arguments)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


@contextmanager
def capturing(python_flags: Sequence[str] = ()) -> Iterator[Capture]:
    """For loading specs. Unless one names a module, no worker starts and no interpreter is looked for."""
    with ExitStack() as stack:
        pool = cache(
            lambda: stack.enter_context(WorkerPool(Options(pythons=config.interpreters(python_flags))))
        )
        yield lambda source: pool().capture(source)
