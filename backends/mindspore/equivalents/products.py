"""Matrix products and convolutions."""

from functools import cache
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from stepmark.backends.mindspore.equivalents.primitives import Sizes, primitive
from stepmark.backends.mindspore.equivalents.slicing import pad


def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim != 2:
        y = dense(ops.reshape(x, (-1, x.shape[-1])), weight, bias)
        return ops.reshape(y, x.shape[:-1] + weight.shape[:1])
    y = primitive("MatMul", False, True)(x, weight)
    return y if bias is None else ops.bias_add(y, bias)


@ops.constexpr
def _broadcast(a: Sizes, b: Sizes) -> Sizes:
    return np.broadcast_shapes(a, b)


def batch_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The kernel does not broadcast."""
    if b.ndim == 2:
        rows = primitive("MatMul")(ops.reshape(a, (-1, a.shape[-1])), b)
        return ops.reshape(rows, a.shape[:-1] + b.shape[1:])
    if a.shape[:-2] != b.shape[:-2]:
        stack = _broadcast(a.shape[:-2], b.shape[:-2])
        a, b = ops.broadcast_to(a, stack + a.shape[-2:]), ops.broadcast_to(b, stack + b.shape[-2:])
    return primitive("BatchMatMul")(a, b)


@ops.constexpr
@cache
def _convolver(name: str, weight: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int) -> Any:
    sides = tuple(size for size in padding for _ in range(2))
    settings = {"pad_mode": "pad", "pad": sides, "stride": stride, "dilation": dilation, "group": groups}
    return getattr(ops, name)(weight[0], weight[2:], **settings)


def as_image(x: Tensor) -> Tensor:
    """MindSpore's convolutions and pools take two or three axes after the channels."""
    return ops.reshape(x, (-1, x.shape[1], 1, x.shape[2]))


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    if len(stride) == 1:
        x, weight = as_image(x), as_image(weight)
        y = convolution(x, weight, bias, (1, stride[0]), (0, padding[0]), (1, dilation[0]), groups)
        return ops.squeeze(y, 2)
    name = "Conv2D" if len(stride) == 2 else "Conv3D"
    y = _convolver(name, weight.shape, stride, padding, dilation, groups)(x, weight)
    return y if bias is None else ops.bias_add(y, bias)


def spread_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """A transposed convolution as an ordinary one, over an input with zeros between its values."""
    stride, padding, extra, groups, dilation = settings
    rank, none = len(stride), ((0, 0),)
    margins: tuple[Sizes, ...] = none * 2
    for i in range(rank):
        before, size, after = (-1, *x.shape[1 : i + 2]), x.shape[i + 2], x.shape[i + 3 :]
        x = ops.reshape(x, (*before, size, 1, *after))
        x = pad(x, none * (i + 3) + ((0, stride[i] - 1),) + none * len(after))
        x = ops.reshape(x, (*before, size * stride[i], *after))
        reach = dilation[i] * (weight.shape[i + 2] - 1) - padding[i]
        margins += ((reach, reach + extra[i] - stride[i] + 1),)
    by_group = ops.reshape(weight, (groups, weight.shape[0] // groups, weight.shape[1], -1))
    flipped = ops.reverse(ops.transpose(by_group, (0, 2, 1, 3)), [3])
    flipped = ops.reshape(flipped, (-1, weight.shape[0] // groups, *weight.shape[2:]))
    return convolution(pad(x, margins), flipped, bias, (1,) * rank, (0,) * rank, dilation, groups)


@ops.constexpr
def _transposed_shape(x: Sizes, weight: Sizes, settings: tuple[Any, ...]) -> Sizes:
    stride, padding, output_padding, groups, dilation = map(np.array, settings)
    sizes = (np.array(x[2:]) - 1) * stride - 2 * padding + dilation * (np.array(weight[2:]) - 1)
    return (x[0], int(weight[1] * groups), *(sizes + output_padding + 1).tolist())


def transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """`settings` are the stride, padding, output padding, groups and dilation."""
    stride, padding, extra, groups, dilation = settings
    if len(stride) == 1:
        x, weight = as_image(x), as_image(weight)
        in_2d = ((1, stride[0]), (0, padding[0]), (0, extra[0]), groups, (1, dilation[0]))
        return ops.squeeze(transposed_convolution(x, weight, bias, *in_2d), 2)
    if len(stride) == 3 or extra[0] >= stride[0] or extra[1] >= stride[1]:  # beyond the kernels
        return spread_convolution(x, weight, bias, *settings)
    kernel = _convolver("Conv2DTranspose", weight.shape, stride, padding, dilation, groups)
    y = kernel(x, weight, _transposed_shape(x.shape, weight.shape, settings))
    return y if bias is None else ops.bias_add(y, bias)
