"""Training time to a relative L2 error of 1e-3 on Burgers' equation: stepmark beside DeepXDE, on one thread.

python benchmarks/burgers.py FILE [--sides deepxde warm cold] [--seeds 0 1 2 3 4] [--full]

Each trial is appended to FILE as it ends, and one that is there is not run again. DeepXDE comes with the
`benchmarks` extra. The sides `warm` and `cold` are stepmark with and without PyTorch's compile cache.
"""

import json
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from turns import Side, positive, print_table

from stepmark.backends.process.calls import ByName
from stepmark.backends.session import Session, start
from stepmark.reports.text import number
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import load_spec
from stepmark.suite.spec.problem import Problem

TARGET = 1e-3
PYTORCH = Setup("pytorch", "compiled", "cpu", 1)
SIDES = {
    "deepxde": "DeepXDE",
    "warm": "stepmark, PyTorch",
    "cold": "stepmark, PyTorch, cold cache",
    "full": "stepmark, PyTorch, --full",
    "mindspore": "stepmark, MindSpore",
    "mindspore-full": "stepmark, MindSpore, --full",
}


@dataclass(frozen=True)
class Trial:
    side: str
    seed: int
    most_steps: int | None
    seconds_to_target: float | None
    seconds: float
    error: float
    versions: dict[str, str]
    compile_seconds: float | None = None


def burgers(seed: int, full: bool, most_steps: int | None) -> Problem:
    spec = load_spec("pinn-burgers", full=full)
    stages = tuple(replace(stage, steps=most_steps or stage.steps) for stage in spec.stages)
    return draw(replace(spec, stages=stages, target={"relative_l2": TARGET}), seed)


def run_deepxde(problem: Problem, most_steps: int | None) -> Trial:
    variables = (("DDE_BACKEND", "pytorch"), ("CUDA_VISIBLE_DEVICES", ""))
    with Side(replace(PYTORCH, mode="eager"), variables=variables).start() as worker:
        found = worker.call(ByName("burgers_deepxde:train"), problem.seed, problem.test, TARGET, most_steps)
    return Trial("deepxde", problem.seed, most_steps, **found)


def run_stepmark(side: str, problem: Problem, most_steps: int | None) -> Trial:
    setup = replace(PYTORCH, backend="mindspore") if side.startswith("mindspore") else PYTORCH
    with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        # Inductor keeps its precompiled headers in the temporary folder, apart from its cache.
        cold = dict.fromkeys(("STEPMARK_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), empty)
        with Side(setup, variables=tuple(cold.items()) if side == "cold" else ()).start() as worker:
            trained = worker.create(Session, problem, setup).call(Session.train)
            versions, _ = worker.call(start, setup)
    record, error = trained.record, trained.metrics["relative_l2"]
    return Trial(
        side,
        problem.seed,
        most_steps,
        record.seconds_to_target,
        record.seconds,
        error,
        versions,
        trained.compile_seconds,
    )


def read_trials(path: Path, most_steps: int | None) -> list[Trial]:
    trials = [Trial(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    chosen = [trial for trial in trials if trial.most_steps == most_steps]
    return sorted(chosen, key=lambda trial: (list(SIDES).index(trial.side), trial.seed))


def cells(reached: float | None, compiling: float | None, seconds: float, error: float) -> list[str]:
    return [
        "never" if reached is None else number(reached),
        "" if compiling is None else number(compiling),
        number(seconds),
        f"{error:.1e}",
    ]


def medians(trials: list[Trial]) -> list[float | None]:
    """The time to the target is over the trials that got there."""
    columns = zip(
        *((t.seconds_to_target, t.compile_seconds, t.seconds, t.error) for t in trials), strict=True
    )
    known = [[value for value in column if value is not None] for column in columns]
    return [median(values) if values else None for values in known]


def report(trials: list[Trial]) -> None:
    header = ["Seconds to 1e-3", "Compiling, s", "Training, s", "Final error"]
    rows = [
        [SIDES[t.side], t.seed, *cells(t.seconds_to_target, t.compile_seconds, t.seconds, t.error)]
        for t in trials
    ]
    print_table(["Side", "Seed", *header], rows)
    by_side = {side: own for side in SIDES if (own := [trial for trial in trials if trial.side == side])}
    peer = medians(by_side["deepxde"])[0] if "deepxde" in by_side else None
    rows = []
    for side, own in by_side.items():
        reached, compiling, *_ = middle = medians(own)
        count = sum(trial.seconds_to_target is not None for trial in own)
        gains = ["", ""]
        if peer and reached and side != "deepxde":
            gains = [f"{number(peer / seconds)}×" for seconds in (reached, reached + compiling)]
        rows.append([SIDES[side], f"{count} of {len(own)}", *cells(*middle), *gains])
    print_table(["Medians", "Seeds that got there", *header, "Sooner than DeepXDE", "With compiling"], rows)
    print("DeepXDE is stopped at the target. It runs Adam, then L-BFGS, on fixed points;")
    print("stepmark runs Adam, then self-scaled BFGS, on points that it redraws.")


def main() -> None:
    flags = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    flags.add_argument("file", type=Path, help="holds one line of JSON for each trial")
    flags.add_argument(
        "--sides", nargs="*", choices=SIDES, default=["cold", "warm", "deepxde"], help="with none, only print"
    )
    flags.add_argument(
        "--seeds", nargs="+", type=int, default=range(5), help="`cold` runs only the first, once"
    )
    flags.add_argument("--full", action="store_true", help="add the side `full`")
    flags.add_argument("--most-steps", type=positive(int), help="for each stage, to try the script out")
    options = flags.parse_args()
    sides, most_steps = options.sides + ["full"] * options.full, options.most_steps
    if "deepxde" in sides and not find_spec("deepxde"):
        flags.error("DeepXDE is not installed; install stepmark's `benchmarks` extra")
    options.file.touch()
    cache_filled = False
    for seed in options.seeds:
        for side in sides:
            done = [trial.seed for trial in read_trials(options.file, most_steps) if trial.side == side]
            if seed in done or (side == "cold" and done):
                continue
            if side in ("warm", "full") and not cache_filled:
                run_stepmark(side, burgers(seed, False, 2), 2)
                cache_filled = True
            problem = burgers(seed, side.endswith("full"), most_steps)
            trial = (
                run_deepxde(problem, most_steps)
                if side == "deepxde"
                else run_stepmark(side, problem, most_steps)
            )
            with options.file.open("a") as file:
                print(json.dumps(asdict(trial)), file=file)
            print(
                f"{SIDES[side]}, seed {seed}: {trial.error:.1e} after {trial.seconds:.1f} s", file=sys.stderr
            )
    report(read_trials(options.file, most_steps))


if __name__ == "__main__":
    main()
