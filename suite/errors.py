"""The errors that reach users, and the exit codes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3
    CRASHED = 4


def worst(codes: Iterable[ExitCode]) -> ExitCode:
    """The code to exit with where several apply."""
    order = [ExitCode.OK, ExitCode.NO_VERDICT, ExitCode.CHECK_FAILED, ExitCode.CRASHED, ExitCode.BAD_INPUT]
    return max(codes, key=order.index, default=ExitCode.OK)


class InputError(Exception):
    """Something that the user gave is wrong. The message names the place and the cause."""


class Unsupported(Exception):
    """A backend can't do this here. The message says why."""


class NotInstalled(Unsupported):
    """A package that this needs is missing. The message says how to get it."""


class WorkerError(Exception):
    """A worker raised an unexpected error, or died."""


class Diverged(Exception):
    """Training left the finite numbers. The arguments are the step, counted from 1, and what happened."""

    def __str__(self) -> str:
        return f"{self.args[1]} at step {self.args[0]:,}; try a lower learning rate, or standardize the data"


def nearest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest valid one, or else all of them."""
    names = {choice.lower(): choice for choice in valid}
    if close := get_close_matches(name.lower(), names, n=1):
        return f"did you mean {names[close[0]]!r}?"
    listed = ", ".join(list(names.values())[:30])
    return f"choose from {listed}{', ...' if len(names) > 30 else ''}"


@contextmanager
def at(place: object) -> Iterator[None]:
    """Puts the place in front of the message of any InputError from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
