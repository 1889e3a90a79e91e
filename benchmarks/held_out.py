"""Compiled against eager on specs that stepmark was not tuned to, and their cost at ten times the size.

python benchmarks/held_out.py [--backend pytorch] [--models beam] [--part growth]
"""

from dataclasses import asdict, dataclass
from statistics import fmean

from turns import HERE, Comparison, Side, cell, measure, parser, print_comparisons, print_table, save

from stepmark.backends.session import Session, start
from stepmark.reports.text import number
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.spec_files import read
from stepmark.suite.loading.specs import build_spec, load_spec
from stepmark.suite.records.machine import peak_memory
from stepmark.suite.spec import Spec
from stepmark.suite.spec.problem import Problem

SPECS = {path.stem: path for path in sorted((HERE / "specs").glob("*.toml"))}
GROWTH = 10
PARTS = ("modes", "growth")


def grown(name: str) -> Spec:
    """Ten times the points of every term or the rows of a batch, and of the data where formulas give it."""
    tables = read(SPECS[name])
    if equation := tables.get("equation"):
        for term in (equation, *equation["conditions"]):
            term["points"] *= GROWTH
    else:
        tables["train"][0]["batch"] *= GROWTH
        if "samples" in tables["data"]:
            tables["data"]["samples"] *= GROWTH
    return build_spec(name, tables)


@dataclass(frozen=True)
class Cost:
    rows: int
    step_seconds: float
    peak_bytes: int
    idle_bytes: int  # with the framework imported, and no model yet


def cost(problem: Problem, side: Side) -> Cost:
    """In a worker of its own, since a process keeps the memory of earlier models."""
    with side.start() as worker:
        worker.call(start, side.setup)
        idle = worker.call(peak_memory)
        session = worker.create(Session, problem, side.setup)
        session.call(Session.warm_up)
        session.call(Session.reset_peak_memory)
        seconds = fmean(session.call(Session.step_times)[0])
        if on_device := session.call(Session.peak_device_memory):
            return Cost(problem.spec.rows_per_step(), seconds, on_device, 0)
        return Cost(problem.spec.rows_per_step(), seconds, session.call(Session.peak_memory), idle)


def growth(problem: Problem, backend: str, device: str) -> list[Cost]:
    larger = draw(grown(problem.spec.name), problem.seed)
    # More threads for the larger one would hide some of its cost.
    side = cell(problem, backend, "compiled", device)
    return [cost(one, side) for one in (problem, larger)]


def print_growth(title: str, costs: dict[str, list[Cost]]) -> None:
    def change(small: float, large: float) -> str:
        return f"{number(small)} to {number(large)} ({number(large / small)}×)"

    rows = [
        [
            name,
            " to ".join(f"{one.rows:,}" for one in pair),
            change(*(1e3 * one.step_seconds for one in pair)),
            change(*(one.peak_bytes / 1e6 for one in pair)),
            change(*((one.peak_bytes - one.idle_bytes) / 1e6 for one in pair)),
        ]
        for name, pair in costs.items()
    ]
    print(f"## {title}\n")
    print_table(["Model", "Rows a step", "ms a step", "Peak MB", "Peak MB above the idle framework"], rows)


def main() -> None:
    flags = parser(__doc__, list(SPECS), seconds=0.7)
    flags.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    options = flags.parse_args()
    problems = [draw(load_spec(SPECS[name]), 0) for name in options.models]
    tables, growths = {}, {}
    for backend in options.backend:
        if "modes" in options.part:
            title = f"{backend} compiled against eager, on the {options.device.upper()}"
            tables[title] = [
                Comparison(
                    one,
                    (
                        cell(one, backend, "compiled", options.device),
                        cell(one, backend, "eager", options.device),
                    ),
                )
                for one in problems
            ]
            measure(tables[title], options.rounds, options.seconds)
            print_comparisons(title, ("Compiled", "Eager"), tables[title])
        if "growth" in options.part:
            title = f"{backend} compiled at {GROWTH} times the size, on the same threads"
            costs = {one.spec.name: growth(one, backend, options.device) for one in problems}
            print_growth(title, costs)
            growths[title] = {name: list(map(asdict, pair)) for name, pair in costs.items()}
        save(options.json, tables, **growths)


if __name__ == "__main__":
    main()
