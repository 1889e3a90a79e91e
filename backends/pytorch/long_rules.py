"""The rules of `ops.RULES` that take more than a template."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepmark.suite.aliases import Shape

Operator = Callable[..., Tensor]


def by_rank(*functions: Operator) -> Callable[..., Operator]:
    """For an op whose attributes follow its operands in PyTorch's functions for 1, 2 and 3 axes."""

    def rule(*attrs: Any) -> Operator:
        function = functions[len(attrs[0]) - 1]
        return lambda *operands: function(*operands, *attrs)

    return rule


def adaptive_avg_pool(size: Shape) -> Operator:
    function = getattr(functional, f"adaptive_avg_pool{len(size)}d")
    return lambda x, *_: function(x, size)


def store(x: Tensor, buffer: Tensor, value: Tensor) -> Tensor:
    buffer.detach().copy_(value.detach())
    return x


def expand(shape: Shape, multiple: int) -> Operator:
    return lambda x, like: x.expand([like.shape[0] * multiple if size < 0 else size for size in shape])


def pad(margins: tuple[tuple[int, int], ...], value: float) -> Operator:
    flat = [margin for both in reversed(margins) for margin in both]
    return lambda x: functional.pad(x, flat, value=value)


def _recurrent(function: Any, x: Tensor, state: Any, weights: tuple[Any, ...], reverse: bool) -> list[Tensor]:
    given = [weight for weight in weights if weight is not None]
    settings = (len(given) == 4, 1, 0.0, torch.is_grad_enabled(), False, False)
    hidden, *last = function(x.flip(0) if reverse else x, state, given, *settings)
    return [hidden.flip(0) if reverse else hidden, *last]


def lstm(reverse: bool) -> Operator:
    def apply(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor | None) -> Tensor:
        states, _, last_cell = _recurrent(torch.lstm, x, (hidden[None], cell[None]), weights, reverse)
        return torch.cat([states, last_cell])

    return apply


def gru(reverse: bool) -> Operator:
    return lambda x, hidden, *weights: _recurrent(torch.gru, x, hidden[None], weights, reverse)[0]
