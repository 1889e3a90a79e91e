"""A Wolfe line search: bracket a good step, then narrow the bracket by cubic interpolation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stepmark.suite.aliases import Array

SUFFICIENT_DECREASE = 1e-4
CURVATURE = 0.9
MOST_TRIALS = 25
Objective = Callable[[Array], tuple[float, Array]]


class Trial(NamedTuple):
    step: float
    loss: float
    slope: float
    gradient: Array


def _between(a: Trial, b: Trial) -> float:
    """The minimum of the cubic through both trials, kept away from the ends."""
    width = b.step - a.step
    if not math.isfinite(b.loss + b.slope):
        return a.step + 0.1 * width
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    root = math.copysign(math.sqrt(max(bend * bend - a.slope * b.slope, 0)), width)
    divisor = b.slope - a.slope + 2 * root
    fraction = 1 - (b.slope + root - bend) / divisor if divisor else 0.5
    return a.step + min(0.9, max(0.1, fraction)) * width


def wolfe(
    objective: Objective, x: Array, loss: float, gradient: Array, direction: Array, step: float, strong: bool
) -> Trial:
    """Returns a trial that meets the conditions, or else the best one, whose step is 0 if none was lower."""
    best = start = Trial(0.0, loss, float(gradient @ direction), gradient)
    beyond: Trial | None = None
    for _ in range(MOST_TRIALS if start.slope < 0 else 0):
        loss, gradient = objective(x + step * direction)
        with np.errstate(invalid="ignore"):
            trial = Trial(step, loss, float(gradient @ direction), gradient)
        lower = loss < best.loss and loss <= start.loss + SUFFICIENT_DECREASE * step * start.slope
        if not (lower and math.isfinite(trial.slope)):
            beyond = trial
        elif (abs(trial.slope) if strong else -trial.slope) <= -CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (beyond.step - step if beyond else 1) >= 0:
                beyond = best
            best = trial
        # Inside a bracket this narrow, a float32 loss can't change.
        if beyond and abs((beyond.step - best.step) * start.slope) <= 1e-8 * abs(start.loss):
            break
        step = _between(best, beyond) if beyond else 4 * step
        if beyond and step in (best.step, beyond.step):
            break
    return best
