"""What the gate asks of Linux's scheduler. On other systems, it does without."""

from __future__ import annotations

import os
import random
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from stepmark.backends.worker import Worker

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1


def make_freezable(worker: Worker) -> None:
    """A stopped worker can't notice that its parent was killed, unless the kernel wakes it."""
    if _LINUX:
        worker.call("ctypes:pythonapi.prctl", _PR_SET_PDEATHSIG, int(signal.SIGCONT))


def freeze(pid: int, stopped: bool) -> None:
    """Stops a worker with its threads and children, or lets it go on."""
    if _LINUX:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGSTOP if stopped else signal.SIGCONT)


def thread_seconds(pid: int, thread: int) -> tuple[float, float]:
    """So far on a processor, and waiting for one. The main thread's id is the process's."""
    with suppress(OSError, ValueError):
        ran, waited, _ = Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()
        return int(ran) / 1e9, int(waited) / 1e9
    return 0.0, 0.0


def usage(pid: int) -> tuple[float, dict[int, float]]:
    """Seconds so far on a processor: of the whole process, ended threads included, and of each live one."""
    with suppress(OSError):
        threads = sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda each: (each != pid, each))
        process_clock = ~pid << 3 | 2  # as clock_getcpuclockid, which Python lacks, makes it
        return time.clock_gettime(process_clock), {each: thread_seconds(pid, each)[0] for each in threads}
    return 0.0, {}


@contextmanager
def pinned(sides: Sequence[Sequence[int]]) -> Iterator[None]:
    """Gives each of a side's threads a core of its own, and both sides the same cores, if there are enough.

    Cores differ in speed from moment to moment, and threads that wake together are often put on one.
    """
    if not all(sides):
        yield
        return
    every = os.sched_getaffinity(0)
    cores = random.sample(sorted(every), len(every)) if max(map(len, sides)) <= len(every) else []
    places = [place for threads in sides for place in zip(threads, cores, strict=False)]
    try:
        for thread, core in places:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, [core])
        yield
    finally:
        for thread, _ in places:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, every)
