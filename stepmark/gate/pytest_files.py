"""Users' pytest-benchmark tests as the gate's benchmarks: the parent's end of `pytest_host`."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from stepmark.backends import worker_only
from stepmark.backends.process import wire
from stepmark.backends.process.calls import Remote, WorkerRequest
from stepmark.backends.process.scheduler import make_freezable
from stepmark.backends.process.worker import WorkerTimeout
from stepmark.backends.user_code.loaded_files import Loaded
from stepmark.backends.user_code.own_code import label
from stepmark.backends.user_code.pytest_messages import (
    Agenda,
    Collected,
    Measured,
    Order,
    OutsideTest,
    Proceed,
    Ready,
    Reply,
    TakeTurn,
    TurnTaken,
)
from stepmark.gate.pairs.hosts import NotABenchmark, NotComparable
from stepmark.gate.pairs.players import Player
from stepmark.gate.pairs.sides import Side
from stepmark.suite.errors import InputError, Unsupported, WorkerError

_TEARDOWN_SECONDS = 60
_DESELECTED = (
    "pytest's settings or a conftest.py deselect it; select it with PYTEST_ADDOPTS, or leave it out with -k"
)


def is_pytest_target(target: str) -> bool:
    """A folder may share its name with a reference model; only one with Python files holds tests."""
    path = Path(target.partition("::")[0])
    return path.suffix == ".py" or (path.is_dir() and any(path.rglob("*.py")))


def _within(name: str, node: str) -> bool:
    return node in (".", name) or name.startswith((f"{node}::", f"{node}[", f"{node} [", f"{node}/"))


@dataclass(frozen=True)
class PytestFiles:
    targets: Sequence[str]  # files, folders or node ids
    keyword: str | None
    timeout: float | None
    opens_at_once: bool = False

    @property
    def title(self) -> str:
        return " ".join(self.targets)

    def start(self, side: Side, environment: Mapping[str, str]) -> PytestHost:
        return PytestHost(self, side, environment)

    def check(self, sides: Sequence[Side]) -> None:
        for target in self.targets:
            if not any(side.locate(target.partition("::")[0]).exists() for side in sides):
                raise InputError(f"{target}: no such file")


class PytestHost:
    def __init__(self, files: PytestFiles, side: Side, environment: Mapping[str, str]) -> None:
        self.versions: dict[str, str] = {}
        self._files, self._side = files, side
        self._python = side.python or sys.executable
        self._names: list[str] = []
        self._measured: list[str] = []  # what the tests that have run asked to be timed
        self._uncollected: dict[str, tuple[str, str]] = {}
        self._in_test = False
        self._events: SimpleQueue[Reply | WorkerError] = SimpleQueue()
        self._scratch = tempfile.TemporaryDirectory(prefix="stepmark-", ignore_cleanup_errors=True)
        self._pipe = Path(self._scratch.name, "orders")
        os.mkfifo(self._pipe)
        # Opened for reading too, so that neither end has to wait for the other.
        self._orders = os.fdopen(os.open(self._pipe, os.O_RDWR), "wb")
        self._worker = side.worker(self._python, environment)
        self._started = self._running = False

    @property
    def alive(self) -> bool:
        return self._running or not self._names

    def _run(self, paths: list[str]) -> None:
        scratch = self._scratch.name
        arguments = [*paths, f"--basetemp={scratch}/tmp", "-o", f"cache_dir={scratch}/cache"]
        # The worker imports plugins before pytest does, which `filterwarnings = error` must not punish.
        arguments += ["-W", "ignore:Module already imported:pytest.PytestAssertRewriteWarning"]
        arguments += ["-k", self._files.keyword] if self._files.keyword else []
        try:
            make_freezable(self._worker)
            code = self._worker.reporting(self._on_event).call(
                worker_only.pytest_host.run,
                arguments,
                self._pipe,
                self._side.trees,
                bool(self._files.keyword),
            )
            last_words = self._worker.log.read_text(errors="replace").split()[-60:]
            self._events.put(WorkerError(f"pytest ended with code {code}: {' '.join(last_words)}"))
        except (WorkerError, InputError, Unsupported, OSError) as error:
            self._events.put(WorkerError(error))

    def _on_event(self, event: Loaded | Measured | Reply) -> None:
        if isinstance(event, Loaded):
            self._side.loaded.update(event)
        elif isinstance(event, Measured):
            self._measured.append(event.name)
        else:
            self._events.put(event)

    def _receive(self, timeout: float | None) -> Reply:
        try:
            event = self._events.get(timeout=timeout)
        except Empty:
            self._worker.kill()
            event = WorkerTimeout("ran out of time")
        if isinstance(event, WorkerError):
            self._running = self._in_test = False
            raise event
        return event

    def _ask(self, order: Order, timeout: float | None = None) -> Reply:
        """Returns what the order brought. If it ended the test, raises what that ended with, if anything."""
        wire.send(self._orders, order)
        reply = self._receive(timeout or self._files.timeout)
        self._in_test = isinstance(reply, Ready | TurnTaken)
        if isinstance(reply, OutsideTest):
            _raise_unless_passed(reply.outcome, reply.reason)
        return reply

    def collect(self) -> list[str]:
        if not self._started:
            self._started = True
            self._start()
        return [*self._names, *self._measured, *self._uncollected]

    def _start(self) -> None:
        # Nodes are picked here, since pytest gives up if one that it is asked for is on the other side only.
        parts = [target.partition("::") for target in self._files.targets]
        located = [(self._side.locate(path), colons + node) for path, colons, node in parts]
        nodes = [label(path, self._side.cwd, self._side.trees) + node for path, node in located]
        if not (paths := [str(path) for path, _ in located if path.exists()]):
            return
        self._running = True
        threading.Thread(target=self._run, args=(list(dict.fromkeys(paths)),), daemon=True).start()
        try:
            collected = self._receive(self._files.timeout)
        except WorkerError as error:
            if str(error).startswith("ModuleNotFoundError: No module named 'pytest"):
                raise InputError(f"{self._python}: install pytest and pytest-benchmark") from error
            raise
        assert isinstance(collected, Collected)
        self._uncollected, self.versions = collected.uncollected, collected.versions
        self._names, deselected = (
            [name for name in each if any(_within(name, node) for node in nodes)]
            for each in (collected.names, collected.deselected)
        )
        self._uncollected |= dict.fromkeys(deselected, ("not comparable", _DESELECTED))

    def _test_of(self, name: str) -> str | None:
        """A test's further measurements are named `TEST [MEASUREMENT]`."""
        if name in self._names:
            return name
        return next((test for test in self._names if name.startswith(f"{test} [")), None)

    def plan(self, names: Sequence[str]) -> None:
        if self._running:
            self._ask(Agenda([(test, name) for name in names if (test := self._test_of(name))]))

    def open(self, name: str) -> Player | None:
        if not self._test_of(name):
            for node, outcome in self._uncollected.items():
                if _within(name, node):
                    _raise_unless_passed(*outcome)
            return None
        ready = self._ask(Proceed.START_TEST)
        if not isinstance(ready, Ready):
            return None
        subject: Remote[worker_only.pytest_host.Subject] = Remote(self._take_turn, 0)
        return Player(self._side.name, self._worker.pid, subject, ready.rounds, ready.repeatable)

    def _take_turn(self, request: WorkerRequest) -> object:
        with suppress(Unsupported):
            reply = self._ask(TakeTurn(request.name, *request.arguments))
            if isinstance(reply, TurnTaken):
                return reply.answer
        raise WorkerError("the test ended while it was being timed")

    def finish(self) -> None:
        if self._in_test:
            self._ask(Proceed.FINISH_TEST)

    def close(self, gently: bool = False) -> None:
        if gently and self._running:
            with suppress(WorkerError):
                self._ask(Proceed.END_SESSION, _TEARDOWN_SECONDS)
        self._worker.close()
        self._orders.close()
        self._scratch.cleanup()


def _raise_unless_passed(outcome: str, reason: str | None) -> None:
    if outcome == "failed":
        raise WorkerError(reason)
    if outcome == "skipped":
        raise Unsupported(reason)
    if outcome == "not comparable":
        raise NotComparable(reason)
    if outcome == "not a benchmark":
        raise NotABenchmark(reason)
