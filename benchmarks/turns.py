"""Times two ways of training side by side: each in a worker of its own, taking short turns."""

import json
import random
import sys
import time
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from stepmark.backends.launch import choose_threads, start_worker
from stepmark.backends.process import scheduler
from stepmark.backends.process.calls import ByName, Remote
from stepmark.backends.process.worker import Worker
from stepmark.backends.registry import BUILT_IN
from stepmark.backends.session import Session
from stepmark.gate.pairs.players import Timed
from stepmark.reports.text import number, times
from stepmark.suite.adapter import DEVICES, Setup
from stepmark.suite.spec.problem import Problem
from stepmark.suite.stats.ratios import FEWEST_PAIRS, Turns, stated_ratio

HERE = Path(__file__).resolve().parent
TURN_SECONDS = 0.05
FEWEST_TURNS = 3
SLOWER_ABOVE = 1.03


@dataclass(frozen=True)
class Side:
    """stepmark under a setup, or the hand-written loop with that setup's threads and variables."""

    setup: Setup
    handwritten: bool = False
    variables: tuple[tuple[str, str], ...] = ()

    def start(self) -> Worker:
        return start_worker(self.setup, environment={"PYTHONPATH": str(HERE), **dict(self.variables)})

    def open(self, worker: Worker, problem: Problem) -> Remote[Timed]:
        """Something with `time_steps`, compiled and ready."""
        stopped = scheduler.KeptStopped(worker)
        scheduler.make_freezable(stopped)
        if self.handwritten:
            trainer = stopped.create(ByName(f"handwritten_{self.setup.backend}:Loop"), problem, self.setup)
        else:
            trainer = stopped.create(Session, problem, self.setup)
            trainer.call(Session.warm_up)
        time_steps(trainer, 1)
        return trainer


def cell(problem: Problem, backend: str, mode: str, device: str) -> Side:
    return Side(Setup(backend, mode, device, choose_threads(problem.spec, backend, mode, None)))


@dataclass
class Comparison:
    """For each round, each side's seconds a step in each of its turns."""

    problem: Problem
    sides: tuple[Side, Side]
    rounds: list[tuple[list[float], list[float]]] = field(default_factory=list)

    @property
    def means(self) -> np.ndarray:
        """Seconds a step, by round and side."""
        return np.array([[np.mean(turns) for turns in pair] for pair in self.rounds])


def time_steps(trainer: Remote[Timed], count: int) -> float:
    return trainer.call(Timed.time_steps, count)


def steps_in_a_turn(trainer: Remote[Timed]) -> int:
    """Also warms up. A power of two, so that steps unrolled into one call divide it."""
    count = 1
    while (seconds := time_steps(trainer, count)) < TURN_SECONDS / 1.5 or (
        seconds < 5 * TURN_SECONDS and time_steps(trainer, count) < TURN_SECONDS / 1.5
    ):
        count *= 2
    return count


def take_turns(trainers: Sequence[Remote[Timed]], seconds: float) -> tuple[list[float], list[float]]:
    counts = [steps_in_a_turn(trainer) for trainer in trainers]
    blocks: tuple[list[float], list[float]] = ([], [])
    end = time.perf_counter() + seconds
    while len(blocks[0]) < FEWEST_TURNS or time.perf_counter() < end:
        for side in random.sample(range(2), 2):
            blocks[side].append(time_steps(trainers[side], counts[side]) / counts[side])
    return blocks


def measure(comparisons: Iterable[Comparison], rounds: int, seconds: float) -> None:
    """Each round has fresh workers. Comparisons of the same two sides share a pair, to save start-up."""
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[comparison.sides].append(comparison)
    for round_number in range(1, rounds + 1):
        for sides, group in groups.items():
            # The pool is left last: after an interrupt its threads end only once the workers have.
            with ThreadPoolExecutor(2) as pool, ExitStack() as stack:
                workers = [stack.enter_context(side.start()) for side in sides]
                for one in group:
                    trainers = list(pool.map(Side.open, sides, workers, [one.problem] * 2))
                    one.rounds.append(take_turns(trainers, seconds))
                    means = " and ".join(number(1e3 * mean) for mean in one.means[-1])
                    print(f"round {round_number}: {one.problem.spec.name}, {means} ms", file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def _verdict(rounds: Sequence[Turns]) -> list[str]:
    if not (ratio := stated_ratio(rounds)):
        return [f"not measured: needs --rounds {FEWEST_PAIRS}", "", ""]
    return [
        f"{ratio.ratio:.3f} ({ratio.low:.3f} to {ratio.high:.3f})",
        times(ratio.inverse),
        "slower" if ratio.low > SLOWER_ABOVE else "",
    ]


def print_comparisons(title: str, names: tuple[str, str], comparisons: Sequence[Comparison]) -> None:
    rows = [
        [
            one.problem.spec.name,
            " and ".join(dict.fromkeys(str(side.setup.threads) for side in one.sides)),
            *map(number, 1e3 * np.exp(np.log(one.means).mean(axis=0))),
            *_verdict(one.rounds),
        ]
        for one in comparisons
    ]
    if len(comparisons) > 1:
        by_round = np.exp(np.log([one.means for one in comparisons]).mean(axis=0))
        rows.append(["geometric mean", "", "", "", *_verdict([([a], [b]) for a, b in by_round])])
    print(f"## {title}\n")
    headings = [f"{name}, ms a step" for name in names]
    print_table(["Model", "Threads", *headings, "Time ratio (95% interval)", "Speed-up", "Verdict"], rows)


def save(path: Path | None, tables: Mapping[str, Sequence[Comparison]], **others: object) -> None:
    if path:
        samples = {
            title: [
                {"model": one.problem.spec.name, "sides": list(map(asdict, one.sides)), "rounds": one.rounds}
                for one in comparisons
            ]
            for title, comparisons in tables.items()
        }
        path.write_text(json.dumps(samples | others))


def positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        return value

    return positive_number


def parser(description: str | None, models: Sequence[str], seconds: float) -> ArgumentParser:
    flags = ArgumentParser(description=description)
    flags.add_argument("--backend", nargs="+", choices=BUILT_IN, default=list(BUILT_IN))
    flags.add_argument("--device", choices=DEVICES, default="cpu")
    flags.add_argument("--models", nargs="+", choices=models, default=models)
    flags.add_argument("--rounds", type=positive(int), default=FEWEST_PAIRS, help="fresh pairs of processes")
    flags.add_argument("--seconds", type=positive(float), default=seconds, help="for each model and round")
    flags.add_argument("--json", type=Path, metavar="FILE", help="where to write every turn's time")
    return flags
