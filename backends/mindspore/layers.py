"""A spec's layers and losses as mindspore.nn cells. Nearly every default here differs from PyTorch's."""

from collections.abc import Callable
from typing import Any

from mindspore import Parameter, Tensor, nn
from mindspore import ops as native

from stepmark.backends.mindspore import ops
from stepmark.backends.mindspore.equivalents import slicing
from stepmark.suite.spec import Spec
from stepmark.suite.spec.layers import Layer

_NORM_PARTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


class Apply(nn.Cell):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


class MaskedDropoutCell(nn.Dropout):
    mask: Tensor | None = None

    def construct(self, x: Tensor) -> Tensor:
        return x * self.mask[: len(x)] if self.mask is not None and self.training else super().construct(x)


def _conv2d(layer: Layer) -> nn.Cell:
    (top, left), channels = layer.padding, (layer.in_shape[0], layer.out_shape[0])
    window = (layer.kernel, layer.stride, "pad", (top, top, left, left), layer.dilation)
    return nn.Conv2d(*channels, *window, layer.groups, has_bias=layer.bias)


def _pool(kind: Any, layer: Layer, fill: float) -> nn.Cell:
    pool = kind(layer.kernel, layer.stride)
    margins = ((0, 0), (0, 0), *((size, size) for size in layer.padding))
    return pool if layer.padding == (0, 0) else Apply(lambda x: pool(slicing.pad(x, margins, fill)))


def _batch_norm(layer: Layer) -> nn.Cell:
    kind = nn.BatchNorm1d if len(layer.in_shape) == 1 else nn.BatchNorm2d
    return kind(layer.in_shape[0], eps=layer.eps, momentum=1 - layer.momentum)


LAYERS: dict[str, Callable[[Layer], nn.Cell]] = {
    "linear": lambda layer: nn.Dense(layer.in_shape[0], layer.out_shape[0], has_bias=layer.bias),
    "conv2d": _conv2d,
    "max_pool2d": lambda layer: _pool(nn.MaxPool2d, layer, -3e38),
    "avg_pool2d": lambda layer: _pool(nn.AvgPool2d, layer, 0),
    "global_avg_pool2d": lambda layer: Apply(lambda x: x.mean((2, 3), keep_dims=True)),
    "flatten": lambda layer: nn.Flatten(),
    "batch_norm": _batch_norm,
    "layer_norm": lambda layer: nn.LayerNorm(layer.in_shape, 1, 1, epsilon=layer.eps),
    "dropout": lambda layer: MaskedDropoutCell(p=layer.p),
    "residual": lambda layer: Apply(native.add),
    "relu": lambda layer: nn.ReLU(),
    "leaky_relu": lambda layer: nn.LeakyReLU(layer.slope),
    "tanh": lambda layer: ops.Tanh(),
    "sigmoid": lambda layer: nn.Sigmoid(),
    "gelu": lambda layer: nn.GELU(approximate=False),
    "silu": lambda layer: nn.SiLU(),
    "elu": lambda layer: nn.ELU() if layer.alpha == 1 else Apply(ops.elu(layer.alpha)),
    "softplus": lambda layer: Apply(native.Softplus()),
    "sin": lambda layer: Apply(native.sin),
}
LOSSES: dict[str, Callable[[], nn.Cell]] = {
    "mse": nn.MSELoss,
    "mae": nn.L1Loss,
    "cross_entropy": ops.CrossEntropy,
}


class NetworkCell(nn.Cell):
    """A spec's network, with its layers and tensors by their backend-neutral names."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.network = spec.network
        self.layers = {layer.name: LAYERS[layer.type](layer) for layer in spec.network}
        self.registered = nn.CellList(list(self.layers.values()))
        self.tensors: dict[str, Parameter] = {}
        for layer in spec.network:
            parts = _NORM_PARTS if layer.kind.normalises else {}
            for name in layer.parameters | layer.statistics:
                part = name.rpartition(".")[2]
                self.tensors[name] = getattr(self.layers[layer.name], parts.get(part, part))
        self.set_train()

    def construct(self, x: Tensor) -> Tensor:
        return self.network.forward(x, self.layers)

    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        return self.network.outputs(x, self.layers)
