"""The steps of a stage at which parity checks an update."""

from typing import NamedTuple

from stepmark.suite.spec import Spec
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.schedules import Schedule

# Four updates show eps, bias correction, momentum and decay. Models that are cheap to check get more.
FEWEST_UPDATES = 4
SPREAD_UPDATES = 16
LONGEST_CALL = 8
# Plain SGD shows its gradient only in the weights, whose rounding can swallow a small step.
MAGNIFYING_RATE = 1024.0


def is_small(spec: Spec) -> bool:
    return spec.work_per_step < 1e6 and spec.network.size < 1e5


def later_steps(spec: Spec, stage: Stage, start: int) -> list[int]:
    """A fault that sets in at any step, and stays, shows at the last."""
    steps = {stage.steps - 1}
    if is_small(spec):
        steps |= {stage.steps * part // SPREAD_UPDATES for part in range(SPREAD_UPDATES)}
    if stage.schedule != "constant":
        steps |= {stage.step_size - 1, stage.step_size, stage.steps // 2}
    return sorted(step for step in steps if start <= step < stage.steps)


def steps_inside_call(spec: Spec, stage: Stage) -> range:
    """Those that are checked after others at a rate of 0, in one call with them."""
    return range(1, min(LONGEST_CALL if is_small(spec) else 2, stage.steps))


class UpdateChoice(NamedTuple):
    """These fields of a `parity.Update`."""

    step: int
    note: str = ""
    rate: float | None = None
    idle: int = 0


def sampled_updates(problem: Problem, number: int, short: bool) -> list[UpdateChoice]:
    """For parity layer by layer, on a full batch or the short one. Drawn slots stand in for earlier steps."""
    spec, stage = problem.spec, problem.spec.stages[number]
    step = Schedule(problem, number).full_batches if short else stage.steps - 1
    magnified = [] if stage.slots else [UpdateChoice(step, "at a magnified rate", MAGNIFYING_RATE)]
    if short:
        return [UpdateChoice(step, "a short batch"), *magnified]
    first = range(min(2, stage.steps))
    chosen = [*map(UpdateChoice, (*first, *later_steps(spec, stage, len(first)))), *magnified]
    if stage.schedule != "constant":
        chosen.append(UpdateChoice(step, "at the first rate", stage.lr))
    # An update at a rate of 0 still writes the buffers, on which such a module's gradient may depend.
    inside = () if spec.network.of_type("store") else steps_inside_call(spec, stage)
    return chosen + [UpdateChoice(each, "inside a call of several", stage.lr, each) for each in inside]
