"""A spec with everything random drawn for one seed: what a worker is given."""

from __future__ import annotations

from dataclasses import dataclass
from zlib import crc32

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.spec import Spec
from stepmark.suite.spec.scaling import Scaling
from stepmark.suite.spec.sources import Samples, StoredData


def generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A stream of its own for each purpose, so that drawing more of one thing changes no other."""
    return np.random.default_rng([seed, crc32(purpose.encode()), *counters])


@dataclass(frozen=True, eq=False)
class Problem:
    """Samples are in the user's units. For an equation, `train.x` holds each term's points in turn and
    `train.y` has no columns; nor has `test.y` where no solution is known."""

    spec: Spec
    seed: int
    weights: Arrays
    train: Samples
    test: Samples
    input_scaling: Scaling | None = None
    output_scaling: Scaling | None = None

    def inputs(self, stored: Array, dtype: type | None = None) -> Array:
        """Stored rows as the exported model takes them: in its type, with images in 0..1 and padded."""
        if self.spec.network.takes_tokens:
            return stored.astype(np.int64)
        floats = dtype or (self.input_scaling.mean.dtype if self.input_scaling else np.float32)
        data = self.spec.data
        return data.inputs(stored, floats) if isinstance(data, StoredData) else stored.astype(floats)

    def scaled(self, x: Array) -> Array:
        """Rows from `inputs`, as the network sees them."""
        return self.input_scaling.apply(x).astype(np.float32) if self.input_scaling else x

    def fresh_points(self, count: int, purpose: str, *counters: int) -> Array:
        """Uniform points where the equation's residual is defined."""
        assert self.spec.equation
        ((box, _),) = self.spec.equation.terms[0].regions
        low, high = np.array(box).T
        return (
            generator(self.seed, purpose, *counters).uniform(low, high, (count, len(box))).astype(np.float32)
        )

    def training_rows(self, rows: Array | slice = slice(None)) -> Samples:
        """Training data as the network and the loss see it."""
        x, y = self.scaled(self.inputs(self.train.x[rows])), self.train.y[rows]
        if self.output_scaling:
            y = self.output_scaling.apply(y)
        return Samples(x, y.astype(np.int64 if self.spec.loss == "cross_entropy" else np.float32))
