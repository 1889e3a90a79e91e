"""What an exported file is run on, and what it must give."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stepmark.suite.problem import Problem, generator
from stepmark.suite.spec import Array, Arrays

SAMPLE_ROWS = 256
INFERENCE_BATCHES = (1, 16, 128)


@dataclass(frozen=True, eq=False)
class Expectation:
    x: Array
    outputs: Arrays
    scales: Mapping[str, Array | float]  # an error counts as a fraction of these


def sample_inputs(problem: Problem, rows: int = SAMPLE_ROWS) -> Array:
    """Rows in the user's units, from all over the test data, or where an equation's residual is defined."""
    if problem.spec.equation:
        return problem.fresh_points(rows, "export")
    random = generator(problem.seed, "export")
    return problem.inputs(problem.test.x[np.resize(random.permutation(len(problem.test.x)), rows)])


def inference_batches(x: Array) -> list[Array]:
    return [x[:size] for size in INFERENCE_BATCHES]


def expectation(problem: Problem, x: Array, y: Array) -> Expectation:
    """A column's scale is its range, so that a large offset can't hide an error; logits share one."""
    axis = None if problem.spec.loss == "cross_entropy" else 0
    # A column that hardly varies still rounds like the numbers that it is the sum of.
    unit = problem.output_scaling.deviation if problem.output_scaling else 1.0
    floor = 0.1 * np.maximum(
        np.abs(y).max(axis), np.minimum(unit, np.abs(problem.test.y).max(initial=0) or 1.0) / 10
    )
    return Expectation(x, {"y": y}, {"y": np.maximum(np.ptp(y, axis), floor)})
