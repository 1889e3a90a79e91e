"""How often the intervals of separate runs hold the ratio that all their rounds give together.

python benchmarks/intervals.py DIR [--runs 10] [--models linear-line linear-plane pinn-ode]

Runs that are in DIR already are not repeated.
"""

from argparse import ArgumentParser
from collections import defaultdict
from dataclasses import replace
from math import sqrt
from pathlib import Path
from statistics import median

from turns import print_table

from stepmark.reports.text import number
from stepmark.runner import run
from stepmark.runs.pool import capturing
from stepmark.settings.options import Options
from stepmark.suite.adapter import MODES
from stepmark.suite.loading.specs import load_specs
from stepmark.suite.stats.ratios import Turns, shared_rounds, stated_ratio

SLOWED = 8


def slowed(rounds: list[Turns], place: int) -> list[Turns]:
    first, second = rounds[place]
    return [*rounds[:place], ([SLOWED * seconds for seconds in first], second), *rounds[place + 1 :]]


def main() -> None:
    flags = ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path)
    flags.add_argument("--runs", type=int, default=10)
    flags.add_argument("--models", nargs="+", default=["linear-line", "linear-plane", "pinn-ode"])
    flags.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    given = flags.parse_args()
    options = Options(
        ["pytorch", "mindspore"], given.mode, ["cpu"], resume=True, export=False, inference=False
    )
    with capturing() as capture:
        specs = load_specs(given.models, capture=capture)
    samples = defaultdict(list)
    for count in range(given.runs):
        cells = run(specs, replace(options, out=given.folder / str(count))).cells
        for mindspore in (cell for cell in cells if cell.backend == "mindspore"):
            pytorch = next(c for c in cells if (c.model, c.mode) == (mindspore.model, mindspore.mode))
            samples[mindspore.mode, mindspore.model].append(shared_rounds(mindspore, pytorch))
    rows = []
    for (mode, model), runs in sorted(samples.items()):
        pooled = stated_ratio([turns for rounds in runs for turns in rounds]).ratio
        stated = list(map(stated_ratio, runs))
        robust = [
            own.low <= stated_ratio(slowed(rounds, place)).ratio <= own.high
            for rounds, own in zip(runs, stated, strict=True)
            for place in range(len(rounds))
        ]
        held = sum(each.low <= pooled <= each.high for each in stated)
        width = median(sqrt(each.high / each.low) - 1 for each in stated)
        counts = [f"{held} of {len(runs)}", f"{width:.1%}", f"{sum(robust)} of {len(robust)}"]
        rows.append([mode, model, number(pooled), median(map(len, runs)), *counts])
    header = ["Mode", "Model", "MindSpore / PyTorch", "Rounds", "Intervals that hold it", "Half-width"]
    print_table([*header, f"Inside, with a process {SLOWED}× slower"], rows)


if __name__ == "__main__":
    main()
