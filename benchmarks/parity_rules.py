"""Scores parity and two common rules on the faults that the tests plant, and prints a Markdown table.

python benchmarks/parity_rules.py

Both rules get the float64 reference, the same weights, batch and dropout masks, and evaluation mode too.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from faults import CONTROLS, FAULTS, Bench, problem_of

from stepmark.backends.session import Session
from stepmark.suite.aliases import Array
from stepmark.suite.measure.parity import Examiner, latest
from stepmark.suite.records.results import Parity

RULES = ("Outputs within 1e-4", "Cosine above 0.99")


def _close(found: Array, wanted: Array) -> bool:
    return found.shape == wanted.shape and bool(np.abs(found - wanted).max() <= 1e-4)


def _aligned(found: Array, wanted: Array) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool(np.vdot(found, wanted) > 0.99 * np.linalg.norm(found) * np.linalg.norm(wanted))


def alarms(bench: Bench, cell: str, model: str, planter: str | None) -> tuple[list[bool], Parity]:
    """Whether each common rule raises an alarm, and parity's verdict."""
    problem = problem_of(model)
    judge = bench.judge(problem)
    first, last = judge.reference.updates[0], latest(judge.reference.updates)
    with bench.session(cell, problem, planter) as (session, setup):
        verdict = judge.judge(session, setup, session.call(Session.first_losses))
        found = session.call(Session.examine, Examiner.probed, first)
        found |= session.call(Session.examine, Examiner.predicted, last)
    probes = judge.probes(first)
    wanted = probes.values | judge.reference.prediction.values
    outputs = [f"{problem.spec.network.layers[-1].name}.output", "prediction"]
    # A gradient that should be zero, such as a bias's before BatchNorm, has no direction to compare.
    directed = [name for name, value in probes.values.items() if np.abs(value).max() > probes.rounding[name]]
    tensors = ["prediction", *(name for name in directed if name.endswith((".output", ".gradient")))]
    return [
        not all(_close(found[name], wanted[name]) for name in outputs),
        not all(_aligned(found[name], wanted[name]) for name in tensors),
    ], verdict


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    _row("Fault", "Planted in", *RULES, "Parity", "Placed")
    _row(*["---"] * 6)
    caught, false = [], []
    with Bench() as bench:
        for fault in FAULTS:
            common, verdict = alarms(bench, fault.cell, fault.model, fault.planter)
            caught.append([*common, verdict.status == "mismatch", fault.is_placed_by(verdict.reason)])
            _row(fault.name, fault.cell, *("yes" if hit else "–" for hit in caught[-1]))
        for cell, model in CONTROLS:
            common, verdict = alarms(bench, cell, model, None)
            false.append([*common, verdict.status != "ok"])
    _row(f"**Caught, of {len(caught)}**", "", *np.sum(caught, axis=0))
    _row(f"**False alarms, on {len(false)} clean cells**", "", *np.sum(false, axis=0), "")


if __name__ == "__main__":
    main()
