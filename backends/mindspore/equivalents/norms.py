"""Norm layers."""

from mindspore import Tensor, ops

from stepmark.backends.mindspore.equivalents.primitives import primitive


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
