"""Times two live processes in short turns, so that whatever the machine does, it does to both."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, log, sqrt
from statistics import stdev

from stepmark.gate.pairs.pinning import warm_and_pinned
from stepmark.gate.pairs.players import Player, Timed, Turn, frozen, own_rounds, play_round, share_waited
from stepmark.suite.stats.verdicts import Pair

TURN_SECONDS = 0.002
# A pair that may go on does so until its ratio has this standard error.
STEADY = 0.005
SPOILT = 0.012  # a standard error that would stand out among the other pairs
FEW_BATCHES = 9
# Each process takes a multiple of this many steps, so that a stall that comes this often has its true weight.
CYCLE = 20
LONGEST_CYCLE_SECONDS = 20.0


def size_batch(step: float, seconds: float) -> tuple[int, int]:
    """The rounds, and the steps in a turn, that make whole cycles and last about `seconds`."""
    if step * CYCLE > LONGEST_CYCLE_SECONDS:
        return ceil(LONGEST_CYCLE_SECONDS / step), 1
    fitting = max(1, round(TURN_SECONDS / step))
    steps = fitting - fitting % CYCLE or max(part for part in range(1, fitting + 1) if CYCLE % part == 0)
    cycle = max(CYCLE, steps)
    return ceil(seconds / (step * cycle)) * cycle // steps, steps


def _record(played: Sequence[Sequence[Turn[float]]], steps: int) -> Pair:
    # A coarse timer of the test's own can read zero.
    base, head = ([max(turn.answer, 1e-9) for turn in side] for side in zip(*played, strict=True))
    return Pair(steps, base, head, list(map(share_waited, played)))


def goes_on(ratios: Sequence[float], spent: float, seconds: float, longest: float) -> bool:
    """Whether a pair takes another batch, given the log ratios of those that it has taken."""
    error = stdev(ratios) / sqrt(len(ratios)) if len(ratios) > 1 else 0
    if spent < longest:
        return spent < seconds or len(ratios) < 3 or error >= STEADY
    # Among a few batches, one that was hit spoils the pair, and it takes many pairs to outvote that one.
    return len(ratios) < FEW_BATCHES and error > SPOILT and spent < 3 * longest


def time_pair(players: Sequence[Player], seconds: float, longest: float) -> Pair:
    """Times the base and the head for `seconds` each, and up to `longest` while their times are restless."""
    with frozen(players):
        if rounds := own_rounds(players):
            return _record([play_round(players, Timed.time_steps, 1) for _ in range(rounds)], 1)
        played: list[list[Turn[float]]] = []
        ratios: list[float] = []
        with warm_and_pinned(players) as step:
            rounds, steps = size_batch(step, seconds / 8)
            while goes_on(ratios, len(played) * steps * step, seconds, longest):
                played += [play_round(players, Timed.time_steps, steps) for _ in range(rounds)]
                ratios.append(log(_record(played[-rounds:], steps).ratio))
    return _record(played, steps)
