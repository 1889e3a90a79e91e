"""Other spellings of the ops that PyTorch's exporter or ONNX Runtime lacks, or gets wrong."""

from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepmark.backends.pytorch import long_rules, ops
from stepmark.backends.pytorch.long_rules import Operator
from stepmark.suite.aliases import Shape
from stepmark.suite.rendering import Rule, Target


def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """ONNX Runtime can't choose between truth values."""
    if all(isinstance(each, Tensor) and each.dtype == torch.bool for each in (a, b)):
        return (condition & a) | (~condition & b)
    return torch.where(condition, a, b)


def _log1p(x: Tensor) -> Tensor:
    """The exporter's log(1 + x) loses a small x. The last factor undoes the rounding of that sum."""
    total = 1 + x
    return torch.where(total == 1, x, total.log() * (x / (total - 1)))


def _padded_to_whole_windows(x: Tensor, spans: Shape, stride: Shape, padding: Shape, value: float) -> Tensor:
    """Stands in for `ceil_mode`, in which ONNX keeps a last window that starts in the padding."""
    margins = []
    for size, span, step, before in zip(x.shape[2:], spans, stride, padding, strict=True):
        last_start = min(-((span - size - 2 * before) // step), (size + before - 1) // step) * step
        margins.append((before, max(0, last_start + span - size - before)))
    return long_rules.pad(tuple(margins), value)(x)


def _max_pool(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool) -> Operator:
    pool = getattr(functional, f"max_pool{len(kernel)}d")
    if not ceil_mode:
        return lambda x: pool(x, kernel, stride, padding, dilation)
    spans = tuple(gap * (size - 1) + 1 for size, gap in zip(kernel, dilation, strict=True))
    return lambda x: pool(
        _padded_to_whole_windows(x, spans, stride, padding, -inf), kernel, stride, 0, dilation
    )


def _avg_pool(
    kernel: Shape, stride: Shape, padding: Shape, ceil_mode: bool, counts_padding: bool
) -> Operator:
    pool = getattr(functional, f"avg_pool{len(kernel)}d")
    if not ceil_mode:
        return lambda x: pool(x, kernel, stride, padding, False, counts_padding)

    def apply(x: Tensor) -> Tensor:
        y = pool(_padded_to_whole_windows(x, kernel, stride, padding, 0.0), kernel, stride)
        for axis, (span, step, before) in enumerate(zip(kernel, stride, padding, strict=True), 2):
            low, high = (
                (0, x.shape[axis] + 2 * before) if counts_padding else (before, x.shape[axis] + before)
            )
            starts = range(0, step * y.shape[axis], step)
            factors = torch.tensor([span / (min(start + span, high) - max(start, low)) for start in starts])
            y = y * factors.reshape(-1, *[1] * (x.ndim - 1 - axis))
        return y

    return apply


def _transposed_convolution(stride: Shape, padding: Shape, extra: Shape, *others: Any) -> Operator:
    """ONNX Runtime takes no output padding that reaches the stride, so the input is padded instead."""
    function = getattr(functional, f"conv_transpose{len(stride)}d")
    if all(size < step for size, step in zip(extra, stride, strict=True)):
        return lambda *operands: function(*operands, stride, padding, extra, *others)
    zeros, rest = zip(*map(divmod, extra, stride), strict=True)
    pad = long_rules.pad(tuple((0, count) for count in zeros), 0.0)
    return lambda x, *weights: function(pad(x), *weights, stride, padding, rest, *others)


def _through_matrices(x: Tensor, *matrices: Tensor) -> Tensor:
    for axis, matrix in enumerate(matrices, 2):
        x = functional.linear(x.transpose(axis, -1), matrix).transpose(axis, -1)
    return x


def _adaptive_avg_pool(size: Shape) -> Operator:
    def apply(x: Tensor, *matrices: Tensor) -> Tensor:
        if set(size) == {1}:
            return x.mean(tuple(range(2, x.ndim)), keepdim=True)
        if any(before % after for after, before in (matrix.shape for matrix in matrices)):
            return _through_matrices(x, *matrices)
        kernel = [before // after for after, before in (matrix.shape for matrix in matrices)]
        return getattr(functional, f"avg_pool{len(size)}d")(x, kernel)

    return apply


def _interpolate(size: Shape | None, scale_factor: Any, mode: str, corners: Any, antialias: bool) -> Operator:
    """ONNX's Resize rounds positions otherwise, so it serves only where they are exact."""

    def apply(x: Tensor, *matrices: Tensor) -> Tensor:
        factors = scale_factor or [after / before for after, before in (matrix.shape for matrix in matrices)]
        if mode in ("nearest", "linear", "bilinear") and not antialias and set(factors) <= {1, 2, 4, 8}:
            return functional.interpolate(x, size, scale_factor, mode, corners)
        return _through_matrices(x, *matrices)

    return apply


def _recurrent(op_type: str, gates: tuple[int, ...], **settings: Any) -> Rule:
    """ONNX's own op, since the exporter traces a loop that fails on some first states. `gates` is the order
    in which ONNX wants PyTorch's."""

    def reordered(weight: Tensor) -> Tensor:
        width = len(weight) // len(gates)
        return torch.cat([weight[gate * width : (gate + 1) * width] for gate in gates])[None]

    def rule(reverse: bool) -> Operator:
        def apply(x: Tensor, *operands: Any) -> Tensor:
            *states, weight_ih, weight_hh, bias_ih, bias_hh = operands
            states, width = [state[None] for state in states], weight_hh.shape[1]
            bias = None if bias_ih is None else torch.cat([reordered(bias_ih), reordered(bias_hh)], 1)
            hidden, _, *last_cell = torch.onnx.ops.symbolic_multi_out(
                op_type,
                [x, reordered(weight_ih), reordered(weight_hh), bias, None, *states],
                {"hidden_size": width, "direction": "reverse" if reverse else "forward", **settings},
                dtypes=[x.dtype] * (1 + len(states)),
                shapes=[(x.shape[0], 1, x.shape[1], width), *(state.shape for state in states)],
            )
            return torch.cat([hidden.squeeze(1), *last_cell])

        return apply

    return rule


EXPORT_RULES: dict[str, Rule] = {
    "where": lambda: _where,
    "log1p": lambda: _log1p,
    "expm1": "torch.tanh({0} / 2) * (torch.exp({0}) + 1)",  # the exporter's exp(x) - 1 loses a small x
    "transposed_convolution": _transposed_convolution,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": _adaptive_avg_pool,
    "interpolate": _interpolate,
    "lstm": _recurrent("LSTM", (0, 3, 1, 2)),
    "gru": _recurrent("GRU", (1, 0, 2), linear_before_reset=1),
}


def target() -> Target:
    return replace(ops.target("cpu"), rules=ops.RULES | EXPORT_RULES)
