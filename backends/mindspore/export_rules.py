"""Other spellings for the ops that MindSpore's exporter lacks, gets wrong, or ties to one batch size.

It writes opset 11, in which several ops take floats alone.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from stepmark.backends.mindspore.equivalents import pooling, products
from stepmark.backends.mindspore.equivalents.primitives import Sizes, primitive
from stepmark.backends.mindspore.equivalents.products import dense
from stepmark.backends.mindspore.equivalents.recurrent import dense_by_step
from stepmark.backends.mindspore.equivalents.slicing import pad, slice_along
from stepmark.suite.rendering import Rule


def rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, x.shape[-1]))


def reshape(x: Tensor, shape: Sizes) -> Tensor:
    """The extra axis keeps the compiler from dropping a reshape that changes nothing at this batch size."""
    return ops.squeeze(ops.reshape(x, (1, *shape)), 0)


def invert(a: Tensor) -> Tensor:
    return ops.cast(a, ms.float32) < 0.5


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == ms.bool_:
        return ops.logical_or(ops.logical_and(condition, a), ops.logical_and(invert(condition), b))
    return ops.select(condition, a, b)


def extreme(largest: bool, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == ms.float32:
        return ops.maximum(a, b) if largest else ops.minimum(a, b)
    return ops.select(a > b if largest else b > a, a, b)


def clamp(x: Tensor, low: float | None, high: float | None) -> Tensor:
    if low is not None:
        x = extreme(True, x, Tensor(low, x.dtype))
    return x if high is None else extreme(False, x, Tensor(high, x.dtype))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - primitive("ReduceMax", True)(x, axis)
    return shifted - ops.log(primitive("ReduceSum", True)(ops.exp(shifted), axis))


def cumsum(x: Tensor, axis: int) -> Tensor:
    """Each round doubles the number of terms that a place holds."""
    size, held = x.shape[axis], 1
    while held < size:
        sums = slice_along(x, axis, held, size) + slice_along(x, axis, 0, size - held)
        x, held = ops.concat((slice_along(x, axis, 0, held), sums), axis), 2 * held
    return x


@ops.constexpr
def _zeros(count: int) -> Tensor:
    return Tensor(np.zeros(count, np.int64))


def _zeros_along(like: Tensor, axis: int) -> Tensor:
    """As many as the axis has places when the file runs, whatever values `like` holds."""
    ends = (1,) * axis + (like.shape[axis],) + (1,) * (like.ndim - axis - 1)
    line = ops.strided_slice(like, (0,) * like.ndim, ends, (1,) * like.ndim)
    line = ops.cast(ops.reshape(line, (-1,)), ms.float32)
    return ops.cast(line > line, ms.int64)


def expand(x: Tensor, like: Tensor | None, shape: Sizes, multiple: int) -> Tensor:
    for axis in range(x.ndim):
        if x.shape[axis] == 1 and shape[axis] == -1:
            zeros = ops.gather(ops.reshape(_zeros_along(like, 0), (1, -1)), _zeros(multiple), 0)
            x = ops.gather(x, ops.reshape(zeros, (-1,)), axis)
        elif x.shape[axis] == 1 and shape[axis] > 1:
            x = ops.gather(x, _zeros(shape[axis]), axis)
    return x


def batch_matmul(a: Tensor, b: Tensor, shape: Sizes) -> Tensor:
    if b.ndim == 2:
        return ops.reshape(primitive("MatMul")(rows(a), b), shape)
    for axis in range(a.ndim - 2):
        if a.shape[axis] < b.shape[axis]:
            a = ops.gather(a, _zeros_along(b, axis), axis)
        elif a.shape[axis] > b.shape[axis]:
            b = ops.gather(b, _zeros_along(a, axis), axis)
    return primitive("BatchMatMul")(a, b)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """The exporter mixes up the sides where the axes are padded differently."""
    stride, padding, dilation, groups = settings
    if min(padding) != max(padding) or len(padding) == 1:
        x = pad(x, ((0, 0), (0, 0), *tuple([(size, size) for size in padding])))
        padding = (0,) * len(padding)
    return products.convolution(x, weight, bias, stride, padding, dilation, groups)


def avg_pool(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *flags: bool) -> Tensor:
    """There is no pool for three axes, so the last two go first."""
    if len(kernel) < 3:
        return pooling.avg_pool(x, kernel, stride, padding, *flags)
    planes = ops.reshape(x, (-1, 1, *x.shape[3:]))
    planes = pooling.avg_pool(planes, kernel[1:], stride[1:], padding[1:], *flags)
    y = ops.reshape(planes, (-1, *x.shape[1:3], planes.shape[2] * planes.shape[3]))
    y = pooling.avg_pool(y, (kernel[0], 1), (stride[0], 1), (padding[0], 0), *flags)
    return ops.reshape(y, (-1, *y.shape[1:3], *planes.shape[2:]))


def lstm(reverse: bool, x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor | None) -> Tensor:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    steps = dense_by_step(x, weight_ih, bias_ih)
    states: tuple[Tensor, ...] = ()
    for step in steps[::-1] if reverse else steps:
        admit, keep, new, show = primitive("Split", 1, 4)(step + dense(hidden, weight_hh, bias_hh))
        cell = ops.sigmoid(keep) * cell + ops.sigmoid(admit) * ops.tanh(new)
        hidden = ops.sigmoid(show) * ops.tanh(cell)
        states += (hidden,)
    states = (states[::-1] if reverse else states) + (cell,)
    return ops.reshape(ops.concat(states), (len(states), -1, cell.shape[1]))


# The exporter has no Erf, so Softsign, which no program uses, is written and then renamed.
STAND_INS = {"Softsign": "Erf"}
# These take the place of equivalents with the same names.
EXPORT_NAMES = {
    "erf": ops.Softsign(),
    **{
        function.__name__: function
        for function in (
            *(rows, reshape, invert, where, extreme, clamp, log_softmax, cumsum),
            *(expand, batch_matmul, convolution, avg_pool, lstm),
        )
    },
}
EXPORT_RULES: dict[str, Rule] = {
    "tanh": ops.Tanh,
    "tan": "ops.sin({0}) / ops.cos({0})",
    "sinh": "(ops.exp({0}) - ops.exp(-{0})) * half",
    "cosh": "(ops.exp({0}) + ops.exp(-{0})) * half",
    "div": ops.RealDiv,
    "pow": ops.Pow,
    "erf": "erf({0})",
    "gelu": "{0} * (erf({0} * root_half) * half + half)",
    "atan": "ops.atan2({0}, one)",
    "log1p": "precise_near_zero(lambda x: ops.log(x + 1), {0})",
    "expm1": "precise_near_zero(lambda x: ops.exp(x) - 1, {0})",
    "sign": "ops.cast({0} > 0, {0}.dtype) - ops.cast({0} < 0, {0}.dtype)",
    "rsqrt": "one / ops.sqrt({0})",
    "hardsigmoid": "clamp({0} + 3.0, 0.0, 6.0) / 6.0",
    "hardswish": "{0} * clamp({0} + 3.0, 0.0, 6.0) / 6.0",
    **dict.fromkeys(("hardtanh", "clamp"), "clamp({0}, {a[0]}, {a[1]})"),
    "maximum": "extreme(True, {all})",
    "minimum": "extreme(False, {all})",
    "logical_not": "invert({0})",
    "where": "where({all})",
    "copy": "{0}",
    "argmax": "ops.cast(primitive('Argmax', {a[0]})(ops.cast({0}, ms.float64)), ms.int64)",
    **{name: f"{name}({{0}}, {{a[0]}})" for name in ("cumsum", "log_softmax", "reshape")},
    "layer_norm": "standardise({0}, len({a[0]}), {a[1]}) * {1} + {2}",
    "take": "ops.gather({all}, {a[0]})",
    "embedding": "embedding({all})",
    "dense": "ops.reshape(dense(rows({0}), {1}, {2}), {a[0]})",
    "batch_matmul": "batch_matmul({all}, {a[0]})",
    "transposed_convolution": "spread_convolution({all}, {a[0]}, {a[1]}, {a[2]}, {a[3]}, {a[4]})",
}
