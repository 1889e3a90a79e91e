"""PyTorch's ops where MindSpore has none, or one that differs in value or in gradient.

Ports copy this source, so it uses MindSpore, NumPy and the standard library alone. What depends only on
shapes and settings is a cached `constexpr`, which jit calls instead of compiling it. A first axis of -1 keeps
the batch size out of an exported file.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.ops.operations._grad_ops import TanhGrad

Sizes = tuple[int, ...]


@ops.constexpr
@cache
def primitive(name: str, *settings: Any) -> Any:
    return getattr(ops, name)(*settings)


class Tanh(nn.Cell):
    """The native kernel is off by up to 1e-4. The doubling formula squares that error away."""

    def __init__(self) -> None:
        super().__init__()
        self.tanh, self.tanh_grad, self.half = ops.Tanh(), TanhGrad(), Tensor(0.5, ms.float32)
        self.divide = ops.RealDiv()

    def construct(self, x: Tensor) -> Tensor:
        t = self.tanh(x * self.half)
        return self.divide(t, t * t * self.half + self.half)

    def bprop(self, x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (self.tanh_grad(out, dout),)


def leaky_relu(slope: float) -> Callable[[Tensor], Tensor]:
    relu, below = ops.ReLU(), Tensor(slope, ms.float32)

    def apply(x: Tensor) -> Tensor:
        above = relu(x)
        return above + (x - above) * below

    return apply


def elu(alpha: float) -> Callable[[Tensor], Tensor]:
    """The native op takes no alpha but 1."""
    relu, scale, one = ops.ReLU(), Tensor(alpha, ms.float32), Tensor(1, ms.float32)

    def apply(x: Tensor) -> Tensor:
        above = relu(x)
        return above + (ops.exp(x - above) - one) * scale

    return apply


def gelu(x: Tensor) -> Tensor:
    return x * (ops.erf(x * 0.7071067811865476) * 0.5 + 0.5)


def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    """MindSpore's own has a gradient at the bounds."""
    inside = ops.logical_and(ops.greater(x, low), ops.less(x, high))
    return ops.select(inside, x, ops.stop_gradient(ops.clamp(x, low, high)))


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """The native gradient of 0 ** 0 is NaN."""
    both_zero = ops.logical_and(ops.equal(x, 0.0), ops.equal(exponent, 0.0))
    return ops.pow(x + ops.cast(both_zero, ms.float32), exponent)


def precise_near_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """For log1p and expm1, whose kernels lose a small x by adding 1 to it."""
    return ops.select(ops.abs(x) < 1e-8, x, function(x.astype(ms.float64)).astype(ms.float32))


def cast(x: Tensor, kind: str) -> Tensor:
    return ops.cast(x, {"float": ms.float32, "int": ms.int64, "bool": ms.bool_}[kind])


def store(x: Tensor, buffer: Tensor, value: Tensor) -> Tensor:
    ops.assign(buffer, ops.stop_gradient(value))
    return x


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


def _as_image(x: Tensor) -> Tensor:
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
        x, weight = _as_image(x), _as_image(weight)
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
        x, weight = _as_image(x), _as_image(weight)
        in_2d = ((1, stride[0]), (0, padding[0]), (0, extra[0]), groups, (1, dilation[0]))
        return ops.squeeze(transposed_convolution(x, weight, bias, *in_2d), 2)
    if len(stride) == 3 or extra[0] >= stride[0] or extra[1] >= stride[1]:  # beyond the kernels
        return spread_convolution(x, weight, bias, *settings)
    kernel = _convolver("Conv2DTranspose", weight.shape, stride, padding, dilation, groups)
    y = kernel(x, weight, _transposed_shape(x.shape, weight.shape, settings))
    return y if bias is None else ops.bias_add(y, bias)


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
        return ops.squeeze(primitive(kind, (1, kernel[0]), (1, stride[0]))(_as_image(x)), 2)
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


def batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float, momentum: float
) -> Tensor:
    """In training mode. The kernel takes at most four axes."""
    normalise = primitive("BatchNorm", True, eps, momentum)
    if x.ndim <= 4:
        return normalise(x, weight, bias, mean, variance)[0]
    return ops.reshape(
        normalise(ops.reshape(x, (*x.shape[:3], -1)), weight, bias, mean, variance)[0], x.shape
    )


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    return ops.reshape(values, (1, -1) + (1,) * (x.ndim - 2))


def frozen_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    scale = weight / ops.sqrt(variance + eps)
    return (x - by_channel(mean, x)) * by_channel(scale, x) + by_channel(bias, x)


def standardise(x: Tensor, last_axes: int, eps: float) -> Tensor:
    mean, axes = primitive("ReduceMean", True), tuple(range(x.ndim - last_axes, x.ndim))
    centred = x - mean(x, axes)
    return centred / ops.sqrt(mean(centred * centred, axes) + eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    first_axis = x.ndim - weight.ndim
    return primitive("LayerNorm", first_axis, first_axis, eps)(x, weight, bias)[0]


def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
    rows = ops.reshape(x, (-1, x.size // x.shape[0] // groups))
    y = ops.reshape(standardise(rows, 1, eps), (-1, *x.shape[1:]))
    if weight is not None:
        y = y * by_channel(weight, x)
    return y if bias is None else y + by_channel(bias, x)


def lstm(reverse: bool, x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor | None) -> Tensor:
    """Gives the hidden state at each time, and then the last cell state."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    flat = [ops.reshape(weight_ih, (-1, 1, 1)), ops.reshape(weight_hh, (-1, 1, 1))]
    if bias_ih is not None:
        flat.append(ops.reshape(bias_ih + bias_hh, (-1, 1, 1)))
    kernel = primitive("LSTM", x.shape[2], hidden.shape[1], 1, bias_ih is not None, False, 0.0)
    first = ops.expand_dims(hidden, 0), ops.expand_dims(cell, 0)
    found = kernel(ops.reverse(x, [0]) if reverse else x, first[0], first[1], ops.concat(flat))
    return ops.concat((ops.reverse(found[0], [0]) if reverse else found[0], found[2]))


def dense_by_step(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """From [time, batch, features], a matrix for each time."""
    length, width = x.shape[0], weight.shape[0]
    y = ops.reshape(dense(ops.reshape(x, (-1, x.shape[2])), weight, bias), (length, -1, width))
    return [ops.reshape(step, (-1, width)) for step in primitive("Split", 0, length)(y)]


class GRU(nn.Cell):
    """Gives the hidden state at each time."""

    def __init__(self, reverse: bool) -> None:
        super().__init__()
        self.reverse, self.tanh = reverse, Tanh()

    def construct(self, x: Tensor, hidden: Tensor, *weights: Tensor | None) -> Tensor:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        steps, split = dense_by_step(x, weight_ih, bias_ih), primitive("Split", 1, 3)
        states: tuple[Tensor, ...] = ()
        for step in steps[::-1] if self.reverse else steps:
            given, kept = split(step), split(dense(hidden, weight_hh, bias_hh))
            reset, update = ops.sigmoid(given[0] + kept[0]), ops.sigmoid(given[1] + kept[1])
            new = self.tanh(given[2] + reset * kept[2])
            hidden = new + update * (hidden - new)
            states += (hidden,)
        return ops.reshape(
            ops.concat(states[::-1] if self.reverse else states), (len(steps), -1, hidden.shape[1])
        )
