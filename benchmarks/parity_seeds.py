"""Counts parity's false alarms on the reference models and the examples, in every backend and mode.

python benchmarks/parity_seeds.py [SPEC...] [--seeds 10] [--backend B] [--mode M] [--planted] [--log FILE]

Each outcome is appended to the log, and a later run does only what the log lacks. Delete it after a change to
the code. Cells get the thorough check, which holds all of `stepmark run`'s, on one thread and with no timing.
--planted checks the small models that the tests plant faults in, with no fault planted.
"""

import json
import sys
from argparse import ArgumentParser
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from faults import MODELS

from stepmark.backends.process.worker import Worker
from stepmark.backends.registry import BUILT_IN
from stepmark.backends.session import Session
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import WorkerPool, capturing
from stepmark.settings.options import Options
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.errors import Diverged, Unsupported, WorkerError
from stepmark.suite.loading.spec_files import default_suite
from stepmark.suite.loading.specs import build_spec, load_specs
from stepmark.suite.measure.parity import closeness
from stepmark.suite.spec import Spec
from stepmark.suite.spec.problem import Problem

EXAMPLES = sorted(Path(__file__).parents[1].glob("examples/*.toml"))
# A worker keeps every session's data and graphs, so it is replaced now and then.
SESSIONS_PER_WORKER = 20
Outcome = dict[str, Any]


def check(worker: Worker, problem: Problem, setup: Setup, judge: Judge) -> Outcome:
    try:
        session = worker.create(Session, problem, setup)
        found = judge.judge(session, setup, session.call(Session.first_losses), thorough=True)
    except (WorkerError, Unsupported, Diverged) as error:
        return {"status": "not run", "reason": str(error)}
    outcome = {"status": found.status, "reason": found.reason}
    if worst := max(found.checks, key=closeness, default=None):
        outcome |= {"closeness": closeness(worst), "where": worst.where}
    return outcome


def _key(spec: Spec, seed: int, setup: Setup) -> str:
    return f"{spec.name} seed {seed} {setup.backend} {setup.mode}"


def run(specs: list[Spec], seeds: int, setups: list[Setup], log: Path) -> list[Outcome]:
    earlier = map(json.loads, log.read_text().splitlines() if log.exists() else ())
    done = {(o["cell"], o["spec_hash"]): o for o in earlier if o["status"] in ("ok", "mismatch")}
    workers: dict[Setup, Worker] = {}
    sessions: Counter[Setup] = Counter()
    with WorkerPool(Options()) as pool:
        for seed, spec in product(range(seeds), specs):
            due = [setup for setup in setups if (_key(spec, seed, setup), spec.hash) not in done]
            if not due:
                continue
            problem = pool.draw(spec, seed)
            judge = Judge(pool, problem)
            for setup in due:
                if setup in workers and sessions[setup] % SESSIONS_PER_WORKER == 0:
                    workers[setup].close()
                if setup not in workers or not workers[setup].alive:
                    workers[setup] = pool.start(setup)
                sessions[setup] += 1
                cell = _key(spec, seed, setup)
                outcome = {"cell": cell, "spec_hash": spec.hash} | check(
                    workers[setup], problem, setup, judge
                )
                done[cell, spec.hash] = outcome
                with log.open("a") as file:
                    print(json.dumps(outcome), file=file)
                print(f"{cell}: {outcome['status']} {outcome.get('closeness', 0):.2f}", flush=True)
    return [done[_key(spec, *rest), spec.hash] for spec, *rest in product(specs, range(seeds), setups)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("specs", nargs="*", default=[*default_suite(), *EXAMPLES])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--backend", action="append", choices=list(BUILT_IN))
    parser.add_argument("--mode", action="append", choices=MODES)
    parser.add_argument("--planted", action="store_true")
    parser.add_argument("--log", type=Path, default=Path("results/parity_seeds.jsonl"))
    given = parser.parse_args()
    given.log.parent.mkdir(parents=True, exist_ok=True)
    setups = [Setup(*cell, "cpu", 1) for cell in product(given.backend or BUILT_IN, given.mode or MODES)]
    if given.planted:
        specs = [build_spec(*model) for model in MODELS.items()]
    else:
        with capturing() as capture:
            specs = load_specs(given.specs, capture=capture)
    outcomes = run(specs, given.seeds, setups, given.log)

    counts = Counter(outcome["status"] for outcome in outcomes)
    unjudged = len(outcomes) - counts["ok"] - counts["mismatch"]
    print(f"\n{len(outcomes)} cells: {counts['mismatch']} false alarms, {unjudged} without a verdict")
    for outcome in outcomes:
        if outcome["status"] != "ok":
            print(f"  {outcome['cell']}: {outcome['status']}: {outcome['reason']}")
    print("Closest calls, as error / rounding:")
    for outcome in sorted((o for o in outcomes if o["status"] == "ok"), key=lambda o: -o["closeness"])[:5]:
        print(f"  {outcome['closeness']:.2f}  {outcome['cell']}, {outcome['where']}")
    raise SystemExit(counts["ok"] != len(outcomes))


if __name__ == "__main__":
    main()
