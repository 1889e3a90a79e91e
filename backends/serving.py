"""The worker's side of the pipe."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import IO, Any

from stepmark.backends import wire
from stepmark.suite.errors import Diverged, InputError, Unsupported

_replies: IO[bytes] | None = None


def emit(event: Any) -> None:
    """Hands `event` to the `on_event` of the call that is being served."""
    if _replies:
        wire.send(_replies, ("event", event))


def _read_requests(stream: IO[bytes], requests: "SimpleQueue[Any]") -> None:
    try:
        while True:
            requests.put(wire.receive(stream))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    # The parent has gone, however it went. Take any compiler along.
    os.killpg(0, signal.SIGKILL)


def serve() -> None:
    global _replies
    # Frameworks print, so the pipes get descriptors of their own and stdout goes to the log.
    incoming, _replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_read_requests, args=(incoming, requests), daemon=True).start()
    objects: list[Any] = []
    while True:
        handle, name, arguments, keep = requests.get()
        try:
            result = (resolve_name(name) if handle is None else getattr(objects[handle], name))(*arguments)
            if keep:
                objects.append(result)
            reply = ("result", len(objects) - 1 if keep else result)
        except (InputError, Unsupported, Diverged) as error:
            reply = ("raise", error)
        except MemoryError as error:
            reply = ("error", f"out of memory: {error}")
        except Exception as error:
            traceback.print_exc()
            reply = ("error", f"{type(error).__name__}: {' '.join(str(error).split())[:600]}")
        sys.stdout.flush()
        wire.send(_replies, reply)
