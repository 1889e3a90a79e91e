"""The [model] table as layers with their sizes worked out, or as a captured module."""

import os
import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from stepmark.suite.aliases import Array, Interval, Shape
from stepmark.suite.errors import InputError, at
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.schema import MAX_LAYERS, Choice, ModelTable
from stepmark.suite.loading.spec_files import LAYER_KEYS, MODULE_KEYS
from stepmark.suite.spec.captured import CapturedNetwork, ModuleSource
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import INPUT, Distribution, Network

MAX_PARAMETERS = 100_000_000
MAX_MODULE_PARAMETERS = 1_000_000_000
MAX_MODULE_LAYERS = 20_000
_NAMES = r"[^\W\d]\w*(\.\w+)*"
# It takes PyTorch, which nothing here may import.
Capture = Callable[[ModuleSource], CapturedNetwork]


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


def check_keys(table: ModelTable) -> None:
    if table.pytorch is not None:
        for key in sorted(table.model_fields_set & set(LAYER_KEYS)):
            raise InputError(f"model.{key}: has no meaning beside `pytorch`, whose module is the whole model")
        return
    for key in sorted(table.model_fields_set & set(MODULE_KEYS[1:])):
        raise InputError(f"model.{key}: goes with `pytorch`")
    if (table.mlp is None) == (table.layers is None):
        raise InputError("model: give either mlp or layers, or name a module with pytorch")


def remembering(capture: Capture) -> Capture:
    """Captures a module once, however many variants of a spec have it."""
    known: dict[object, CapturedNetwork] = {}

    def once(source: ModuleSource) -> CapturedNetwork:
        x = source.example
        key = (source.target, repr(source.args), source.weights, source.pickled, x.shape, x.tobytes())
        if key not in known:
            known[key] = capture(source)
        return known[key]

    return once


def module(table: ModelTable, example: Array, capture: Capture, pickled: bytes | None) -> Network:
    target = named = str(table.pytorch)
    if pickled and table.args:
        raise InputError(
            "model.args: the module is built already; to pass arguments, name it as FILE.py:NAME"
        )
    if not pickled:
        if not re.fullmatch(rf"(.+\.py|{_NAMES}):{_NAMES}", target):
            raise InputError(f"model.pytorch: write FILE.py:NAME or package.module:NAME, not {target!r}")
        target = os.path.abspath(target) if ".py:" in target else target
    if table.weights is not None and not os.path.isfile(table.weights):
        raise InputError(f"model.weights: {table.weights}: no such file")
    weights = table.weights and os.path.abspath(table.weights)
    with at(f"model.pytorch: {named}"):
        built = capture(ModuleSource(target, os.getcwd(), example, table.args, weights, pickled))
    return _within(built, MAX_MODULE_LAYERS, MAX_MODULE_PARAMETERS)


def network(table: ModelTable, in_shape: Shape) -> Network:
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
    return _within(built, MAX_LAYERS, MAX_PARAMETERS)


def _within(built: Network, layers: int, parameters: int) -> Network:
    if len(built.layers) > layers:
        raise InputError(f"model: has more than {layers:,} layers, which is the limit")
    if not 0 < built.size <= parameters:
        raise InputError(f"model: has {built.size:,} parameters; it needs from 1 to {parameters:,}")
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
