"""Ties at any op with a kink: float32 passes take the side that float64 took, or tip every near tie."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepmark.backends.pytorch.graphs import Tensors
from stepmark.backends.reference.rounding import TIE_WIDTH
from stepmark.suite.graph.ops import KINKED_OPS
from stepmark.suite.measure.layer_cases import deviation
from stepmark.suite.spec.layers import Layer

# These choose among the entries of one tensor, so a tip must move each entry by an amount of its own.
CHOOSING_OPS = ("max_pool2d", "max_pool", "amax", "argmax")
CHOOSING_SPREAD = 8
JUMPING_OPS = ("floor", "sign")


def is_kinked(layer: Layer) -> bool:
    return layer.type in KINKED_OPS or (layer.type == "cast" and getattr(layer, "data_type", "") != "float")


class _StraightThrough(torch.autograd.Function):
    """Gives `value`, and hands the gradient on to `path`."""

    @staticmethod
    def forward(_: Any, path: Tensor, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Kinks:
    """`tip` None records the float64 pass. 0 repeats its choices and measures the rounding; 1 and -1 tip."""

    def __init__(self) -> None:
        self.tip: int | None = None
        self._seen: dict[tuple[str, str], Tensor] = {}
        self._widths: dict[tuple[str, str], float] = {}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def through(
        self, name: str, op: str, given: Tensors, compute: Callable[[torch.dtype, Tensors], Tensor]
    ) -> Tensor:
        floats = [key for key, tensor in given.items() if tensor.is_floating_point()]
        if self.tip is None:
            # A later layer may overwrite a statistic, which takes no gradient.
            for key, x in ((key, given[key]) for key in floats):
                self._seen[name, key] = x.detach() if x.requires_grad else x.clone()
            return compute(torch.float64, given)
        held = {
            key: _StraightThrough.apply(given[key], self._point((name, key), op, given[key], (-1) ** number))
            for number, key in enumerate(floats)
        }
        chosen = compute(torch.float64, given | held)
        if not chosen.is_floating_point():
            return chosen
        with torch.no_grad():
            value = chosen.float() if op in JUMPING_OPS else compute(torch.float32, given)
        return _StraightThrough.apply(chosen, value)

    def _point(self, key: tuple[str, str], op: str, x: Tensor, side: int) -> Tensor:
        exact, x = self._seen[key], x.detach()
        if not self.tip:
            stray = float(deviation(x.numpy(), exact.numpy(), finite_only=True)[0])
            self._widths[key] = max(self._widths.get(key, 0.0), TIE_WIDTH * stray)
            return exact
        # An entry that has no rounding error, such as a ReLU's zero, is on the same side for everyone.
        shift = (x != exact).double() * (side * self.tip * self._widths[key])
        if op in CHOOSING_OPS:
            shift *= CHOOSING_SPREAD * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) - 0.5)
        return shift.add_(exact)
