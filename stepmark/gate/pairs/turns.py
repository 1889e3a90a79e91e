"""Two live processes take short turns, so that whatever the machine does, it does to both."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import compress
from math import ceil, log, prod, sqrt
from statistics import stdev
from time import perf_counter
from typing import Any, Protocol

from stepmark.backends.process import scheduler
from stepmark.backends.process.worker import WorkerError
from stepmark.suite.stats.verdicts import Pair, calm_rounds
from stepmark.suite.storage.gate_results import Growth

TURN_SECONDS = 0.002
# A pair that may go on does so until its ratio has this standard error.
STEADY = 0.005
SPOILT = 0.012  # a standard error that would stand out among the other pairs
FEW_BATCHES = 9
PROFILE_SECONDS = 1.5
PROFILE_TURN_SECONDS = 0.02
LONGEST_PROFILE_TURN_SECONDS = 0.5
WARM_UP_SECONDS = 0.02
# Each process takes a multiple of this many steps, so that a stall that comes this often has its true weight.
CYCLE = 20
LONGEST_CYCLE_SECONDS = 20.0
# A side waits about this long for the parent, after its clock has stopped.
_HANDOVER_SECONDS = 0.0003


class Callee(Protocol):
    def call(self, method: str, /, *arguments: Any, timeout: float | None) -> Any: ...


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
    callee: Callee
    timeout: float | None
    rounds: int | None = None  # the steps that a test asks for itself
    repeatable: bool = True  # whether it may take more than those
    one_thread: bool = False  # whether its framework was told to use one, so that any others only dispatch
    threads: Sequence[int] = ()  # those that do its work, where each has a core of its own

    def turn(self, method: str, steps: int) -> Turn:
        watched = self.threads or [self.pid]
        before, start = scheduler.usage(self.pid, watched), perf_counter()
        scheduler.thaw(self.pid)
        with blaming(self.side):
            answer = self.callee.call(method, steps, timeout=self.timeout)
        elapsed = perf_counter() - start
        # Thread pools spin after their work is done, and would slow the other side down.
        scheduler.freeze(self.pid)
        waited = scheduler.usage(self.pid, watched).since(before).crowded_out
        return Turn(answer, elapsed, max(waited - _HANDOVER_SECONDS, 0))


@dataclass(frozen=True)
class Turn:
    answer: Any
    elapsed: float  # as the parent sees it, with a test's setup
    waited: float  # for a processor that another program had


def _round(players: Sequence[Player], method: str, steps: int) -> list[Turn]:
    turns = {player.side: player.turn(method, steps) for player in random.sample(players, len(players))}
    return [turns[player.side] for player in players]


@contextmanager
def _frozen(players: Sequence[Player]) -> Iterator[None]:
    try:
        for player in players:
            scheduler.freeze(player.pid)
        yield
    finally:
        for player in players:
            scheduler.thaw(player.pid)


def _warm_up(players: Sequence[Player]) -> tuple[float, list[list[int]]]:
    """Returns the seconds that a step takes on the slower side, and each side's `_busy_threads`."""

    def usages() -> list[scheduler.Usage]:
        return [scheduler.usage(player.pid, scheduler.all_threads(player.pid)) for player in players]

    steps = 1
    while True:
        before = usages()
        turns = _round(players, "time_steps", steps)
        used = list(map(scheduler.Usage.since, usages(), before))
        awake = [
            turn.elapsed - usage.waited.get(player.pid, 0)
            for player, turn, usage in zip(players, turns, used, strict=True)
        ]
        if (elapsed := max(awake)) >= WARM_UP_SECONDS / 2:
            return elapsed / steps, list(map(_busy_threads, players, awake, used))
        steps = ceil(steps * WARM_UP_SECONDS / max(elapsed, WARM_UP_SECONDS / 30))


def _busy_threads(player: Player, awake: float, used: scheduler.Usage) -> list[int]:
    """Those that did the turn's work. None if it also went to children or to short-lived threads: they would
    inherit a single core, which would hide how well the work is spread."""
    busy = [thread for thread, seconds in used.ran.items() if seconds > 0.1 * awake]
    accounted = sum(used.ran[thread] for thread in busy) > 0.8 * used.total and not used.had_children
    return busy if accounted and used.ran.get(player.pid, 0) > 0.6 * awake else []


def _affinity(player: Player, busy: Sequence[int]) -> dict[int, slice]:
    if player.one_thread:
        return {
            thread: slice(1) if thread == player.pid else slice(1, None)
            for thread in scheduler.all_threads(player.pid)
        }
    return {thread: slice(place, place + 1) for place, thread in enumerate(busy)}


@contextmanager
def _warm(players: Sequence[Player]) -> Iterator[float]:
    """Gives both sides the same cores. Yields the seconds that a step then takes."""
    _round(players, "time_steps", 1)
    step, threads = _warm_up(players)
    base, head = map(_affinity, players, threads)
    with scheduler.pinned(base | head if base and head else {}) as pinned:
        for player, busy in zip(players, threads, strict=True):
            # Threads that share a core wait for each other, which is no sign of a neighbour.
            player.threads = busy if pinned and not player.one_thread else ()
        yield step if all(len(busy) == 1 for busy in threads) else _warm_up(players)[0]


def _batch(step: float, seconds: float) -> tuple[int, int]:
    """The rounds, and the steps in a turn, that make whole cycles and last about `seconds`."""
    if step * CYCLE > LONGEST_CYCLE_SECONDS:
        return ceil(LONGEST_CYCLE_SECONDS / step), 1
    fitting = max(1, round(TURN_SECONDS / step))
    steps = fitting - fitting % CYCLE or max(part for part in range(1, fitting + 1) if CYCLE % part == 0)
    cycle = max(CYCLE, steps)
    return ceil(seconds / (step * cycle)) * cycle // steps, steps


def _own_rounds(players: Sequence[Player]) -> int | None:
    """The only steps that may be taken, where a test can't be repeated at will."""
    if all(player.repeatable for player in players):
        return None
    return min(player.rounds for player in players if player.rounds)


def _share_waited(turns: Sequence[Turn]) -> float:
    return round(max(turn.waited / turn.elapsed for turn in turns), 3)


def _record(played: Sequence[Sequence[Turn]], steps: int) -> Pair:
    # A coarse timer of the test's own can read zero.
    base, head = ([max(turn.answer, 1e-9) for turn in side] for side in zip(*played, strict=True))
    return Pair(steps, base, head, list(map(_share_waited, played)))


def goes_on(ratios: Sequence[float], spent: float, seconds: float, longest: float) -> bool:
    """Whether a pair takes another batch, given the log ratios of those that it has taken."""
    error = stdev(ratios) / sqrt(len(ratios)) if len(ratios) > 1 else 0
    if spent < longest:
        return spent < seconds or len(ratios) < 3 or error >= STEADY
    # Among a few batches, one that was hit spoils the pair, and it takes many pairs to outvote that one.
    return len(ratios) < FEW_BATCHES and error > SPOILT and spent < 3 * longest


def time_pair(players: Sequence[Player], seconds: float, longest: float) -> Pair:
    """Times the base and the head for `seconds` each, and up to `longest` while their times are restless."""
    with _frozen(players):
        if rounds := _own_rounds(players):
            return _record([_round(players, "time_steps", 1) for _ in range(rounds)], 1)
        played: list[list[Turn]] = []
        ratios: list[float] = []
        with _warm(players) as step:
            rounds, steps = _batch(step, seconds / 8)
            while goes_on(ratios, len(played) * steps * step, seconds, longest):
                played += [_round(players, "time_steps", steps) for _ in range(rounds)]
                ratios.append(log(_record(played[-rounds:], steps).ratio))
    return _record(played, steps)


def profile_pair(players: Sequence[Player], most: int = 5) -> list[Growth]:
    """The operators or functions whose time grew most."""
    with _frozen(players), ExitStack() as stack:
        if rounds := _own_rounds(players):
            steps, played = 1, [_round(players, "profile", 1) for _ in range(rounds)]
        else:
            # Starting a framework's profiler is slow, so its turns are long: whole cycles, where they fit.
            step = stack.enter_context(_warm(players))
            steps = min(prod(_batch(step, PROFILE_TURN_SECONDS)), ceil(LONGEST_PROFILE_TURN_SECONDS / step))
            _round(players, "profile", 1)
            played, end = [], perf_counter() + PROFILE_SECONDS
            least = max(4, min(CYCLE, LONGEST_CYCLE_SECONDS / step) / steps)  # a stall must come up
            while perf_counter() < end or len(played) < least:
                played.append(_round(players, "profile", steps))
    kept = list(compress(played, calm_rounds(list(map(_share_waited, played)))))
    base, head = (
        sum((Counter(turn.answer) for turn in side), Counter[str]()) for side in zip(*kept, strict=True)
    )
    grown, total = (head - base).most_common(most), len(kept) * steps
    # What grew by a small part of the leader's growth is noise.
    leaders = [name for name, growth in grown if growth > grown[0][1] / 10]
    return [Growth(name, base[name] / total, head[name] / total) for name in leaders]
