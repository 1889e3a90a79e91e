"""One layer at a time, from the table of ops or as a mindspore.nn cell."""

from collections.abc import Callable, Mapping

import mindspore as ms
from mindspore import Parameter, Tensor

from stepmark.backends.mindspore import ops
from stepmark.backends.mindspore.layers import NetworkCell
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Arrays
from stepmark.suite.measure.layer_functions import RenderedLayers, input_names


def _parameters(call: LayerCall, names: list[str]) -> dict[str, Parameter]:
    return {
        name: Parameter(ops.constant(call.given[name]), name=name, requires_grad=name in call.wanted)
        for name in names
    }


def _results(call: LayerCall, forward: Callable[[], Tensor], given: Mapping[str, Tensor]) -> Arrays:
    if call.upstream is None:
        found = {"y": forward()}
    else:

        def weighted(upstream: Tensor) -> tuple[Tensor, Tensor]:
            y = forward()
            # The wrong shape is for the check to report.
            return (y * upstream if y.shape == upstream.shape else y).sum(), y

        wanted = tuple(given[name] for name in call.wanted)
        (_, y), gradients = ms.value_and_grad(weighted, None, wanted, has_aux=True)(Tensor(call.upstream))
        found = {"y": y} | {f"{n}.gradient": each for n, each in zip(call.wanted, gradients, strict=True)}
    found |= {name: given[name] for name in call.layer.statistics}
    return {name: ops.to_numpy(tensor) for name, tensor in found.items()}


def rendered_layer(layers: RenderedLayers, call: LayerCall) -> Arrays:
    given = _parameters(call, list(call.given))
    return _results(call, lambda: layers(call.layer, call.training, given), given)


def native_layer(network: NetworkCell, call: LayerCall) -> Arrays:
    """Uses the network's own cell, and leaves the call's weights and mask in it."""
    layer, cell = call.layer, network.layers[call.layer.name]
    given = _parameters(call, input_names(layer))
    for name in layer.parameters | layer.statistics:
        given[name] = network.tensors[name]
        ms.ops.assign(given[name], Tensor(call.given[name]))
    if layer.type == "dropout" and call.training:
        cell.mask = None if call.given["native_dropout"] else Tensor(call.given[f"{layer.name}.mask"])
    cell.set_train(call.training)
    found = _results(call, lambda: cell(*(given[name] for name in input_names(layer))), given)
    cell.set_train()
    return found
