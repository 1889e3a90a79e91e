"""The ops of a program in MindSpore, each meaning what it means in PyTorch."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.ops.operations._grad_ops import TanhGrad

from stepmark.suite.aliases import Array, Shape, Size2d
from stepmark.suite.rendering import ARITHMETIC, Rule, Target

Op = Callable[..., Any]
TANH_NOTE = "from tanh(x / 2): the native float32 tanh is off by up to 1e-4"


def constant(value: Any) -> Tensor:
    return Tensor(np.array(value, np.float32))


def to_numpy(tensor: Tensor) -> Array:
    """Waits for the device. The copy matters: `asnumpy` can share memory with a weight."""
    return np.array(tensor.asnumpy())


class Tanh(nn.Cell):
    """The doubling formula squares the native kernel's error away."""

    def __init__(self) -> None:
        super().__init__()
        self.tanh, self.tanh_grad, self.half = ops.Tanh(), TanhGrad(), constant(0.5)
        self.divide = ops.RealDiv()

    def construct(self, x: Tensor) -> Tensor:
        t = self.tanh(x * self.half)
        return self.divide(t, t * t * self.half + self.half)

    def bprop(self, x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (self.tanh_grad(out, dout),)


class MeanSquare(nn.Cell):
    """The stock gradient takes four kernels, and in a small model kernels cost more than arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.square, self.mean = ops.Square(), ops.ReduceMean()

    def construct(self, x: Tensor) -> Tensor:
        return self.mean(self.square(x))

    def bprop(self, x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (x * (dout * (2 / x.size)),)


def _padding(padding: Size2d) -> Op:
    return ops.Pad(((0, 0), (0, 0), (padding[0], padding[0]), (padding[1], padding[1])))


def padded(pool: Op, padding: Size2d, in_shape: Shape, fill: float) -> Op:
    """The pools have no padding of their own that counts as PyTorch's does, or that exports."""
    if padding == (0, 0):
        return pool
    pad, margins = _padding(padding), [(size, size) for size in padding]
    border = constant(np.pad(np.zeros(in_shape[1:]), margins, constant_values=fill)[None, None])

    def padded_pool(x: Tensor) -> Tensor:
        return pool(pad(x) + border)

    return padded_pool


def _conv2d(out: int, kernel: Size2d, stride: Size2d, padding: Size2d, dilation: Size2d, groups: int) -> Op:
    # The exporter mixes up the sides where height and width are padded differently.
    own = padding[0] if padding[0] == padding[1] else 0
    conv = ops.Conv2D(out, kernel, pad_mode="pad", pad=own, stride=stride, dilation=dilation, group=groups)
    if padding[0] == padding[1]:
        return conv
    pad = _padding(padding)

    def padded_conv(x: Tensor, weight: Tensor) -> Tensor:
        return conv(pad(x), weight)

    return padded_conv


def _conv2d_with_bias(*attrs: Any) -> Op:
    conv, add_bias = _conv2d(*attrs), ops.BiasAdd()

    def conv2d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return add_bias(conv(x, weight), bias)

    return conv2d


def _batch_norm(eps: float, momentum: float, rank: int) -> Op:
    normalise = ops.BatchNorm(is_training=True, epsilon=eps, momentum=momentum)

    def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return normalise(x, weight, bias, mean, variance)[0]

    return batch_norm


def _frozen_batch_norm(eps: float, momentum: float, rank: int) -> Op:
    # Spelt out, since the exporter bakes the batch size into the native op.
    shape, floor = (1, -1) + (1,) * (rank - 1), constant(eps)

    def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return (x - mean.reshape(shape)) * (weight / ops.sqrt(variance + floor)).reshape(
            shape
        ) + bias.reshape(shape)

    return batch_norm


def _layer_norm(shape: Shape, eps: float) -> Op:
    # Spelt out, so that one form serves for training and for export.
    axes, floor, mean = tuple(range(1, len(shape) + 1)), constant(eps), ops.ReduceMean(keep_dims=True)

    def normalise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centred = x - mean(x, axes)
        return centred / ops.sqrt(mean(centred * centred, axes) + floor) * weight + bias

    return normalise


def native_dropout(p: float, seed: int, layer: int) -> Op:
    return ops.Dropout(1.0 - p, seed, layer + 1)


def _dropout_rule(seed: int) -> Rule:
    def rule(p: float, layer: int) -> Op:
        native = native_dropout(p, seed, layer)

        def dropout(x: Tensor, mask: Tensor, use_native: Tensor) -> Tensor:
            return native(x)[0] * use_native + x * mask[: x.shape[0]]

        return dropout

    return rule


def _leaky_relu(slope: float) -> Op:
    relu, below = ops.ReLU(), constant(slope)

    def leaky_relu(x: Tensor) -> Tensor:
        above = relu(x)
        return above + (x - above) * below

    return leaky_relu


def elu(alpha: float) -> Op:
    # The native op takes no alpha but 1, and does not export.
    relu, scale, one = ops.ReLU(), constant(alpha), constant(1)

    def apply(x: Tensor) -> Tensor:
        above = relu(x)
        return above + (ops.exp(x - above) - one) * scale

    return apply


def _cross_entropy() -> Op:
    return nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")


_NAMES = {
    "ms": ms,
    "ops": ops,
    "matmul": ops.MatMul(transpose_b=True),
    "add_bias": ops.BiasAdd(),
    "mean": ops.ReduceMean(),
    "mean_kept": ops.ReduceMean(keep_dims=True),
    "mean_square": MeanSquare(),
    "erf": ops.Erf(),
    **{name: constant(value) for name, value in (("zero", 0), ("half", 0.5), ("root_half", 0.5**0.5))},
}
RULES: dict[str, Rule] = {
    **ARITHMETIC,
    **{
        name: f"ops.{name}({{0}})"
        for name in ("sin", "cos", "tan", "sinh", "cosh", "exp", "log", "sqrt", "abs")
    },
    "tanh": Tanh,
    "relu": ops.ReLU,
    "sigmoid": ops.Sigmoid,
    "softplus": ops.Softplus,
    "silu": "{0} * ops.sigmoid({0})",
    "gelu": "{0} * (erf({0} * root_half) * half + half)",
    "normal_cdf": "erf({0} * root_half) * half + half",
    "leaky_relu": _leaky_relu,
    "elu": elu,
    "pow": ops.Pow,
    "step": "ops.cast(ops.greater({0}, zero), ms.float32)",
    "linear": "add_bias(matmul({0}, {1}), {2})",
    "matmul": "matmul({0}, {1})",
    "conv2d": _conv2d_with_bias,
    "conv2d_no_bias": _conv2d,
    "max_pool2d": lambda kernel, stride, pad, shape: padded(ops.MaxPool(kernel, stride), pad, shape, -3e38),
    "avg_pool2d": lambda kernel, stride, pad, shape: padded(ops.AvgPool(kernel, stride), pad, shape, 0),
    "global_avg_pool2d": "mean_kept({0}, (2, 3))",
    "flatten": "{0}.reshape((-1, {a[0]}))",
    "batch_norm": _batch_norm,
    "batch_norm_frozen": _frozen_batch_norm,
    "layer_norm": _layer_norm,
    "dropout": _dropout_rule(1),
    "column": "{0}[:, {a[0]} : {a[0]} + 1]",
    "rows": "{0}[{a[0]} : {a[1]}]",
    "row_mean": "mean_kept({0}, 1)",
    "beside": "ops.concat(({0}, {1}), 1)",
    "by_channel": "{0}.reshape((1, -1, 1, 1))",
    "mean_square": "mean_square({0})",
    "mse": "mean_square({0} - {1})",
    "mae": "mean(ops.abs({0} - {1}))",
    "cross_entropy": _cross_entropy,
}
# The exporter has no Erf, so Floor, which no program uses, is written and then renamed.
STAND_INS = {"Floor": "Erf"}
EXPORT_RULES: dict[str, Rule] = {
    "tanh": ops.Tanh,
    "tan": "ops.sin({0}) / ops.cos({0})",
    "sinh": "(ops.exp({0}) - ops.exp(-{0})) * half",
    "cosh": "(ops.exp({0}) + ops.exp(-{0})) * half",
    "div": ops.RealDiv,
}


def target(seed: int = 1) -> Target:
    return Target(RULES | {"dropout": _dropout_rule(seed)}, _NAMES, constant)


def export_target() -> Target:
    return Target(RULES | EXPORT_RULES, _NAMES | {"erf": ops.Floor()}, constant)
