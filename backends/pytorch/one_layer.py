"""One layer at a time, from the table of ops or as a torch.nn module."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.func import functional_call

from stepmark.backends.pytorch import ops
from stepmark.backends.pytorch.graphs import Tensors
from stepmark.backends.pytorch.layers import LAYERS
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.layer_functions import RenderedLayers, input_names
from stepmark.suite.spec.layers import Layer


def _native(layer: Layer, training: bool, given: Tensors) -> Tensor:
    with torch.device("meta"):
        module = LAYERS[layer.type](layer).train(training)
    if layer.type == "dropout" and training and not given["native_dropout"]:
        module.mask = given[f"{layer.name}.mask"]
    weights = {name.rpartition(".")[2]: given[name] for name in layer.parameters | layer.statistics}
    return functional_call(module, weights, tuple(given[name] for name in input_names(layer)))


class OneLayer:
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
