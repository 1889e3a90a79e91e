"""The [model] table as layers with their sizes worked out."""

from collections.abc import Sequence
from math import prod
from typing import Any

from stepmark.suite.aliases import Interval, Shape
from stepmark.suite.errors import InputError, at
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.schema import MAX_LAYERS, Choice, ModelTable
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import Distribution, Network

MAX_PARAMETERS = 100_000_000
_ON_IMAGES = ("conv2d", "max_pool2d", "avg_pool2d", "global_avg_pool2d")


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
        layers = _layers(_mlp(table.mlp, table.activation, in_shape), in_shape, "model.mlp", "")
    elif table.activation:
        raise InputError("model.activation: goes with mlp; with layers, list each activation as a layer")
    else:
        layers = _layers(table.model_dump(exclude_none=True)["layers"], in_shape, "model.layers", "")
    with at("model.init"):
        init = distribution(table.init)
    with at("model.bias_init"):
        usual = init if init.kind == "default" else Distribution("zeros")
        built = Network(layers, init, distribution(table.bias_init) if table.bias_init else usual)
    if sum(1 for _ in built) > MAX_LAYERS:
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


def _layers(tables: list[dict[str, Any]], shape: Shape, key: str, prefix: str) -> tuple[Layer, ...]:
    layers = []
    for number, table in enumerate(tables, 1):
        position, place = f"{prefix}{number}", f"{key}[{number}]"
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in table.items()
        }
        if "kernel" in settings:
            settings.setdefault("stride", settings["kernel"])
        if "layers" in settings:
            settings["layers"] = _layers(table["layers"], shape, f"{place}.layers", f"{position}.")
        with at(f"{place} ({table['type']})"):
            out_shape = _out_shape(shape, **settings)
        settings.pop("out", None)
        layers.append(Layer(position=position, in_shape=shape, out_shape=out_shape, **settings))
        shape = out_shape
    return tuple(layers)


def _out_shape(shape: Shape, type: str, out: int = 0, groups: int = 1, **settings: Any) -> Shape:
    if type in _ON_IMAGES and len(shape) != 3:
        raise InputError(f"needs images [channels, height, width], but gets {list(shape)}")
    if type == "linear" and len(shape) != 1:
        raise InputError(f"gets the shape {list(shape)}; put a flatten layer before it")
    if type == "residual" and (inner := settings["layers"][-1].out_shape) != shape:
        raise InputError(f"its layers turn {list(shape)} into {list(inner)}, so the two can't be added")
    if shape[0] % groups or out % groups:
        raise InputError(f"groups = {groups} must divide both the {shape[0]} input and {out} output channels")
    if "kernel" not in settings:
        return {"linear": (out,), "flatten": (prod(shape),), "global_avg_pool2d": (shape[0], 1, 1)}.get(
            type, shape
        )
    sizes = []
    window = (settings["kernel"], settings["stride"], settings["padding"], settings.get("dilation", (1, 1)))
    for size, kernel, stride, padding, dilation in zip(shape[1:], *window, strict=True):
        reach = dilation * (kernel - 1) + 1
        if reach > size + 2 * padding:
            raise InputError(f"its kernel spans {reach}, but its input is only {shape[1]}×{shape[2]}")
        if type != "conv2d" and 2 * padding > kernel:
            raise InputError(f"padding {padding} is more than half of the kernel {kernel}")
        sizes.append((size + 2 * padding - reach) // stride + 1)
    return (out or shape[0], *sizes)
