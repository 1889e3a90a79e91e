"""Profiles both sides in turns, to say where a slower benchmark lost its time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import compress
from math import ceil, prod
from time import perf_counter

from stepmark.gate.pairs.pinning import warm_and_pinned
from stepmark.gate.pairs.players import Player, Timed, frozen, own_rounds, play_round, share_waited
from stepmark.gate.pairs.turns import CYCLE, LONGEST_CYCLE_SECONDS, size_batch
from stepmark.suite.stats.verdicts import calm_rounds
from stepmark.suite.storage.gate_results import Growth

PROFILE_SECONDS = 1.5
PROFILE_TURN_SECONDS = 0.02
LONGEST_PROFILE_TURN_SECONDS = 0.5


def profile_pair(players: Sequence[Player], most: int = 5) -> list[Growth]:
    """The operators or functions whose time grew most."""
    with frozen(players), ExitStack() as stack:
        if rounds := own_rounds(players):
            steps, played = 1, [play_round(players, Timed.profile, 1) for _ in range(rounds)]
        else:
            # Starting a framework's profiler is slow, so its turns are long: whole cycles, where they fit.
            step = stack.enter_context(warm_and_pinned(players))
            steps = min(
                prod(size_batch(step, PROFILE_TURN_SECONDS)), ceil(LONGEST_PROFILE_TURN_SECONDS / step)
            )
            play_round(players, Timed.profile, 1)
            played, end = [], perf_counter() + PROFILE_SECONDS
            least = max(4, min(CYCLE, LONGEST_CYCLE_SECONDS / step) / steps)  # a stall must come up
            while perf_counter() < end or len(played) < least:
                played.append(play_round(players, Timed.profile, steps))
    kept = list(compress(played, calm_rounds(list(map(share_waited, played)))))
    base, head = (
        sum((Counter(turn.answer) for turn in side), Counter[str]()) for side in zip(*kept, strict=True)
    )
    grown, total = (head - base).most_common(most), len(kept) * steps
    # What grew by a small part of the leader's growth is noise.
    leaders = [name for name, growth in grown if growth > grown[0][1] / 10]
    return [Growth(name, base[name] / total, head[name] / total) for name in leaders]
