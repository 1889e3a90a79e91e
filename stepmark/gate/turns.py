"""Two live processes take short turns, so that whatever the machine does, it does to both."""

from __future__ import annotations

import os
import random
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import ceil, log, prod, sqrt
from pathlib import Path
from statistics import stdev
from time import perf_counter
from typing import Any, Protocol

from stepmark.backends.worker import Worker, WorkerError
from stepmark.suite.gate_results import Growth
from stepmark.suite.verdicts import Pair

TURN_SECONDS = 0.0015
# A pair goes on for up to this much longer on each side, until its ratio has this standard error.
EXTRA_SECONDS = 0.25
STEADY = 0.005
PROFILE_SECONDS = 0.2
WARM_UP_SECONDS = 0.02
# Each process takes a multiple of this many steps, so that a stall that comes this often has its true weight.
CYCLE = 20
LONGEST_CYCLE_SECONDS = 20.0
LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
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


def make_freezable(worker: Worker) -> None:
    """A stopped worker can't notice that its parent was killed, unless the kernel wakes it."""
    if LINUX:
        worker.call("ctypes:pythonapi.prctl", _PR_SET_PDEATHSIG, int(signal.SIGCONT))


@dataclass
class Player:
    """One side's benchmark, ready to be timed."""

    side: str
    pid: int
    callee: Callee
    timeout: float | None
    rounds: int | None = None  # the steps that a test asks for itself
    repeatable: bool = True  # whether it may take more than those

    def signal(self, number: int) -> None:
        if LINUX:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def scheduled(self, threads: str = "") -> tuple[float, float]:
        """Seconds so far on a processor, and waiting for one: of the main thread, or of "task/*/"."""
        with suppress(OSError):
            folder = Path(f"/proc/{self.pid}")
            files = folder.glob(f"{threads}schedstat") if threads else [folder / "schedstat"]
            rows = [file.read_text().split() for file in files]
            return sum(int(row[0]) for row in rows) / 1e9, sum(int(row[1]) for row in rows) / 1e9
        return 0.0, 0.0

    def turn(self, method: str, steps: int) -> Turn:
        (ran, waited), start = self.scheduled(), perf_counter()
        self.signal(signal.SIGCONT)
        with blaming(self.side):
            answer = self.callee.call(method, steps, timeout=self.timeout)
        # Thread pools spin after their work is done, and would slow the other side down.
        self.signal(signal.SIGSTOP)
        elapsed, after = perf_counter() - start, self.scheduled()
        return Turn(answer, elapsed, after[0] - ran, max(after[1] - waited - _HANDOVER_SECONDS, 0))


@dataclass(frozen=True)
class Turn:
    answer: Any
    elapsed: float  # as the parent sees it, with a test's setup
    ran: float
    waited: float


def _round(players: Sequence[Player], method: str, steps: int) -> list[Turn]:
    turns = {player.side: player.turn(method, steps) for player in random.sample(players, len(players))}
    return [turns[player.side] for player in players]


@contextmanager
def _frozen(players: Sequence[Player]) -> Iterator[None]:
    try:
        for player in players:
            player.signal(signal.SIGSTOP)
        yield
    finally:
        for player in players:
            player.signal(signal.SIGCONT)


@contextmanager
def _on_one_core(players: Sequence[Player], wanted: bool) -> Iterator[None]:
    """Cores differ in speed from moment to moment."""

    def allow(cores: Sequence[int]) -> None:
        for player in players:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(player.pid, cores)

    if not wanted:
        yield
        return
    every = list(os.sched_getaffinity(0))
    try:
        allow([random.choice(every)])
        yield
    finally:
        allow(every)


def _warm_up(players: Sequence[Player]) -> tuple[float, bool]:
    """Returns the seconds that a step takes on the slower side, and whether both work in one thread."""
    _round(players, "time_steps", 1)
    steps = 1
    while True:
        before = [player.scheduled("task/*/")[0] for player in players]
        turns = _round(players, "time_steps", steps)
        elapsed = max(turn.elapsed for turn in turns)
        if elapsed >= WARM_UP_SECONDS / 2:
            break
        steps = ceil(steps * min(WARM_UP_SECONDS / elapsed, 30))
    totals = [player.scheduled("task/*/")[0] - start for player, start in zip(players, before, strict=True)]
    # One core would hide a change in how well the work is spread over threads or child processes.
    serial = all(
        turn.ran > 0.8 * max(total, turn.elapsed - turn.waited)
        for turn, total in zip(turns, totals, strict=True)
    )
    return elapsed / steps, serial


def _batch(step: float, seconds: float, turn_seconds: float) -> tuple[int, int]:
    """The rounds, and the steps in a turn, that make whole cycles and last about `seconds`."""
    if step * CYCLE > LONGEST_CYCLE_SECONDS:
        return ceil(LONGEST_CYCLE_SECONDS / step), 1
    fitting = max(1, round(turn_seconds / step))
    steps = fitting - fitting % CYCLE or max(part for part in range(1, fitting + 1) if CYCLE % part == 0)
    cycle = max(CYCLE, steps)
    return ceil(seconds / (step * cycle)) * cycle // steps, steps


def _own_rounds(players: Sequence[Player]) -> int | None:
    """The only steps that may be taken, where a test can't be repeated at will."""
    if all(player.repeatable for player in players):
        return None
    return min(player.rounds for player in players if player.rounds)


def _record(played: Sequence[Sequence[Turn]], steps: int) -> Pair:
    # A coarse timer of the test's own can read zero.
    base, head = ([max(turn.answer, 1e-9) for turn in side] for side in zip(*played, strict=True))
    waited = [round(max(turn.waited / turn.elapsed for turn in turns), 3) for turns in played]
    return Pair(steps, base, head, waited)


def time_pair(players: Sequence[Player], seconds: float) -> Pair:
    """Times the base and the head for at least `seconds` each, and longer while the machine is restless."""
    with _frozen(players):
        if rounds := _own_rounds(players):
            return _record([_round(players, "time_steps", 1) for _ in range(rounds)], 1)
        step, serial = _warm_up(players)
        rounds, steps = _batch(step, seconds / 8, TURN_SECONDS)
        played: list[list[Turn]] = []
        ratios: list[float] = []
        with _on_one_core(players, serial):
            while (spent := len(played) * steps * step) < seconds + EXTRA_SECONDS:
                if spent >= seconds and len(ratios) > 2 and stdev(ratios) / sqrt(len(ratios)) < STEADY:
                    break
                played += [_round(players, "time_steps", steps) for _ in range(rounds)]
                ratios.append(log(_record(played[-rounds:], steps).ratio))
    return _record(played, steps)


def profile_pair(players: Sequence[Player], most: int = 5) -> list[Growth]:
    """The operators or functions whose time grew most."""
    with _frozen(players):
        rounds, steps, serial = _own_rounds(players), 1, False
        if not rounds:
            step, serial = _warm_up(players)
            # Starting a framework's profiler is slow, so the steps go into a few long turns.
            total = prod(_batch(step, PROFILE_SECONDS, TURN_SECONDS))
            rounds, steps = min(total, 4), ceil(total / 4)
        with _on_one_core(players, serial):
            played = [_round(players, "profile", steps) for _ in range(rounds)]
    base, head = (
        sum((Counter(turn.answer) for turn in side), Counter[str]()) for side in zip(*played, strict=True)
    )
    grown, total = (head - base).most_common(most), rounds * steps
    # What grew by a small part of the leader's growth is noise.
    leaders = [name for name, growth in grown if growth > grown[0][1] / 10]
    return [Growth(name, base[name] / total, head[name] / total) for name in leaders]
