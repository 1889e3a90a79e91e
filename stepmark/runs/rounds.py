"""Timing in rounds: a fresh process for each cell, and the processes take short turns.

A model's first round is taken by the workers that go on to train it. The others come after all training,
when one process can serve several models, which spares the seconds that a framework takes to start.
"""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import combinations, count
from math import ceil
from time import monotonic
from uuid import uuid4

from stepmark.backends.process.worker import Worker
from stepmark.runs.cells import CellRun, setup_of
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Listener
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.records.results import Cell
from stepmark.suite.spec import Spec
from stepmark.suite.stats.ratios import FEWEST_PAIRS, sampled_ratio, shared_rounds

FEWEST_TURNS, MOST_TURNS = 2, 6
SECONDS_OF_TURNS = 0.4  # for the slowest cell, where its steps are too long for MOST_TURNS to fit
ROUNDS_ALONE = 3  # for a cell that is compared with none: enough to outvote one stray process
MOST_ROUNDS = 9
SECONDS_TO_NARROW = 60  # once the later rounds have taken this long, none is added for a wide interval
WIDE = 1.15  # the upper end of an interval that is worth more rounds, over its ratio
MODELS_IN_A_PROCESS = 16  # frameworks keep what they have compiled


def take_turns(runs: Sequence[CellRun]) -> None:
    """Adds one round to each cell that stays sound."""
    longest = max((run.start_timing() for run in runs), default=0)
    if not longest:
        return
    for _ in range(max(FEWEST_TURNS, min(MOST_TURNS, round(SECONDS_OF_TURNS / longest)))):
        for run in random.sample(runs, len(runs)):
            run.time_block()
    round_id = uuid4().hex[:12]
    for run in runs:
        run.end_timing(round_id)


def needs_round(cells: Sequence[Cell], options: Options, may_narrow: bool) -> bool:
    """Reports pool the rounds of all seeds, so the seeds share out those that a ratio needs."""
    if not cells:
        return False
    shared = len(set.intersection(*({each.id for each in cell.rounds} for cell in cells)))
    if options.processes:
        return max(shared, 1) < options.processes  # each cell has had one, if not all together
    if len(cells) == 1:
        return shared < ROUNDS_ALONE and options.seeds < ROUNDS_ALONE
    if shared < ceil(FEWEST_PAIRS / options.seeds):
        return True
    compared = ((a, b) for a, b in combinations(cells, 2) if a.mode == b.mode or a.backend == b.backend)
    estimates = filter(None, (sampled_ratio(shared_rounds(*pair)) for pair in compared))
    return may_narrow and shared < MOST_ROUNDS and any(each.high > WIDE * each.ratio for each in estimates)


class LaterRounds:
    def __init__(self, pool: WorkerPool, keep: Callable[..., None], listener: Listener) -> None:
        self._pool, self._keep, self._listener = pool, keep, listener
        self._by_seed: dict[int, list[tuple[Spec, list[Cell]]]] = {}

    def add(self, spec: Spec, seed: int, cells: Sequence[Cell]) -> None:
        # A cell from a file without rounds keeps the times that it has.
        self._by_seed.setdefault(seed, []).append((spec, [cell for cell in cells if cell.rounds]))

    def run(self) -> None:
        """Seeds never share a process, since their rounds count as independent."""
        for seed, models in self._by_seed.items():
            for start in range(0, len(models), MODELS_IN_A_PROCESS):
                began, some = monotonic(), models[start : start + MODELS_IN_A_PROCESS]
                for number in count(2):
                    # Never in the first pass, so that resuming a finished run adds nothing.
                    may_narrow = number > 2 and monotonic() - began < SECONDS_TO_NARROW
                    if not self._round(number, seed, some, may_narrow):
                        break

    def _round(
        self, number: int, seed: int, models: Sequence[tuple[Spec, list[Cell]]], may_narrow: bool
    ) -> bool:
        """Tells whether any model needed one."""
        pool, timed = self._pool, []
        workers: dict[Setup, Worker] = {}
        with ExitStack() as started:

            def worker_for(cell: Cell) -> Worker:
                setup = setup_of(cell, pool.options)
                if setup not in workers or not workers[setup].alive:
                    workers[setup] = started.enter_context(pool.start(setup))
                return workers[setup]

            for spec, cells in models:
                cells[:] = [cell for cell in cells if cell.status == "ok"]
                if needs_round(cells, pool.options, may_narrow):
                    self._listener.working(f"{cells[0].title}: timing in fresh processes, round {number}")
                    timed += cells
                    runs = [CellRun(pool, cell, None, worker_for(cell)) for cell in cells]
                    cells[:] = self._time(runs, spec, seed)
        if timed:
            self._keep(*timed)
        return bool(timed)

    def _time(self, runs: Sequence[CellRun], spec: Spec, seed: int) -> list[Cell]:
        """Returns the cells that took part."""
        problem = self._pool.draw(spec, seed)
        opened = [self._pool.meanwhile(run.reopen, problem) for run in runs]
        ready = [run for run, future in zip(runs, opened, strict=True) if future.result()]
        take_turns(ready)
        for run in runs:
            run.release()
            if run.cell.status != "ok":
                self._listener.finished(run.cell)
        return [run.cell for run in ready]
