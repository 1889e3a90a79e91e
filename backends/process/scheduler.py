"""What timing asks of Linux's scheduler. On other systems, it does without."""

from __future__ import annotations

import os
import random
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepmark.backends.process.calls import Caller, WorkerRequest
from stepmark.backends.process.serving import wake_when_orphaned
from stepmark.backends.process.worker import Worker

_LINUX = sys.platform == "linux"
_STOPPING_SECONDS = 0.05
_CHILDREN_FAULTS = slice(8, 9)  # cminflt, in a process's stat file


def make_freezable(worker: Caller) -> None:
    """A stopped worker can't notice that its parent was killed, unless the kernel wakes it."""
    if _LINUX:
        worker.call(wake_when_orphaned)


def freeze(pid: int) -> None:
    """Stops a worker with its threads and children.

    One thread takes the signal and stops the rest. Were the other side to take its core first, they would
    spin beside that side for a whole time slice, so this waits until they have stopped.
    """
    if _LINUX:
        with suppress(ProcessLookupError, ChildProcessError):
            os.killpg(pid, signal.SIGSTOP)
            # Not for ever: a thread that is starting a child can't stop until that child has moved on.
            deadline = time.monotonic() + _STOPPING_SECONDS
            states = os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG
            while not os.waitid(os.P_PID, pid, states) and time.monotonic() < deadline:
                time.sleep(1e-5)


class KeptStopped(Caller):
    """A worker that is awake only during calls, since idle thread pools spin and would slow others."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def send(self, request: WorkerRequest) -> Any:
        if self._worker.alive:
            thaw(self._worker.pid)
        try:
            return self._worker.send(request)
        finally:
            if self._worker.alive:
                freeze(self._worker.pid)


def thaw(pid: int) -> None:
    if _LINUX:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGCONT)


@dataclass(frozen=True)
class Usage:
    """What a process has had of the processors, in seconds."""

    ran: dict[int, float]  # for each of the threads that were asked about
    waited: dict[int, float]  # while they were ready to run
    total: float  # with every other thread, ended or not, and the live children
    had_children: int  # grows when a child ends: Linux gives their time too coarsely, but counts their faults

    def since(self, earlier: Usage) -> Usage:
        ran = {thread: seconds - earlier.ran.get(thread, 0) for thread, seconds in self.ran.items()}
        waited = {thread: seconds - earlier.waited.get(thread, 0) for thread, seconds in self.waited.items()}
        return Usage(ran, waited, self.total - earlier.total, self.had_children - earlier.had_children)

    @property
    def crowded_out(self) -> float:
        """The waiting that the process's own threads and children can't account for."""
        helpers = max(self.total - sum(self.ran.values()), 0)
        return 0 if self.had_children else max(sum(self.waited.values()) - helpers, 0)


def _fields(pid: int, name: str) -> list[bytes]:
    """Empty once the thread has ended. They start after the program's name, which may hold spaces."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes().rpartition(b")")[2].split()
    return []


def _family_seconds(pid: int, threads: Sequence[int]) -> float:
    children = [int(child) for thread in threads for child in _fields(pid, f"task/{thread}/children")]
    with suppress(OSError):
        process_clock = ~pid << 3 | 2  # as clock_getcpuclockid, which Python lacks, makes it
        return time.clock_gettime(process_clock) + sum(_family_seconds(each, [each]) for each in children)
    return 0.0


def all_threads(pid: int) -> list[int]:
    """The main thread, whose id is the process's, comes first."""
    with suppress(OSError):
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda each: (each != pid, each))
    return []


def usage(pid: int, threads: Sequence[int]) -> Usage:
    times = {thread: found for thread in threads if (found := _fields(pid, f"task/{thread}/schedstat"))}
    return Usage(
        {thread: int(ran) / 1e9 for thread, (ran, _, _) in times.items()},
        {thread: int(waited) / 1e9 for thread, (_, waited, _) in times.items()},
        _family_seconds(pid, threads),
        sum(map(int, _fields(pid, "stat")[_CHILDREN_FAULTS])),
    )


@contextmanager
def pinned(affinity: Mapping[int, slice]) -> Iterator[bool]:
    """Holds each thread to its slice of the cores, and tells whether there were enough of them.

    Cores differ in speed from moment to moment, and threads that wake together are often put on one.
    """
    every = sorted(os.sched_getaffinity(0)) if affinity else []
    cores = random.sample(every, len(every))
    if not (affinity and all(cores[share] for share in affinity.values())):
        yield False
        return
    try:
        for thread, share in affinity.items():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, cores[share])
        yield True
    finally:
        for thread in affinity:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, every)
