"""The [model] table as layers with their sizes worked out."""

from collections.abc import Sequence
from math import prod
from typing import Any

from stepmark.suite.aliases import Interval, Shape
from stepmark.suite.errors import InputError, at
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.schema import MAX_LAYERS, Choice, ModelTable
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import INPUT, Distribution, Network

MAX_PARAMETERS = 100_000_000


def interval(bounds: Sequence[str], scope: Scope) -> Interval:
    low, high = map(scope.number, bounds)
    if not low < high:
        raise InputError(f"the range [{low:g}, {high:g}] is empty; give the lower end first")
    return low, high


def distribution(table: Choice) -> Distribution:
    ((kind, value),) = table.model_dump(exclude_unset=True).items()
    if kind == "name":
        return Distribution(value)
    return (
        Distribution(kind, bounds=interval(value, Scope()))
        if isinstance(value, list)
        else Distribution(kind, value)
    )


def network(table: ModelTable, in_shape: Shape) -> Network:
    if (table.mlp is None) == (table.layers is None):
        raise InputError("model: give either mlp or layers")
    if table.mlp:
        layers = _layers(_mlp(table.mlp, table.activation, in_shape), INPUT, in_shape, "model.mlp")
    elif table.activation:
        raise InputError("model.activation: goes with mlp; with layers, list each activation as a layer")
    else:
        layers = _layers(table.model_dump(exclude_none=True)["layers"], INPUT, in_shape, "model.layers")
    with at("model.init"):
        init = distribution(table.init)
    with at("model.bias_init"):
        usual = init if init.kind == "default" else Distribution("zeros")
        built = Network(layers, init, distribution(table.bias_init) if table.bias_init else usual)
    if len(layers) > MAX_LAYERS:
        raise InputError(f"model: has more than {MAX_LAYERS:,} layers, which is the limit")
    if not 0 < built.size <= MAX_PARAMETERS:
        raise InputError(f"model: has {built.size:,} parameters; it needs from 1 to {MAX_PARAMETERS:,}")
    return built


def _mlp(sizes: list[int], activation: str | None, in_shape: Shape) -> list[dict[str, Any]]:
    if sizes[0] != prod(in_shape):
        raise InputError(f"model.mlp: starts with {sizes[0]} inputs, but the data has {prod(in_shape)}")
    if len(sizes) > 2 and not activation:
        raise InputError("model.activation: missing; an mlp with hidden layers needs one, such as 'tanh'")
    layers: list[dict[str, Any]] = [{"type": "flatten"}] if len(in_shape) > 1 else []
    for size in sizes[1:]:
        layers += [{"type": "linear", "out": size}, {"type": activation}]
    return layers[:-1]


def _layers(
    tables: list[dict[str, Any]], source: str, shape: Shape, key: str, prefix: str = ""
) -> tuple[Layer, ...]:
    """A chain that starts at `source`. A residual block's layers come before the layer that adds them on."""
    layers: list[Layer] = []
    for number, table in enumerate(tables, 1):
        position, place = f"{prefix}{number}", f"{key}[{number}]"
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in table.items()
        }
        if "kernel" in settings:
            settings.setdefault("stride", settings["kernel"])
        inputs = {source: shape}
        if settings.pop("layers", None):
            layers += _layers(table["layers"], source, shape, f"{place}.layers", f"{position}.")
            inputs[layers[-1].name] = layers[-1].out_shape
        layers.append(
            Layer(position=position, inputs=tuple(inputs), in_shapes=tuple(inputs.values()), **settings)
        )
        with at(f"{place} ({table['type']})"):
            source, shape = layers[-1].name, layers[-1].out_shape
    return tuple(layers)
