"""Pools and resizing."""

from functools import cache, reduce
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from stepmark.backends.mindspore.equivalents.primitives import Sizes, primitive
from stepmark.backends.mindspore.equivalents.products import as_image
from stepmark.backends.mindspore.equivalents.slicing import pad


@ops.constexpr
@cache
def _windows(
    sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Any, ...]:
    """The margins that make every window whole, and for each axis the places in each window."""
    margins, places = [(0, 0), (0, 0)], []
    for size, width, step, before, gap in zip(sizes, kernel, stride, padding, dilation, strict=True):
        last = size + 2 * before - gap * (width - 1) - 1
        starts = np.arange(0, min(last + step, size + before) if ceil_mode else last + 1, step)
        window = starts[:, None] + gap * np.arange(width)
        margins.append((before, max(int(window.max()) + 1 - before - size, 0)))
        places.append(Tensor(window.ravel()))
    return tuple(margins), tuple(places)


def pool(kind: str, x: Tensor, kernel: Sizes, stride: Sizes) -> Tensor:
    if len(kernel) == 1:
        return ops.squeeze(primitive(kind, (1, kernel[0]), (1, stride[0]))(as_image(x)), 2)
    return primitive(kind if len(kernel) == 2 else kind + "3D", kernel, stride)(x)


def max_pool(
    x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool = False
) -> Tensor:
    """The pools have no dilation, and no padding that counts as PyTorch's does."""
    margins, places = _windows(x.shape[2:], kernel, stride, padding, dilation, ceil_mode)
    # The kernel turns -inf into the lowest float32. Halving first and doubling after turns it back.
    x = pad(x * 0.5, margins, -np.inf)
    if max(dilation) > 1:
        stride = kernel
        for i in range(len(kernel)):
            x = ops.gather(x, places[i], i + 2)
    return pool("MaxPool", x, kernel, stride) * 2.0


@ops.constexpr
@cache
def _divisor_ratio(
    sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool, count_include_pad: bool
) -> Tensor | None:
    """A window's size over the number of its places that count."""
    _, places = _windows(sizes, kernel, stride, padding, (1,) * len(sizes), ceil_mode)
    ratios = []
    for size, width, before, flat in zip(sizes, kernel, padding, places, strict=True):
        window, reach = flat.asnumpy().reshape(-1, width) - before, before * count_include_pad
        ratios.append(width / ((window >= -reach) & (window < size + reach)).sum(1))
    ratio = reduce(np.multiply.outer, ratios)
    return None if (ratio == 1).all() else Tensor(ratio.astype(np.float32))


def avg_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    margins, _ = _windows(x.shape[2:], kernel, stride, padding, (1,) * len(kernel), ceil_mode)
    ratio = _divisor_ratio(x.shape[2:], kernel, stride, padding, ceil_mode, count_include_pad)
    y = pool("AvgPool", pad(x, margins), kernel, stride)
    return y if ratio is None else y * ratio


def resample(x: Tensor, *matrices: Tensor) -> Tensor:
    """Multiplies each axis after the channels by its [out, in] matrix."""
    last_to_front = (0, 1, x.ndim - 1, *range(2, x.ndim - 1))
    for matrix in matrices[::-1]:
        y = primitive("MatMul", False, True)(ops.reshape(x, (-1, x.shape[-1])), matrix)
        x = ops.transpose(ops.reshape(y, (-1, *x.shape[1:-1], *matrix.shape[:1])), last_to_front)
    return x
