"""A fresh process that computes for the parent, and whose crash or hang costs nothing else."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import stepmark
from stepmark.backends.process import wire
from stepmark.backends.process.calls import Caller, WorkerRequest
from stepmark.suite.errors import NotInstalled, Unsupported, WorkerError
from stepmark.suite.records.results import Cause

PACKAGE = Path(stepmark.__file__).parent
BOOT = "backends/process/boot.py"
_LAST_BYTES = 1000


def part_of(package: Path, path: str) -> Path:
    """A path in a stepmark that is installed at `package`, or checked out around it."""
    return (package if (package / "suite").is_dir() else package.parent) / path


class WorkerTimeout(WorkerError):
    """The worker was killed because its time had run out."""


def cause_of(error: Unsupported | WorkerError) -> Cause:
    """For the record of a check that `error` prevented."""
    if isinstance(error, WorkerError):
        return "broke"
    return "not_installed" if isinstance(error, NotInstalled) else "unsupported"


class Worker(Caller):
    """InputError, Unsupported and a full disk come through its calls as they are.

    `package` is the folder of the stepmark that the worker runs; `environment` is added to the parent's.
    """

    def __init__(
        self,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
        log: Path | None = None,
        cwd: Path | None = None,
        package: Path = PACKAGE,
    ) -> None:
        # Frameworks leave files in the working directory.
        self._scratch = tempfile.TemporaryDirectory(prefix="stepmark-", ignore_cleanup_errors=True)
        self.log = log or Path(self._scratch.name, "worker.log")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.patience: float | None = None  # seconds of silence during a call that count as a hang
        self._timed_out = self._killed = False
        self._fatal: Exception | None = None
        with self.log.open("ab") as output:
            self._process = subprocess.Popen(
                [python, "-u", str(part_of(package, BOOT)), str(package)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=cwd or self._scratch.name,
                env={**os.environ, **(environment or {}), wire.SCRATCH: self._scratch.name},
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        if self._process.poll() is None:
            return True
        self.kill()
        return False

    def send(self, request: WorkerRequest) -> Any:
        if self._fatal:
            raise self._fatal
        with self._alarm(request.timeout):
            kind, value = self._exchange(
                (request.handle, request.name, request.arguments, request.keywords, request.keep)
            )
            while kind == "event":
                if request.on_event:
                    request.on_event(value)
                kind, value = self._exchange(None)
        if kind == "unreadable":
            # The rest of the stream can't be trusted.
            self.kill()
            self._process.wait()
            kind, value = value
            self._fatal = value if kind == "raise" else WorkerError(value)
        if kind == "raise":
            raise value
        if kind == "error":
            raise WorkerError(value)
        return value

    def _exchange(self, request: Any) -> tuple[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            with self._alarm(self.patience):
                if request:
                    wire.send(self._process.stdin, request)
                return wire.receive(self._process.stdout)
        except (EOFError, OSError, ValueError, UnpicklingError):
            raise self._cause_of_death() from None

    @contextmanager
    def _alarm(self, seconds: float | None) -> Iterator[None]:
        alarm = threading.Timer(seconds or 0, self._time_out)
        alarm.daemon = True
        if seconds is not None:
            alarm.start()
        try:
            yield
        finally:
            alarm.cancel()

    def _time_out(self) -> None:
        self._timed_out = True
        self.kill()

    def _cause_of_death(self) -> WorkerError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self.kill()
        code = self._process.wait()
        if self._timed_out:
            return WorkerTimeout("ran out of time")
        if code == -signal.SIGKILL:
            return WorkerError("the worker was killed (SIGKILL), as happens when memory runs out")
        if code < 0:
            return WorkerError(f"the worker crashed ({signal.Signals(-code).name})")
        return WorkerError(": ".join([f"the worker exited with code {code}", *self._last_words()]))

    def _last_words(self) -> list[str]:
        with suppress(OSError), self.log.open("rb") as log:
            log.seek(max(0, self.log.stat().st_size - _LAST_BYTES))
            return log.read(_LAST_BYTES).decode(errors="replace").strip().splitlines()[-1:]
        return []

    def kill(self) -> None:
        """Ends the worker and whatever it started. Safe from any thread."""
        # Also when it has died, for its children's sake; but only once, since its id may then be reused.
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                assert pipe
                pipe.close()
        self._scratch.cleanup()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
