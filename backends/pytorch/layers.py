"""A spec's layers and losses as torch.nn modules, and any one layer on its own."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from stepmark.backends.pytorch import ops
from stepmark.backends.pytorch.graphs import Tensors
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.layer_functions import RenderedLayers, input_names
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


def _native(layer: Layer, training: bool, given: Tensors) -> Tensor:
    with torch.device("meta"):
        module = LAYERS[layer.type](layer).train(training)
    if layer.type == "dropout" and training and not given["native_dropout"]:
        module.mask = given[f"{layer.name}.mask"]
    weights = {name.rpartition(".")[2]: given[name] for name in layer.parameters | layer.statistics}
    return functional_call(module, weights, tuple(given[name] for name in input_names(layer)))


class OneLayer:
    """Computes a layer as a torch.nn module if `native`, and otherwise from the table of ops."""

    def __init__(
        self,
        native: bool,
        device: torch.device | str,
        precision: torch.dtype = torch.float32,
        channels_last: bool = False,
    ) -> None:
        self._device, self._precision, self._channels_last = device, precision, channels_last
        self.forward: Callable[[Layer, bool, Tensors], Tensor] = (
            _native if native else RenderedLayers(ops.target(device, precision))
        )

    def tensor(self, array: Array) -> Tensor:
        precision = self._precision if array.dtype.kind == "f" else None
        return torch.tensor(array, dtype=precision, device=self._device)

    def __call__(self, call: LayerCall) -> Arrays:
        given = {name: self.tensor(array) for name, array in call.given.items()}
        for name in input_names(call.layer):
            if self._channels_last and given[name].ndim == 4:
                given[name] = given[name].contiguous(memory_format=torch.channels_last)
        wanted = [given[name].requires_grad_() for name in call.wanted]
        y = self.forward(call.layer, call.training, given)
        found = {"y": y}
        if call.upstream is not None:
            gradients = (
                torch.autograd.grad(y, wanted, self.tensor(call.upstream), materialize_grads=True)
                if y.requires_grad
                else map(torch.zeros_like, wanted)
            )
            found |= {f"{name}.gradient": each for name, each in zip(call.wanted, gradients, strict=True)}
        found |= {name: given[name] for name in call.layer.statistics}
        return {name: tensor.detach().cpu().numpy() for name, tensor in found.items()}
