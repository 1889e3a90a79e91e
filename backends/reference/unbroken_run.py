"""The reference's losses in a run that is left to itself, and how far a float32 run may drift from them."""

import numpy as np
import torch

from stepmark.backends.reference.optimizer import gradients_in, updated
from stepmark.backends.reference.rounding import Passes
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.parity import FIRST_LOSSES, Expected, Update
from stepmark.suite.spec.problem import Problem, generator

DRIFT_MARGIN = 4
# Once drift may move the loss by this share of the first one, a run shows nothing more.
LARGEST_DRIFT = 0.01


def next_state(state: Arrays, *changes: Arrays) -> Arrays:
    merged = {name: value for change in changes for name, value in change.items()}
    return {name: merged[name].astype(np.float32) for name in state}


def _allowances(problem: Problem, passes: Passes, run: list[Update], sign: int) -> Array:
    """A float32 run, pushed by each update's allowance, shows how far a run drifts."""
    network, stage = problem.spec.network, problem.spec.stages[run[0].stage]
    random, state = generator(problem.seed, "drift"), run[0].before
    reach = dict.fromkeys(network.parameters, np.zeros(()))
    allowances, drift = [], 0.0
    for update in run:
        found = passes.training(state, update.rows, False, torch.float32)
        gradients, allowed = gradients_in(found, network), update.after.rounding
        drift = np.maximum(drift, abs(found["loss"] - update.after.values["loss"]))
        direct = sum(float((np.abs(gradients[name]) * reach[name]).sum()) for name in reach)
        allowances.append(allowed["loss"] + direct + DRIFT_MARGIN * drift)
        if update is not run[-1]:
            after = updated(stage, update.step, state, gradients)
            for name in reach:
                after[name] += sign * allowed[name] * random.choice([-1, 1], after[name].shape)
                reach[name] = reach[name] + allowed[name]
            state = next_state(state, found, after)
    return np.nan_to_num(np.array(allowances, np.float64), nan=1e300, posinf=1e300)


def expect_losses(problem: Problem, passes: Passes, run: list[Update]) -> Expected:
    """`run` holds a stage's first updates, each made from the one before."""
    losses = np.array([update.after.values["loss"] for update in run])
    # A long run comes near many ties. However an adapter tips one, so does one of two opposite runs.
    signs = (1, -1) if len(run) > FIRST_LOSSES else (1,)
    allowed = np.max([_allowances(problem, passes, run, sign) for sign in signs], axis=0)
    telling = np.logical_and.accumulate(allowed <= LARGEST_DRIFT * abs(losses[0]))
    count = max(FIRST_LOSSES, int(telling.sum()))
    return Expected({"loss": losses[:count]}, {"loss": allowed[:count]})
