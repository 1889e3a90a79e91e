"""Lowerings for torch.nn's layers: products, convolutions, pools, norms and recurrent layers."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepmark.backends.capture.arithmetic import Lowering
from stepmark.backends.capture.layer_writer import (
    LayerWriter,
    Traced,
    Untranslatable,
    broadcast,
    constant,
    free,
)
from stepmark.suite.aliases import Shape
from stepmark.suite.spec.captured import Weight

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _each(setting: Sequence[int], rank: int) -> Shape:
    return tuple(setting) * (rank // len(setting))


def _dense(w: LayerWriter, x: Traced, weight: Traced, bias: Traced | None) -> Traced:
    if weight.rank != 2:
        raise Untranslatable("with a weight that is no matrix")
    if bias and bias.shape != weight.shape[:1]:
        return w.elementwise("add", _dense(w, x, weight, None), bias)
    rows = x if x.rank > 1 else w.reshape(x, (1, *x.shape))
    shape = (*rows.shape[:-1], weight.shape[0])
    return w.reshape(w.write("dense", rows, weight, bias, attrs=(free(shape),), shape=shape), w.result.shape)


def _matmul(w: LayerWriter, a: Traced, b: Traced) -> Traced:
    if a.data_type != "float":
        raise Untranslatable("on whole numbers")
    b = w.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    a = w.reshape(a, (1,) * (b.rank - a.rank) + a.shape)
    b = w.reshape(b, (1,) * (a.rank - b.rank) + b.shape) if b.rank > 2 else b
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return w.reshape(w.write("batch_matmul", a, b, attrs=(free(shape),), shape=shape), w.result.shape)


def _batched(x: Traced, rank: int) -> Traced:
    if x.rank != rank + 2 or min(x.shape[1:]) < 0:
        raise Untranslatable("on an input whose first axis is not the batch")
    return x


def _convolution(w: LayerWriter, x: Traced, weight: Traced, bias: Traced | None, *settings: Any) -> Traced:
    *window, transposed, extra, groups = settings
    rank = weight.rank - 2
    stride, padding, dilation, extra = (_each(setting, rank) for setting in (*window, extra))
    op, attrs = (
        ("transposed_convolution", (stride, padding, extra, groups, dilation))
        if transposed
        else ("convolution", (stride, padding, dilation, groups))
    )
    return w.write(op, _batched(x, rank), weight, bias, attrs=attrs, shape=w.result.shape)


def _max_pool(rank: int, w: LayerWriter, x: Traced, kernel: Shape, stride: Shape, *settings: Any) -> Traced:
    padding, dilation, ceil_mode = settings
    window = (_each(setting, rank) for setting in (kernel, stride or kernel, padding, dilation))
    return w.write("max_pool", _batched(x, rank), attrs=(*window, bool(ceil_mode)), shape=w.result.shape)


def _avg_pool(rank: int, w: LayerWriter, x: Traced, kernel: Shape, stride: Shape, *settings: Any) -> Traced:
    padding, ceil_mode, include_pad = settings[:3]
    divisor = settings[3] if rank > 1 else None
    attrs = (
        *(_each(each, rank) for each in (kernel, stride or kernel, padding)),
        bool(ceil_mode),
        bool(include_pad),
    )
    y = w.write("avg_pool", _batched(x, rank), attrs=attrs, shape=w.result.shape)
    if not divisor:
        return y
    pool, ones = getattr(functional, f"avg_pool{rank}d"), torch.ones(1, 1, *x.shape[2:], dtype=torch.float64)
    return w.elementwise("mul", y, constant((pool(ones, *attrs, divisor) / pool(ones, *attrs)).numpy()))


def _matrices(x: Traced, resize: Callable[[Tensor, int], Tensor]) -> list[Traced]:
    """PyTorch itself tells what it does along an axis, when it is given each unit vector in turn."""
    matrices = []
    for axis, size in enumerate(x.shape[2:]):
        units = torch.eye(size, dtype=torch.float64)
        # Some kernels treat an axis of length 1 in a way of their own.
        shape = [size if other == axis else 1 for other in range(x.rank - 2)]
        spread = units.view(size, 1, *shape).expand(
            size, 1, *(max(n, 2) for n in shape) if size > 1 else shape
        )
        resized = resize(spread.contiguous(), axis).movedim(axis + 2, 0)
        matrices.append(constant(resized.flatten(2)[:, :, 0].numpy()))
    return matrices


def _adaptive_avg_pool(rank: int, w: LayerWriter, x: Traced, _: Shape) -> Traced:
    size = w.result.shape[2:]
    if _batched(x, rank).shape[2:] == size:
        return x
    if prod(size) == 1:
        return w.write("mean", x, attrs=(tuple(range(2, x.rank)), True), shape=w.result.shape)
    matrices = _matrices(x, lambda units, _: getattr(functional, f"adaptive_avg_pool{rank}d")(units, size))
    return w.write("adaptive_avg_pool", x, *matrices, attrs=(size,), shape=w.result.shape)


def _adaptive_max_pool(rank: int, w: LayerWriter, x: Traced, _: Shape) -> tuple[Traced]:
    """Uneven windows are laid side by side, each filled up with its last value."""
    kernel = []
    for axis, (size, count) in enumerate(
        zip(_batched(x, rank).shape[2:], w.result.shape[2:], strict=True), 2
    ):
        starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        kernel.append(int((ends - starts).max()))
        if size % count:
            x = w.take(
                x, np.minimum(starts[:, None] + np.arange(kernel[-1]), ends[:, None] - 1).ravel(), axis
            )
    return (_max_pool(rank, w, x, tuple(kernel), (), (0,), (1,), False),)


def _interpolate(mode: str, antialias: bool, w: LayerWriter, x: Traced, size: Any, *settings: Any) -> Traced:
    *corners, scales = settings
    attrs = (size and tuple(size), scales and tuple(scales), mode, bool(corners[0]) if corners else None)

    def resize(units: Tensor, axis: int) -> Tensor:
        # The other axes keep their length, which a small factor could round to nothing.
        sizes, factors = (
            given and [own if other == axis else kept[other] for other, own in enumerate(given)]
            for given, kept in ((size, units.shape[2:]), (scales, [1.0] * x.rank))
        )
        return functional.interpolate(units, sizes, factors, *attrs[2:], antialias=antialias)

    matrices = _matrices(_batched(x, x.rank - 2), resize)
    return w.write("interpolate", x, *matrices, attrs=(*attrs, antialias), shape=w.result.shape)


def _affine(shape: Shape, weight: Traced | None, bias: Traced | None) -> tuple[Traced, Traced]:
    return weight or constant(np.ones(shape)), bias or constant(np.zeros(shape))


def _batch_norm(op: str, w: LayerWriter, x: Traced, weight: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    mean, variance, *_, momentum, eps = rest
    if op == "batch_norm" and not all(isinstance(each.source, Weight) for each in (mean, variance)):
        raise Untranslatable("with running statistics that are not plain buffers")
    operands = (x, *_affine((x.size(1),), weight, bias), mean, variance)
    return w.write(op, *operands, attrs=(eps, momentum, x.rank - 1)), None, None, mean, variance


def _layer_norm(
    w: LayerWriter, x: Traced, shape: Shape, weight: Any, bias: Any, eps: float, _: bool
) -> Traced:
    shape = tuple(x.size(axis) for axis in range(x.rank - len(shape), x.rank))
    return w.write("layer_norm", x, *_affine(shape, weight, bias), attrs=(shape, eps))


def _embedding(
    w: LayerWriter, table: Traced, indices: Traced, padding: int, by_frequency: bool, sparse: bool
) -> Traced:
    if by_frequency or sparse:
        raise Untranslatable("with sparse or scale_grad_by_freq")
    attrs = (padding if padding >= 0 else None,)
    return w.write("embedding", indices, table, attrs=attrs, shape=w.result.shape, data_type="float")


def _recurrent(op: str, w: LayerWriter, x: Traced, first: Any, weights: list[Traced], *settings: Any) -> Any:
    has_bias, levels, p, training, both_ways, batch_first = settings
    first, directions, count = first if op == "lstm" else [first], 1 + both_ways, 4 if has_bias else 2
    if len(weights) != levels * directions * count:
        raise Untranslatable("with proj_size")
    x = w.permute(x, (1, 0, 2)) if batch_first else x
    steps, last = x.size(0), []
    for level in range(levels):
        x, sequences = w.dropout(x, p if level and training else 0), []
        for number in range(level * directions, (level + 1) * directions):
            own, reverse = (
                [*weights[number * count : (number + 1) * count], None, None][:4],
                bool(number % directions),
            )
            shape = (steps + len(first) - 1, *first[0].shape[1:])
            states = w.write(
                op, x, *(w.select(state, 0, number) for state in first), *own, attrs=(reverse,), shape=shape
            )
            sequences.append(w.slice(states, 0, 0, steps))
            last.append(
                [w.slice(states, 0, at, at + 1) for at in (0 if reverse else steps - 1, steps)[: len(first)]]
            )
        x = w.concat(sequences, 2)
    return w.permute(x, (1, 0, 2)) if batch_first else x, *(
        w.concat(list(ends), 0) for ends in zip(*last, strict=True)
    )


def _bernoulli(w: LayerWriter, _: Traced, keep: float, *__: Any) -> Traced:
    ones = w.expand(constant(1.0), w.result.shape)
    return w.cast(w.elementwise("mul", w.dropout(ones, 1 - keep if keep else 0), keep), w.result.data_type)


LOWERINGS: dict[str, Lowering] = {
    "linear": _dense,
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    "convolution": _convolution,
    **{
        f"{name}{rank}d": partial(lower, rank)
        for name, lower in (
            ("max_pool", _max_pool),
            ("avg_pool", _avg_pool),
            ("adaptive_avg_pool", _adaptive_avg_pool),
            ("adaptive_max_pool", _adaptive_max_pool),
        )
        for rank in (1, 2, 3)
    },
    **{
        f"{name}{rank}d.vec": partial(_interpolate, mode, False)
        for rank, linear in _LINEAR_MODES.items()
        for name, mode in (
            ("upsample_nearest", "nearest"),
            ("_upsample_nearest_exact", "nearest-exact"),
            (f"upsample_{linear}", linear),
        )
    },
    "upsample_bicubic2d.vec": partial(_interpolate, "bicubic", False),
    **{f"_upsample_{mode}2d_aa.vec": partial(_interpolate, mode, True) for mode in ("bilinear", "bicubic")},
    "_native_batch_norm_legit_functional": partial(_batch_norm, "batch_norm"),
    "_native_batch_norm_legit_no_training": partial(_batch_norm, "batch_norm_frozen"),
    "layer_norm": _layer_norm,
    "group_norm": lambda w, x, groups, weight, bias, eps, _: w.write(
        "group_norm", _batched(x, x.rank - 2), weight, bias, attrs=(groups, eps)
    ),
    "embedding": _embedding,
    "lstm.input": partial(_recurrent, "lstm"),
    "gru.input": partial(_recurrent, "gru"),
    "native_dropout": lambda w, x, p, training: (w.dropout(x, p if training is not False else 0),),
    "bernoulli.p": _bernoulli,
}
