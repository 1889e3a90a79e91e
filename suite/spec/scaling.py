"""Standardizing data, and telling where float32 is too coarse for it. Images go by channel, not column."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepmark.suite.aliases import Array

# A column that float32 would move by more than this share of its deviation is scaled in float64.
FLOAT32_SHARE = 1e-4


@dataclass(frozen=True, eq=False)
class Scaling:
    """The network sees (value - mean) / deviation. The arrays' type is that of the values in an ONNX file."""

    mean: Array
    deviation: Array

    @property
    def is_float64(self) -> bool:
        return self.mean.dtype == np.float64

    def apply(self, values: Array) -> Array:
        return (values - self.mean) / self.deviation

    def undo(self, values: Array) -> Array:
        return values * self.deviation + self.mean


def _by_column(reduce: Any, values: Array, **settings: Any) -> Array:
    return reduce(values, (0, *range(2, values.ndim)), keepdims=True, **settings)


def _deviations(values: Array) -> Array:
    """0 for a column whose values differ by float64's rounding at most, as 0.3 and 0.1 + 0.2 do."""
    low, high = (_by_column(end, values).astype(np.float64) for end in (np.min, np.max))
    varies = high - low > 4 * np.spacing(np.maximum(-low, high))
    return np.where(varies, _by_column(np.std, values, dtype=np.float64), 0)


def _shares(errors: Array, values: Array) -> Array:
    deviations = _deviations(values)
    return (_by_column(np.max, errors) / np.where(deviations > 0, deviations, np.inf)).ravel()


def float32_errors(values: Array) -> Array:
    """How far a cast to float32 moves each column, as a share of its deviation."""
    if np.can_cast(values.dtype, np.float32):
        return np.zeros(values.shape[1])
    return _shares(np.abs(values.astype(np.float32) - values), values)


def input_type(x: Array) -> type:
    return np.float64 if float32_errors(x).max() > FLOAT32_SHARE else np.float32


def output_type(y: Array) -> type:
    """Predictions fall between the targets, so it is no help that float32 holds each target exactly."""
    errors = np.spacing(np.abs(y).astype(np.float32)).astype(np.float64) / 2
    return np.float64 if _shares(errors, y).max() > FLOAT32_SHARE else np.float32


def fit_scaling(values: Array, dtype: type) -> Scaling:
    deviations: Array = _deviations(values).astype(dtype)
    varies = deviations > 0
    # The mean of equal numbers can be a rounding away from them, which is a lot where they are large.
    means = np.where(varies, _by_column(np.mean, values, dtype=np.float64), _by_column(np.min, values))
    return Scaling(means.astype(dtype), np.where(varies, deviations, 1).astype(dtype))
