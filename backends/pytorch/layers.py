"""A spec's layers and losses as torch.nn modules."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from stepmark.suite.spec import Spec
from stepmark.suite.spec.layers import Layer


class Sin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(x)


class Sum(nn.Module):
    def forward(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other


class MaskedDropout(nn.Dropout):
    mask: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mask[: len(x)] if self.mask is not None and self.training else super().forward(x)


class SpeltOutLayerNorm(nn.LayerNorm):
    """The native kernel's third derivative is wrong, and training on u_xx needs it."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + self.eps).rsqrt() * self.weight + self.bias


def _conv2d(layer: Layer) -> nn.Module:
    window = (layer.kernel, layer.stride, layer.padding, layer.dilation)
    return nn.Conv2d(layer.in_shape[0], layer.out_shape[0], *window, layer.groups, layer.bias)


def _batch_norm(layer: Layer) -> nn.Module:
    kind = nn.BatchNorm1d if len(layer.in_shape) == 1 else nn.BatchNorm2d
    return kind(layer.in_shape[0], layer.eps, layer.momentum)


LAYERS: dict[str, Callable[[Layer], nn.Module]] = {
    "linear": lambda layer: nn.Linear(layer.in_shape[0], layer.out_shape[0], layer.bias),
    "conv2d": _conv2d,
    "max_pool2d": lambda layer: nn.MaxPool2d(layer.kernel, layer.stride, layer.padding),
    "avg_pool2d": lambda layer: nn.AvgPool2d(layer.kernel, layer.stride, layer.padding),
    "global_avg_pool2d": lambda layer: nn.AdaptiveAvgPool2d(1),
    "flatten": lambda layer: nn.Flatten(),
    "batch_norm": _batch_norm,
    "layer_norm": lambda layer: nn.LayerNorm(layer.in_shape, layer.eps),
    "dropout": lambda layer: MaskedDropout(layer.p),
    "residual": lambda layer: Sum(),
    "relu": lambda layer: nn.ReLU(),
    "leaky_relu": lambda layer: nn.LeakyReLU(layer.slope),
    "tanh": lambda layer: nn.Tanh(),
    "sigmoid": lambda layer: nn.Sigmoid(),
    "gelu": lambda layer: nn.GELU(),
    "silu": lambda layer: nn.SiLU(),
    "elu": lambda layer: nn.ELU(layer.alpha),
    "softplus": lambda layer: nn.Softplus(),
    "sin": lambda layer: Sin(),
}
LOSSES: dict[str, Callable[[], nn.Module]] = {
    "mse": nn.MSELoss,
    "mae": nn.L1Loss,
    "cross_entropy": nn.CrossEntropyLoss,
}


def criterion(spec: Spec) -> Callable[[Tensor, Tensor], Tensor]:
    loss = LOSSES[spec.loss]()
    return loss if spec.class_axis == 1 else lambda output, y: loss(output.movedim(spec.class_axis, 1), y)


class NetworkModule(nn.Module):
    """A spec's network, with its layers and tensors by their backend-neutral names."""

    def __init__(self, spec: Spec, device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network = spec.network
        self.layers: dict[str, nn.Module] = {}
        for layer in spec.network:
            spelt_out = layer.type == "layer_norm" and spec.equation
            module = SpeltOutLayerNorm(layer.in_shape, layer.eps) if spelt_out else LAYERS[layer.type](layer)
            self.layers[layer.name] = module
        self.registered = nn.ModuleList(self.layers.values()).to(device, dtype)
        self.weights = {name: self._tensor(name) for name in spec.network.parameters}
        self.tensors = self.weights | {name: self._tensor(name) for name in spec.network.statistics}

    def _tensor(self, name: str) -> Tensor:
        layer, _, part = name.rpartition(".")
        return getattr(self.layers[layer], part)

    def set_masks(self, masks: Mapping[str, Tensor] | None) -> None:
        for layer in self.network.of_type("dropout"):
            self.layers[layer.name].mask = masks and masks[layer.name]

    def forward(self, x: Tensor) -> Tensor:
        return self.network.forward(x, self.layers)

    def outputs(self, x: Tensor) -> dict[str, Tensor]:
        return self.network.outputs(x, self.layers)
