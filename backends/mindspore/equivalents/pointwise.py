"""Activations, and other functions of one value at a time."""

from collections.abc import Callable

import mindspore as ms
from mindspore import Tensor, nn, ops
from mindspore.ops.operations._grad_ops import TanhGrad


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
