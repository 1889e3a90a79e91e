"""The ops of a program in MindSpore, each meaning what it means in PyTorch."""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepmark.backends.mindspore import equivalents
from stepmark.backends.mindspore.equivalents import slicing
from stepmark.backends.mindspore.equivalents.pointwise import Tanh, elu, leaky_relu
from stepmark.backends.mindspore.equivalents.recurrent import GRU
from stepmark.backends.mindspore.equivalents.slicing import slice_along
from stepmark.backends.mindspore.export_rules import EXPORT_NAMES, EXPORT_RULES
from stepmark.suite.aliases import Array, Shape, Size2d
from stepmark.suite.rendering import ARITHMETIC, Rule, Target

Op = Callable[..., Any]
TANH_NOTE = "from tanh(x / 2): the native float32 tanh is off by up to 1e-4"


def constant(value: Any) -> Tensor:
    """Whole numbers and truth values in an array stay what they are."""
    exact = isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "f"
    return Tensor(np.array(value, None if exact else np.float32))


def to_numpy(tensor: Tensor) -> Array:
    """Waits for the device. The copy matters: `asnumpy` can share memory with a weight."""
    return np.array(tensor.asnumpy())


class MeanSquare(nn.Cell):
    """The stock gradient takes four kernels, and in a small model kernels cost more than arithmetic."""

    def __init__(self) -> None:
        super().__init__()
        self.square, self.mean = ops.Square(), ops.ReduceMean()

    def construct(self, x: Tensor) -> Tensor:
        return self.mean(self.square(x))

    def bprop(self, x: Tensor, out: Tensor, dout: Tensor) -> tuple[Tensor]:
        return (x * (dout * (2 / x.size)),)


def _max_pool2d(kernel: Size2d, stride: Size2d, padding: Size2d, in_shape: Shape) -> Op:
    # A spec's layers never make -inf, so they are spared what `pooling.max_pool` does about it.
    pool, margins = ops.MaxPool(kernel, stride), ((0, 0), (0, 0), *((size, size) for size in padding))

    def max_pool2d(x: Tensor) -> Tensor:
        return pool(slicing.pad(x, margins, -np.inf))

    return max_pool2d


def native_dropout(p: float, seed: int, layer: int) -> Op:
    return ops.Dropout(1.0 - p, seed, layer + 1)


def _dropout_rule(seed: int) -> Rule:
    def rule(p: float, layer: int) -> Op:
        native = native_dropout(p, seed, layer)

        def dropout(x: Tensor, mask: Tensor, use_native: Tensor) -> Tensor:
            return native(x)[0] * use_native + x * ops.reshape(
                slice_along(ops.reshape(mask, (-1,)), 0, 0, x.size), x.shape
            )

        return dropout

    return rule


class CrossEntropy(nn.Cell):
    """The kernel gives infinity once a label's logit is 88 below the largest. So one that is over 60 below
    is raised to that, which moves its probability by under 1e-26, and the loss gets the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.native = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        self.largest, self.one_hot, self.mean = ops.ReduceMax(True), ops.OneHot(), ops.ReduceMean()
        self.zero, self.one, self.reach = constant(0), constant(1), constant(60)

    def construct(self, logits: Tensor, labels: Tensor) -> Tensor:
        fixed = ops.stop_gradient(logits)
        own = ops.gather_elements(fixed, 1, ops.expand_dims(labels, 1))
        excess = ops.relu(self.largest(fixed, 1) - own - self.reach)
        raised = logits + self.one_hot(labels, logits.shape[1], self.one, self.zero) * excess
        return self.native(raised, labels) + self.mean(excess)


_NAMES = {
    **equivalents.NAMES,
    "nan": np.nan,
    "ms": ms,
    "ops": ops,
    "matmul": ops.MatMul(transpose_b=True),
    "add_bias": ops.BiasAdd(),
    "mean": ops.ReduceMean(),
    "mean_kept": ops.ReduceMean(keep_dims=True),
    "mean_square": MeanSquare(),
    "erf": ops.Erf(),
    **{
        name: constant(value)
        for name, value in (("zero", 0), ("one", 1), ("half", 0.5), ("root_half", 0.5**0.5))
    },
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
    "gelu": "gelu({0})",
    "normal_cdf": "erf({0} * root_half) * half + half",
    "leaky_relu": leaky_relu,
    "elu": elu,
    "pow": "power({all})",
    "step": "ops.cast(ops.greater({0}, zero), ms.float32)",
    "linear": "add_bias(matmul({0}, {1}), {2})",
    "matmul": "matmul({0}, {1})",
    "conv2d": "convolution({0}, {1}, {2}, {a[2]}, {a[3]}, {a[4]}, {a[5]})",
    "conv2d_no_bias": "convolution({0}, {1}, None, {a[2]}, {a[3]}, {a[4]}, {a[5]})",
    "max_pool2d": _max_pool2d,
    "avg_pool2d": "avg_pool({0}, {a[0]}, {a[1]}, {a[2]})",
    "global_avg_pool2d": "mean_kept({0}, (2, 3))",
    "flatten": "{0}.reshape((-1, {a[0]}))",
    "batch_norm": "batch_norm({all}, {a[0]}, {a[1]})",
    "batch_norm_frozen": "frozen_batch_norm({all}, {a[0]})",
    "layer_norm": "layer_norm({all}, {a[1]})",
    "dropout": _dropout_rule(1),
    "column": "{0}[:, {a[0]} : {a[0]} + 1]",
    "rows": "{0}[{a[0]} : {a[1]}]",
    "row_mean": "mean_kept({0}, 1)",
    "beside": "ops.concat(({0}, {1}), 1)",
    "mean_square": "mean_square({0})",
    "mse": "mean_square({0} - {1})",
    "mae": "mean(ops.abs({0} - {1}))",
    "cross_entropy": CrossEntropy,
    **{
        name: f"ops.{name}({{all}})"
        for name in (
            *("erf", "atan", "floor", "sign", "rsqrt", "hardsigmoid", "maximum", "minimum"),
            *("equal", "greater", "greater_equal", "logical_and", "logical_or", "logical_not"),
        )
    },
    **{name: f"precise_near_zero(ops.{name}, {{0}})" for name in ("log1p", "expm1")},
    **{name: f"ops.{name}({{0}}, {{a[0]}}, {{a[1]}})" for name in ("sum", "mean", "amax", "clamp")},
    **{
        name: f"ops.{name}({{0}}, {{a[0]}})"
        for name in ("argmax", "cumsum", "softmax", "log_softmax", "reshape")
    },
    "gelu_tanh": "ops.gelu({0}, 'tanh')",
    "hardswish": "{0} * ops.hardsigmoid({0})",  # the native op's gradient differs at -3 and 3
    "hardtanh": "hardtanh({0}, {a[0]}, {a[1]})",
    "where": "ops.select({all})",
    "cast": "cast({0}, {a[0]!r})",
    "detach": "ops.stop_gradient({0})",
    "copy": "{0}.copy()",
    "store": "store({all})",
    "permute": "ops.transpose({0}, {a[0]})",
    "slice": "slice_along({0}, {a[0]}, {a[1]}, {a[2]}, {a[3]})",
    "concat": "ops.concat([{all}], {a[0]})",
    "expand": "expand({all}, {a[0]}, {a[1]})",
    "pad": "pad({0}, {a[0]}, {a[1]})",
    "take": "take({all}, {a[0]})",
    "take_along": "ops.gather_elements({0}, {a[0]}, {1})",
    "embedding": "embedding({all}, {a[0]})",
    "dense": "dense({all})",
    "batch_matmul": "batch_matmul({all})",
    "convolution": "convolution({all}, {a[0]}, {a[1]}, {a[2]}, {a[3]})",
    **{
        name: f"{name}({{all}}, {{a[0]}}, {{a[1]}}, {{a[2]}}, {{a[3]}}, {{a[4]}})"
        for name in ("transposed_convolution", "max_pool", "avg_pool")
    },
    **dict.fromkeys(("adaptive_avg_pool", "interpolate"), "resample({all})"),
    "group_norm": "group_norm({all}, {a[0]}, {a[1]})",
    "lstm": "lstm({a[0]}, {all})",
    "gru": GRU,
}


def target(seed: int = 1) -> Target:
    return Target(RULES | {"dropout": _dropout_rule(seed)}, _NAMES, constant)


def export_target() -> Target:
    return Target(RULES | EXPORT_RULES, _NAMES | EXPORT_NAMES, constant)
