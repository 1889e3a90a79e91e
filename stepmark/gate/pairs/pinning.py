"""Warms both sides up, finds the threads that do their work, and holds those to the same cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil

from stepmark.backends.process import scheduler
from stepmark.gate.pairs.players import Player, Timed, play_round

WARM_UP_SECONDS = 0.02


def _warm_up(players: Sequence[Player]) -> tuple[float, list[list[int]]]:
    """Returns the seconds that a step takes on the slower side, and each side's `_busy_threads`."""

    def usages() -> list[scheduler.Usage]:
        return [scheduler.usage(player.pid, scheduler.all_threads(player.pid)) for player in players]

    steps = 1
    while True:
        before = usages()
        turns = play_round(players, Timed.time_steps, steps)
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
def warm_and_pinned(players: Sequence[Player]) -> Iterator[float]:
    """Gives both sides the same cores. Yields the seconds that a step then takes."""
    play_round(players, Timed.time_steps, 1)
    step, threads = _warm_up(players)
    base, head = map(_affinity, players, threads)
    with scheduler.pinned(base | head if base and head else {}) as pinned:
        for player, busy in zip(players, threads, strict=True):
            # Threads that share a core wait for each other, which is no sign of a neighbour.
            player.threads = busy if pinned and not player.one_thread else ()
        yield step if all(len(busy) == 1 for busy in threads) else _warm_up(players)[0]
