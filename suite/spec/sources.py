"""What a model is trained on: an equation, data made by formulas or at random, or stored data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from stepmark.suite.aliases import Array, Formula, Interval, Shape
from stepmark.suite.spec.network import Distribution


@dataclass(frozen=True)
class Term:
    """Formulas that should be zero on some points: the equation itself, or one condition."""

    label: str
    residuals: tuple[Formula, ...]
    weights: tuple[float, ...]
    # The boxes that points are drawn in, each with its count. A face has one interval of no width.
    regions: tuple[tuple[tuple[Interval, ...], int], ...]
    periodic: bool = False  # two opposite faces, and it is the formulas' difference that should be zero

    @property
    def points(self) -> int:
        return sum(count for _, count in self.regions)


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of inputs and what belongs to them: columns of targets, or class numbers."""

    x: Array
    y: Array


@dataclass(frozen=True)
class Equation:
    variables: tuple[str, ...]
    domain: tuple[Interval, ...]
    unknowns: tuple[str, ...]
    transform: tuple[Formula, ...]  # one for each unknown, in which the unknowns mean the network's outputs
    terms: tuple[Term, ...]  # the equation, then its conditions
    exact: tuple[Formula, ...] | None = None
    reference: Samples | None = None

    @property
    def spans(self) -> list[tuple[Term, slice]]:
        """Each term, with its rows among all the points."""
        ends = accumulate(term.points for term in self.terms)
        return [(term, slice(end - term.points, end)) for term, end in zip(self.terms, ends, strict=True)]

    @property
    def training_rows(self) -> int:
        return sum(term.points for term in self.terms)

    @property
    def residuals(self) -> dict[str, Formula]:
        """The equation's own, by the names that they have as outputs."""
        formulas = self.terms[0].residuals
        if len(formulas) == 1:
            return {"residual": formulas[0]}
        return {f"residual_{number}": formula for number, formula in enumerate(formulas, 1)}


@dataclass(frozen=True)
class FormulaData:
    inputs: Mapping[str, Distribution]
    outputs: Mapping[str, Formula]
    samples: int
    noise: Distribution | None = None

    @property
    def training_rows(self) -> int:
        return self.samples


@dataclass(frozen=True)
class RandomData:
    """Made-up rows, for parity and speed: normal numbers, or whole ones below `tokens` and `classes`."""

    x_shape: Shape  # of one row
    rows: int
    tokens: int | None = None
    classes: int | None = None
    y_shape: Shape = ()  # of one row, as the network's output calls for

    @property
    def training_rows(self) -> int:
        return self.rows


@dataclass(frozen=True, eq=False)
class StoredData:
    """A table, an .npz file or a named data set. Images stay uint8 until needed, and tokens are int64."""

    source: str
    train: Samples
    test: Samples | None = None  # None: split `test_fraction` off by the seed
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()  # target columns, or classes in the order of their numbers
    test_fraction: float = 0.2
    pad: int = 0
    channels: int | None = None

    @property
    def training_rows(self) -> int:
        rows = len(self.train.x)
        return rows if self.test else rows - max(1, round(rows * self.test_fraction))

    def inputs(self, stored: Array, dtype: type | np.dtype) -> Array:
        """Images come out in 0..1, padded, and with their channels."""
        x = stored.astype(dtype)
        if stored.dtype == np.uint8:
            x /= 255
        if x.ndim == 4:
            x = np.pad(x, [(0, 0), (0, 0), (self.pad, self.pad), (self.pad, self.pad)])
            x = np.repeat(x, (self.channels or x.shape[1]) // x.shape[1], axis=1)
        return x


Data = FormulaData | RandomData | StoredData | Equation
