"""The worker's side of the pipe."""

import errno
import faulthandler
import os
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import IO, Any

from stepmark.backends.process import wire
from stepmark.suite.errors import Diverged, InputError, NotInstalled, Unsupported

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PR_SET_PDEATHSIG = 1
_replies: IO[bytes] | None = None
_objects: list[Any] = []  # those that the parent has made here, by handle


def emit(event: Any) -> None:
    """Hands `event` to the `on_event` of the call that is being served."""
    if _replies:
        wire.send(_replies, ("event", event))


def release(handle: int) -> None:
    _objects[handle] = None


def wake_when_orphaned() -> None:
    """Asks Linux to let this process go on, should it be stopped when its parent ends."""
    import ctypes

    ctypes.pythonapi.prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))


def _leave() -> None:
    """The parent has gone, however it went, and can't clear up. Takes any compiler along."""
    shutil.rmtree(os.environ.get(wire.SCRATCH, ""), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _failure(error: Exception) -> tuple[str, Any]:
    if isinstance(error, InputError | Unsupported | Diverged):
        return "raise", error
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        # It is no fault of this cell, and the next would fare no better.
        return "raise", OSError(error.errno, error.strerror, error.filename)
    if isinstance(error, ModuleNotFoundError) and error.name == "numpy":
        return "raise", NotInstalled(f"{sys.executable} has no NumPy, which workers need; install it there")
    if isinstance(error, MemoryError):
        return "error", f"out of memory: {error}".removesuffix(": ")
    with suppress(OSError):
        traceback.print_exc()
    return "error", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


def _read_requests(stream: IO[bytes], requests: "SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(wire.receive(stream))
    except EOFError:
        pass
    except Exception as error:
        # A request names modules, which this interpreter may lack. The parent may still be writing it.
        assert _replies
        wire.send(_replies, ("unreadable", _failure(error)))
        stream.read()
    finally:
        _leave()


def serve() -> None:
    global _replies
    # Frameworks print, so the pipes get descriptors of their own and stdout goes to the log.
    incoming, _replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(incoming, requests), daemon=True).start()
    while True:
        handle, name, arguments, keywords, keep = requests.get()
        try:
            function = resolve_name(name) if handle is None else getattr(_objects[handle], name)
            result = function(*arguments, **keywords)
            if keep:
                _objects.append(result)
                result = len(_objects) - 1
            reply = ("result", result)
        except Exception as error:
            reply = _failure(error)
        with suppress(OSError):
            sys.stdout.flush()
        try:
            wire.send(_replies, reply)
        except BrokenPipeError:
            _leave()
