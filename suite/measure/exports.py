"""What an exported file is run on, and what it must give."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil, log2

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import NotInstalled
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.scaling import Scaling
from stepmark.suite.training.scoring import sample_rows

LARGEST_INFERENCE_BATCH = 128
# Models rule a class out with a logit of -1e4, -1e9 or the like, whose rounding says nothing of the others'.
RULED_OUT = -5e3
# Far below zero, ONNX Runtime's are exact to a rounding of 1, and a framework's to a rounding of the result.
LOGISTIC_OPS = ("sigmoid", "silu", "softplus")


@dataclass(frozen=True, eq=False)
class Expectation:
    x: Array
    outputs: Arrays
    scales: Mapping[str, Array | float]  # an error is reported as a fraction of these
    # For each output, how far rounding can move each column. An output with no entry must be exact.
    rounding: Arrays = field(default_factory=dict)
    # By batch size, the outputs for the first rows alone, where they need not be the first rows of `outputs`.
    smaller_batches: Mapping[int, Arrays] = field(default_factory=dict)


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


def sample_inputs(problem: Problem) -> Array:
    """Rows in the user's units, from all over the test data, or where an equation's residual is defined."""
    rows = sample_rows(problem.spec.network)
    if problem.spec.equation:
        return problem.fresh_points(rows, "export")
    random = generator(problem.seed, "export")
    return problem.inputs(problem.test.x[np.resize(random.permutation(len(problem.test.x)), rows)])


def verified_batch_sizes(rows: int) -> list[int]:
    return sorted({1, 7 if rows > 7 else min(2, rows), rows})


def inference_batches(x: Array) -> list[Array]:
    """1, 16 and 128 rows, or down to 1, 2 and 4 for a model so large that it has fewer sample rows."""
    largest = min(len(x), LARGEST_INFERENCE_BATCH)
    return [x[:size] for size in (1, 2 ** ceil(log2(largest) / 2), largest)]


def distance(found: Array, wanted: Array) -> Array:
    """Equal infinities are no distance apart, and NaN is far from everything."""
    with np.errstate(invalid="ignore"):
        gaps = np.abs(found - wanted)
    gaps[found == wanted] = 0
    gaps[np.isnan(gaps)] = np.inf
    return gaps


def channel_axes(y: Array) -> tuple[int, ...]:
    """The axes that one column, or one channel, extends along."""
    return (0, *range(2, y.ndim))


def expectation(problem: Problem, x: Array, y: Array) -> Expectation:
    """A column's or channel's scale is its range, so that a large offset can't hide an error."""
    if problem.spec.loss == "cross_entropy":
        return Expectation(x, {"y": y}, {"y": _scale_of_logits(y)})
    # A column that hardly varies still rounds like the numbers that it is the sum of.
    unit = problem.output_scaling.deviation if problem.output_scaling else 1.0
    floor = 0.1 * np.maximum(
        0 if float64_ends(problem).after else np.abs(y).max(channel_axes(y), keepdims=True),
        np.minimum(unit, np.abs(problem.test.y).max(initial=0) or 1.0) / 10,
    )
    return Expectation(x, {"y": y}, {"y": np.maximum(np.ptp(y, channel_axes(y), keepdims=True), floor)})


def _scale_of_logits(y: Array) -> Array | float:
    """They share one range. One that is ruled out is its own scale."""
    ruled_out = y < RULED_OUT
    high, low = y.max(), y.min(where=~ruled_out, initial=y.max())
    scale = max(high - low, 0.1 * abs(high), 0.1 * abs(low))
    return np.where(ruled_out, -y, scale) if ruled_out.any() else float(scale)


@dataclass(frozen=True, eq=False)
class Digest:
    """Enough of a tensor to know it again: its size, and sums that each of its values goes into."""

    size: int
    sums: Array

    @classmethod
    def of(cls, tensor: Array) -> "Digest":
        # What a mask has made huge would drown the rest.
        values = np.where(tensor < -1e8, 0, tensor).ravel()
        count = 1021  # a prime, so that the sums follow no axis
        padded = np.pad(values, (0, -len(values) % count))
        return cls(tensor.size, padded.reshape(-1, count).sum(0, dtype=np.float64))

    def matches(self, other: "Digest") -> bool:
        allowed = 1e-5 * np.abs(self.sums).max()
        return self.size == other.size and bool(np.abs(self.sums - other.sums).max() <= allowed)
