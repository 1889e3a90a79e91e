"""Slicing, expanding, padding and looking up."""

from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from stepmark.backends.mindspore.equivalents.primitives import Sizes, primitive


@ops.constexpr
@cache
def _slice_bounds(shape: Sizes, axis: int, *span: int) -> tuple[Sizes, ...]:
    spans = [(slice(*span) if i == axis else slice(None)).indices(size) for i, size in enumerate(shape)]
    return tuple(zip(*spans, strict=True))


@ops.constexpr
@cache
def _places(*span: int) -> Tensor:
    return Tensor(np.array(range(*span), np.int64))


def slice_along(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    starts, stops, steps = _slice_bounds(x.shape, axis, start, stop, step)
    if step > 1:  # the gradient's kernel can fail there
        return ops.gather(x, _places(starts[axis], stops[axis], step), axis)
    return ops.strided_slice(x, starts, stops, steps)


def expand(x: Tensor, like: Tensor | None, shape: Sizes, multiple: int) -> Tensor:
    """A -1 in `shape` stands for `multiple` times the first axis of `like`."""
    if like is not None:
        axis = shape.index(-1)
        shape = (*shape[:axis], like.shape[0] * multiple, *shape[axis + 1 :])
    return ops.broadcast_to(x, shape)


@ops.constexpr
@cache
def _padding(shape: Sizes, margins: tuple[Sizes, ...], value: float) -> tuple[Any, ...]:
    """The margins to fill with zeros, what to add to those, and what to keep of the result."""
    added = tuple((max(before, 0), max(after, 0)) for before, after in margins)
    inside = np.zeros(
        [size if any(sides) else 1 for size, sides in zip(shape, added, strict=True)], np.float32
    )
    border = Tensor(np.pad(inside, added, constant_values=value)) if value else None
    kept = tuple(
        (axis, max(-before, 0), max(before, 0) + shape[axis] + after)
        for axis, (before, after) in enumerate(margins)
        if min(before, after) < 0
    )
    return added if np.any(added) else None, border, kept


def pad(x: Tensor, margins: tuple[Sizes, ...], value: float = 0.0) -> Tensor:
    """`margins` has (before, after) for each axis. A negative one cuts."""
    added, border, kept = _padding(x.shape, margins, value)
    if added is not None and x.dtype != ms.float32:  # the kernel takes few types
        y = primitive("Pad", added)(x.astype(ms.float64))
        x = (y if border is None else y + border.astype(ms.float64)).astype(x.dtype)
    elif added is not None:
        y = primitive("Pad", added)(x)
        x = y if border is None else y + border
    for axis, start, stop in kept:
        x = slice_along(x, axis, start, stop)
    return x


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The gradient of `gather` leaves out negative indices."""
    return ops.gather(x, ops.select(indices < 0, indices + x.shape[axis], indices), axis)


def embedding(indices: Tensor, table: Tensor, padding_idx: int | None = None) -> Tensor:
    rows = ops.gather(table, indices, 0)
    if padding_idx is None:
        return rows
    is_padding = ops.expand_dims(indices == padding_idx % table.shape[0], -1)
    return ops.select(is_padding, ops.stop_gradient(rows), rows)
