"""What an exported file is run on, and what it must give."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import NotInstalled
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.scaling import Scaling

SAMPLE_ROWS = 256
INFERENCE_BATCHES = (1, 16, 128)
# Far below zero, ONNX Runtime's are exact to a rounding of 1, and a framework's to a rounding of the result.
LOGISTIC_OPS = ("sigmoid", "silu", "softplus")


@dataclass(frozen=True, eq=False)
class Expectation:
    x: Array
    outputs: Arrays
    scales: Mapping[str, Array | float]  # an error is reported as a fraction of these
    # For each output, how far rounding can move each column. An output with no entry must be exact.
    rounding: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class Float64Ends:
    """The scalings that `programs.model_program` leaves out, which go before and after it."""

    before: Scaling | None = None
    after: Scaling | None = None

    def enter(self, x: Array) -> Array:
        return self.before.apply(x).astype(np.float32) if self.before else x

    def leave(self, y: Array) -> Array:
        return self.after.undo(y) if self.after else y


def float64_ends(problem: Problem) -> Float64Ends:
    both = (problem.input_scaling, problem.output_scaling)
    return Float64Ends(*(scaling if scaling and scaling.is_float64 else None for scaling in both))


@contextmanager
def needing_onnx_packages() -> Iterator[None]:
    """Tells a package that was never installed from an import that breaks."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("onnx", "onnxscript", "onnxruntime"):
            raise
        raise NotInstalled(f"{error}; pip install {error.name}") from error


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
        0 if float64_ends(problem).after else np.abs(y).max(axis),
        np.minimum(unit, np.abs(problem.test.y).max(initial=0) or 1.0) / 10,
    )
    return Expectation(x, {"y": y}, {"y": np.maximum(np.ptp(y, axis), floor)})
