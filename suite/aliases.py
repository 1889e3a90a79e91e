"""Names for the types that every part uses."""

from __future__ import annotations

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]
Size2d: TypeAlias = tuple[int, int]
Interval: TypeAlias = tuple[float, float]
# A parsed formula: ("number", 2.0), ("name", "x"), ("diff", formula, "x", "t") or (operation, *formulas).
Formula: TypeAlias = tuple[Any, ...]
