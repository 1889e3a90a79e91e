"""The closed list of ops. Each one's shape rule, derivative rule and meaning stand here, and nowhere else.

A backend has a table with a line for each. An op without a NumPy meaning means what PyTorch documents.
Shapes leave out the batch axis.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from stepmark.suite.aliases import Array, Shape, Size2d
from stepmark.suite.errors import InputError
from stepmark.suite.graph.captured_ops import CAPTURED_OPS

Shapes: TypeAlias = Sequence[Shape]
# The first derivative of y = f(z), from the nodes z and y. Every higher one follows by Leibniz's rule.
Slope: TypeAlias = Callable[[Any, Any], Any]
# "weighted" and "linear" ops are linear in their first operand; the former multiply it by a matrix.
Calculus: TypeAlias = Literal["sum", "difference", "product", "quotient", "weighted", "linear"]


@dataclass(frozen=True)
class Op:
    # From the operands' shapes, then the attributes. None: its shape comes from a module's capture.
    shape: Callable[..., Shape] | None = None
    derivative: Slope | Calculus | None = None  # by an equation's points; None: no equation can use it
    meaning: Callable[..., Array] | None = None  # from the operands, then the attributes


def _same(shapes: Shapes, *_: object) -> Shape:
    return shapes[0]


def _broadcast(shapes: Shapes) -> Shape:
    return np.broadcast_shapes(*shapes)


def _column(*_: object) -> Shape:
    return (1,)


def _scalar(*_: object) -> Shape:
    return ()


def _weighted(shapes: Shapes) -> Shape:
    if len(shapes[0]) != 1:
        raise InputError(f"gets the shape {list(shapes[0])}; put a flatten layer before it")
    return shapes[1][:1]


def _image(shapes: Shapes) -> Shape:
    if len(shapes[0]) != 3:
        raise InputError(f"needs images [channels, height, width], but gets {list(shapes[0])}")
    return shapes[0]


def _windows(image: Shape, kernel: Size2d, stride: Size2d, padding: Size2d, dilation: Size2d) -> Shape:
    counts = []
    for size, taps, step, margin, gap in zip(image[1:], kernel, stride, padding, dilation, strict=True):
        reach = gap * (taps - 1) + 1
        if reach > size + 2 * margin:
            raise InputError(f"its kernel spans {reach}, but its input is only {image[1]}×{image[2]}")
        counts.append((size + 2 * margin - reach) // step + 1)
    return tuple(counts)


def _convolved(
    shapes: Shapes, out: int, kernel: Size2d, stride: Size2d, padding: Size2d, dilation: Size2d, groups: int
) -> Shape:
    image = _image(shapes)
    if image[0] % groups or out % groups:
        raise InputError(f"groups = {groups} must divide both the {image[0]} input and {out} output channels")
    return (out, *_windows(image, kernel, stride, padding, dilation))


def _pooled(shapes: Shapes, kernel: Size2d, stride: Size2d, padding: Size2d, _in_shape: Shape) -> Shape:
    counts = _windows(_image(shapes), kernel, stride, padding, (1, 1))
    for taps, margin in zip(kernel, padding, strict=True):
        if 2 * margin > taps:
            raise InputError(f"padding {margin} is more than half of the kernel {taps}")
    return (shapes[0][0], *counts)


def _elementwise(meaning: Callable[..., Array], slope: Slope) -> Op:
    return Op(_same, slope, meaning)


def _sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))


def _normal_cdf(z: Array) -> Array:
    return np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2


def _normal_density(z: Any) -> Any:
    return (z * z * -0.5).apply("exp") * (2 * math.pi) ** -0.5


OPS: dict[str, Op] = {
    "add": Op(_broadcast, "sum", np.add),
    "sub": Op(_broadcast, "difference", np.subtract),
    "mul": Op(_broadcast, "product", np.multiply),
    "div": Op(_broadcast, "quotient", np.divide),
    "pow": _elementwise(np.power, lambda z, y: y.args[1] * z ** (y.args[1] - 1.0)),  # to a constant power
    "sin": _elementwise(np.sin, lambda z, y: z.apply("cos")),
    "cos": _elementwise(np.cos, lambda z, y: -z.apply("sin")),
    "tan": _elementwise(np.tan, lambda z, y: 1.0 + y * y),
    "sinh": _elementwise(np.sinh, lambda z, y: z.apply("cosh")),
    "cosh": _elementwise(np.cosh, lambda z, y: z.apply("sinh")),
    "tanh": _elementwise(np.tanh, lambda z, y: 1.0 - y * y),
    "exp": _elementwise(np.exp, lambda z, y: y),
    "log": _elementwise(np.log, lambda z, y: 1.0 / z),
    "sqrt": _elementwise(np.sqrt, lambda z, y: 0.5 / y),
    "abs": _elementwise(np.abs, lambda z, y: z.apply("step") - (-z).apply("step")),
    "step": _elementwise(lambda z: np.heaviside(z, 0.0), lambda z, y: 0.0),
    "relu": _elementwise(lambda z: np.maximum(z, 0), lambda z, y: z.apply("step")),
    "leaky_relu": _elementwise(
        lambda z, slope: np.where(z > 0, z, slope * z),
        lambda z, y: y.attrs[0] + (1 - y.attrs[0]) * z.apply("step"),
    ),
    "elu": _elementwise(
        lambda z, alpha: np.where(z > 0, z, alpha * np.expm1(z)),
        lambda z, y: z.apply("step") + (1.0 - z.apply("step")) * (y + y.attrs[0]),
    ),
    "sigmoid": _elementwise(_sigmoid, lambda z, y: y - y * y),
    "softplus": _elementwise(lambda z: np.logaddexp(0, z), lambda z, y: z.apply("sigmoid")),
    "silu": _elementwise(
        lambda z: z * _sigmoid(z), lambda z, y: z.apply("sigmoid") + y * (1.0 - z.apply("sigmoid"))
    ),
    "gelu": _elementwise(
        lambda z: z * _normal_cdf(z), lambda z, y: z.apply("normal_cdf") + z * _normal_density(z)
    ),
    "normal_cdf": _elementwise(_normal_cdf, lambda z, y: _normal_density(z)),
    "linear": Op(_weighted, "weighted"),
    "matmul": Op(_weighted, "weighted"),  # `linear` without a bias
    "conv2d": Op(_convolved),
    "conv2d_no_bias": Op(_convolved),
    "max_pool2d": Op(_pooled),
    "avg_pool2d": Op(_pooled),
    "global_avg_pool2d": Op(lambda shapes: (_image(shapes)[0], 1, 1)),
    "flatten": Op(lambda _, size: (size,)),
    "batch_norm": Op(_same),
    "batch_norm_frozen": Op(_same),  # in evaluation mode
    "layer_norm": Op(_same),  # over the last axes
    "dropout": Op(_same),  # it takes as many of its mask's first values as it needs
    "column": Op(_column, "linear"),
    "rows": Op(_same, "linear"),  # a range of the batch
    "row_mean": Op(_column, "linear"),
    "beside": Op(lambda shapes: (sum(shape[0] for shape in shapes),)),  # joins columns
    "mean_square": Op(_scalar),
    "mse": Op(_scalar),
    "mae": Op(_scalar),
    "cross_entropy": Op(_scalar),
    **dict.fromkeys(CAPTURED_OPS, Op()),
}
# Ops whose value or slope jumps, so that rounding can tip an input to either side.
KINKED_OPS = frozenset(
    {"abs", "relu", "leaky_relu", "elu", "max_pool2d", "max_pool", "amax", "argmax", "maximum", "minimum"}
    | {"clamp", "hardtanh", "hardswish", "hardsigmoid", "floor", "sign", "equal", "greater", "greater_equal"}
)
