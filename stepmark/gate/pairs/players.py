"""The two sides of a benchmark, of which only the one whose turn it is runs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Generic, Protocol

from stepmark.backends.process import scheduler
from stepmark.backends.process.calls import R, Remote
from stepmark.suite.errors import WorkerError

# A side waits about this long for the parent, after its clock has stopped.
_HANDOVER_SECONDS = 0.0003


class Timed(Protocol):
    """A benchmark in its worker: a spec's session, or the call that a test benchmarks."""

    def time_steps(self, count: int, /) -> float: ...

    def profile(self, count: int, /) -> dict[str, float]: ...


class SideError(WorkerError):
    """A WorkerError whose message starts with the side that it came from."""


@contextmanager
def blaming(side: str) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        raise SideError(f"{side}: {error}") from error


@dataclass
class Player:
    """One side's benchmark, ready to be timed."""

    side: str
    pid: int
    timed: Remote[Timed]
    rounds: int | None = None  # the steps that a test asks for itself
    repeatable: bool = True  # whether it may take more than those
    one_thread: bool = False  # whether its framework was told to use one, so that any others only dispatch
    threads: Sequence[int] = ()  # those that do its work, where each has a core of its own

    def turn(self, method: Callable[[Timed, int], R], steps: int) -> Turn[R]:
        watched = self.threads or [self.pid]
        before, start = scheduler.usage(self.pid, watched), perf_counter()
        scheduler.thaw(self.pid)
        with blaming(self.side):
            answer = self.timed.call(method, steps)
        elapsed = perf_counter() - start
        # Thread pools spin after their work is done, and would slow the other side down.
        scheduler.freeze(self.pid)
        waited = scheduler.usage(self.pid, watched).since(before).crowded_out
        return Turn(answer, elapsed, max(waited - _HANDOVER_SECONDS, 0))


@dataclass(frozen=True)
class Turn(Generic[R]):
    answer: R
    elapsed: float  # as the parent sees it, with a test's setup
    waited: float  # for a processor that another program had


def play_round(players: Sequence[Player], method: Callable[[Timed, int], R], steps: int) -> list[Turn[R]]:
    turns = {player.side: player.turn(method, steps) for player in random.sample(players, len(players))}
    return [turns[player.side] for player in players]


@contextmanager
def frozen(players: Sequence[Player]) -> Iterator[None]:
    try:
        for player in players:
            scheduler.freeze(player.pid)
        yield
    finally:
        for player in players:
            scheduler.thaw(player.pid)


def own_rounds(players: Sequence[Player]) -> int | None:
    """The only steps that may be taken, where a test can't be repeated at will."""
    if all(player.repeatable for player in players):
        return None
    return min(player.rounds for player in players if player.rounds)


def share_waited(turns: Sequence[Turn[R]]) -> float:
    return round(max(turn.waited / turn.elapsed for turn in turns), 3)
