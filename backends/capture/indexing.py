"""Lowerings of the ops that move values about: reshaping, slicing, indexing, joining and padding."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from stepmark.backends.capture.arithmetic import Lowering
from stepmark.backends.capture.layer_writer import (
    BatchMultiple,
    LayerWriter,
    Traced,
    Untranslatable,
    broadcast,
    constant,
)
from stepmark.suite.graph.nodes import Constant

_NUMPY_PADDING = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _slice(w: LayerWriter, x: Traced, dim: int, start: Any, stop: Any, step: int) -> Traced:
    if w.result.shape == x.shape:
        return x
    axis = x.axis(dim)
    return w.slice(x, axis, *slice(start, stop, step).indices(x.size(axis)))


def _split(w: LayerWriter, x: Traced, sizes: Sequence[int], dim: int) -> list[Traced]:
    x.size(dim)
    return [
        w.slice(x, x.axis(dim), end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def _scatter_slice(
    w: LayerWriter, x: Traced, part: Traced, dim: int, start: Any, stop: Any, step: int
) -> Traced:
    axis, part = x.axis(dim), w.cast(part, x.data_type)
    if part.shape == x.shape:
        return part
    size = x.size(axis)
    start, stop, step = slice(start, stop, step).indices(size)
    if step == 1:
        return w.concat([w.slice(x, axis, 0, start), part, w.slice(x, axis, stop, size)], axis)
    order = np.arange(size)
    order[start:stop:step] = size + np.arange(part.shape[axis])
    return w.take(w.concat([x, part], axis), order, axis)


def _scatter_one(w: LayerWriter, x: Traced, part: Traced, dim: int, index: int) -> Traced:
    index %= x.size(dim)
    return _scatter_slice(w, x, w.reshape(part, x.resized(x.axis(dim), 1)), dim, index, index + 1, 1)


def _repeat(w: LayerWriter, x: Traced, repeats: Sequence[int | BatchMultiple]) -> Traced:
    x, shape = w.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape), w.result.shape
    x = w.expand(
        x, tuple(after if before == 1 else before for before, after in zip(x.shape, shape, strict=True))
    )
    for axis, (before, after) in enumerate(zip(x.shape, shape, strict=True)):
        if before != after:
            wider = w.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))
            x = w.reshape(w.expand(wider, wider.resized(axis, after // before)), x.resized(axis, after))
    return x


def _flip(w: LayerWriter, x: Traced, dims: Sequence[int]) -> Traced:
    for dim in dims:
        x = w.take(x, np.arange(x.size(dim))[::-1], x.axis(dim))
    return x


def _roll(w: LayerWriter, x: Traced, shifts: Sequence[int], dims: Sequence[int]) -> Traced:
    if not dims:
        return w.reshape(_roll(w, w.reshape(x, (prod(x.shape),)), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, map(x.axis, dims), strict=True):
        cut = -shift % x.size(axis)
        x = w.concat([w.slice(x, axis, cut, x.shape[axis]), w.slice(x, axis, 0, cut)], axis)
    return x


def _unfold(w: LayerWriter, x: Traced, dim: int, size: int, step: int) -> Traced:
    axis = x.axis(dim)
    y = w.take(x, np.arange(0, x.size(axis) - size + 1, step)[:, None] + np.arange(size), axis)
    return w.permute(y, (*(each for each in range(y.rank) if each != axis + 1), axis + 1))


def _from_start(w: LayerWriter, indices: Traced, size: int) -> Traced:
    """Indices may count from the end."""
    if indices.data_type != "int":
        raise Untranslatable("with a mask, whose result's size depends on the data")
    if isinstance(indices.source, Constant):
        return replace(constant(indices.source.values % size), shape=indices.shape)
    negative = w.elementwise("greater", 0, indices, on="int", gives="bool")
    return w.elementwise("where", negative, w.elementwise("add", indices, size, on="int"), indices, on="int")


def _one_from_each_row(w: LayerWriter, x: Traced, indices: Traced) -> Traced:
    """x[arange(batch size), indices]"""
    others = tuple(range(2, x.rank))
    count = prod(shape := broadcast((-1, *(1,) * (indices.rank - 1)), indices.shape)) // -1
    flat = w.reshape(w.expand(_from_start(w, indices, x.size(1)), shape), (-1, count, *(1 for _ in others)))
    spread = w.expand(flat, x.resized(1, count))
    return w.reshape(w.write("take_along", x, spread, attrs=(1,), shape=spread.shape), shape + x.shape[2:])


def _index(w: LayerWriter, x: Traced, indices: Sequence[Traced | None]) -> Traced:
    given = {axis: each for axis, each in enumerate(indices) if each}
    first = min(given)
    if list(given) == [0, 1] and given[0].counts_rows and x.shape[0] == -1:
        missing = (1,) * (given[0].rank - given[1].rank)
        return _one_from_each_row(w, x, w.reshape(given[1], missing + given[1].shape))
    parts = [(_from_start(w, each, x.size(axis)), x.size(axis)) for axis, each in given.items()]
    if max(given) - first >= len(given):  # PyTorch puts axes that are indexed apart in front
        x, first = w.permute(x, (*given, *(axis for axis in range(x.rank) if axis not in given))), 0
    flat = parts[0][0]
    for part, size in parts[1:]:
        if all(isinstance(v.source, Constant) and v.source.shape == v.shape for v in (flat, part)):
            flat = constant(flat.source.values * size + part.source.values)  # type: ignore[union-attr]
        else:
            flat = w.elementwise("add", w.elementwise("mul", flat, size, on="int"), part, on="int")
    merged = (*x.shape[:first], prod(size for _, size in parts), *x.shape[first + len(given) :])
    return w.take(w.reshape(x, merged), flat, first)


def _put(
    w: LayerWriter, x: Traced, indices: Sequence[Traced | None], value: Traced, accumulate: bool
) -> Traced:
    """x[mask] = number"""
    *skipped, mask = indices
    if not mask or any(skipped) or mask.data_type != "bool" or prod(value.shape) != 1 or accumulate:
        raise Untranslatable("other than with a mask and one number")
    mask = w.reshape(mask, mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
    return w.elementwise("where", mask, w.reshape(value, ()), x, on=x.data_type)


def _gather(w: LayerWriter, x: Traced, dim: int, indices: Traced, _sparse: bool) -> Traced:
    x.size(dim)
    for axis, size in enumerate(indices.shape):
        if axis != x.axis(dim) and size != x.shape[axis]:
            x = w.slice(x, axis, 0, indices.size(axis))
    return w.write("take_along", x, indices, attrs=(x.axis(dim),), shape=indices.shape)


def _pad(w: LayerWriter, x: Traced, flat: Sequence[int], mode: str, value: float | None) -> Traced:
    margins = [(0, 0)] * (x.rank - len(flat) // 2) + list(zip(flat[::2], flat[1::2], strict=True))[::-1]
    for axis, (before, after) in enumerate(margins):
        if before or after:
            x = w.slice(x, axis, max(-before, 0), x.size(axis) + min(after, 0))
            margins[axis] = (max(before, 0), max(after, 0))
        if mode != "constant" and any(margins[axis]):
            x = w.take(x, np.pad(np.arange(x.shape[axis]), margins[axis], _NUMPY_PADDING[mode]), axis)  # type: ignore[call-overload]
    if mode != "constant" or not any(map(any, margins)):
        return x
    shape = tuple(size + sum(both) for size, both in zip(x.shape, margins, strict=True))
    return w.cast(
        w.write("pad", w.cast(x, "float"), attrs=(tuple(margins), float(value or 0)), shape=shape),
        x.data_type,
    )


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("clone", "alias"), lambda w, x, *_: x),
    **dict.fromkeys(
        ("view.default", "_unsafe_view", "squeeze", "unsqueeze"),
        lambda w, x, *_: w.reshape(x, w.result.shape),
    ),
    "permute": lambda w, x, dims: w.permute(x, tuple(map(x.axis, dims))),
    "expand": lambda w, x, *_: w.expand(x, w.result.shape),
    "copy": lambda w, x, value, *_: w.expand(w.cast(value, x.data_type), x.shape),
    "repeat": _repeat,
    "slice": _slice,
    "select": lambda w, x, dim, index: w.select(x, x.axis(dim), index),
    "split_with_sizes": _split,
    "slice_scatter": _scatter_slice,
    "select_scatter": _scatter_one,
    "cat": lambda w, parts, dim: w.concat([w.cast(x, w.result.data_type) for x in parts], w.result.axis(dim)),
    "flip": _flip,
    "roll": _roll,
    "unfold": _unfold,
    "index_select": lambda w, x, dim, indices: w.take(
        x, w.reshape(indices, (prod(indices.shape),)), x.axis(dim)
    ),
    "index.Tensor": _index,
    "index_put": _put,
    "gather": _gather,
    "pad": _pad,
    "constant_pad_nd": lambda w, x, flat, value: _pad(w, x, flat, "constant", value),
}
