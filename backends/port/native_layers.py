"""The mindspore.nn layers that compute and differentiate what a captured op does, ties included.

Every argument whose default is not PyTorch's is spelt out. ReLU6, HSwish and LeakyReLU are missing on
purpose, since they have other gradients at their corners.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stepmark.backends.port.text.identifiers import Place
from stepmark.backends.port.text.marked_settings import marked, setting, size, sizes
from stepmark.suite.aliases import Shape
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import CapturedLayer, Operand, Weight


@dataclass(frozen=True)
class NativeLayer:
    code: str
    weights: Mapping[Place, Weight] = field(default_factory=dict)


def _native(name: str, *arguments: str, parts: Mapping[str, Operand] = {}) -> NativeLayer | None:
    """None where a weight is computed, as under weight normalisation."""
    weights: dict[Place, Weight] = {}
    for part, operand in parts.items():
        if isinstance(operand, Weight):
            weights[tuple(part.split("."))] = operand
        elif operand is not None:
            return None
    return NativeLayer(f"nn.{name}({', '.join(arguments)})", weights)


def _keyword(name: str, value: Any) -> str:
    return f"{name}={setting(name, value)}"


def _window(name: str, values: Shape) -> str:
    return _keyword(name, values[0] if len(set(values)) == 1 else tuple(values))


def _channels(inputs: int, outputs: int) -> tuple[str, str]:
    return size("in_channels", inputs), size("out_channels", outputs)


def _dense(layer: CapturedLayer) -> NativeLayer | None:
    _, weight, bias = layer.operands
    if not isinstance(weight, Weight) or len(weight.shape) != 2:
        return None
    has_bias = [] if bias else ["has_bias=False"]
    return _native(
        "Dense", *_channels(*weight.shape[::-1]), *has_bias, parts={"weight": weight, "bias": bias}
    )


def _convolution(layer: CapturedLayer) -> NativeLayer | None:
    _, weight, bias = layer.operands
    if not isinstance(weight, Weight):
        return None
    first, second, *kernel = weight.shape
    if transposed := layer.type == "transposed_convolution":
        stride, padding, output_padding, groups, dilation = layer.attrs
        if any(output_padding):  # MindSpore fills it with zeros
            return None
    else:
        stride, padding, dilation, groups = layer.attrs
    if len(kernel) == 3 and (groups > 1 or max(dilation) > 1):
        return None
    sides = tuple(margin for margin in padding for _ in range(2))
    return _native(
        f"Conv{len(kernel)}d{'Transpose' if transposed else ''}",
        *(_channels(first, second * groups) if transposed else _channels(second * groups, first)),
        *(_window("kernel_size", tuple(kernel)), _window("stride", stride)),
        *("pad_mode='pad'", _window("padding", sides), _window("dilation", dilation)),
        *(f"group={size('groups', groups)}", f"has_bias={bias is not None}"),
        parts={"weight": weight, "bias": bias},
    )


def _is_all(operand: Operand, value: float) -> bool:
    return operand is None or (isinstance(operand, Constant) and bool((operand.values == value).all()))


def _batch_norm(layer: CapturedLayer) -> NativeLayer | None:
    _, weight, bias, mean, variance = layer.operands
    eps, momentum, *_ = layer.attrs
    affine = not (_is_all(weight, 1) and _is_all(bias, 0))
    parts = {"moving_mean": mean, "moving_variance": variance}
    parts |= {"gamma": weight, "beta": bias} if affine else {}
    if None in parts.values():
        return None
    inner = "bn2d." if len(layer.shape) == 5 else ""
    frozen = layer.type == "batch_norm_frozen"
    return _native(
        f"BatchNorm{max(len(layer.shape) - 2, 1)}d",
        *(size("out_channels", layer.shape[1]), _keyword("eps", eps)),
        "use_batch_statistics=False" if frozen else _keyword("momentum", round(1.0 - momentum, 15)),
        *([] if affine else ["affine=False"]),
        parts={inner + part: operand for part, operand in parts.items()},
    )


def _layer_norm(layer: CapturedLayer) -> NativeLayer | None:
    (_, weight, bias), (shape, eps) = layer.operands, layer.attrs
    if weight is None or bias is None:
        return None
    first = len(layer.shape) - len(shape)
    axes = [f"begin_norm_axis={first}", f"begin_params_axis={first}"] if len(shape) > 1 else []
    arguments = (sizes("channels", shape), *axes, _keyword("epsilon", eps))
    return _native("LayerNorm", *arguments, parts={"gamma": weight, "beta": bias})


def _group_norm(layer: CapturedLayer) -> NativeLayer | None:
    (_, weight, bias), (groups, eps) = layer.operands, layer.attrs
    if (weight is None) != (bias is None) or len(layer.shape) < 3:
        return None
    arguments = (size("groups", groups), size("out_channels", layer.shape[1]), _keyword("eps", eps))
    affine = [] if weight else ["affine=False"]
    return _native("GroupNorm", *arguments, *affine, parts={"gamma": weight, "beta": bias})


def _embedding(layer: CapturedLayer) -> NativeLayer | None:
    table = layer.operands[1]
    if not isinstance(table, Weight) or layer.attrs[0] is not None:  # MindSpore trains the padding's row
        return None
    arguments = size("vocab_size", table.shape[0]), size("channels", table.shape[1])
    return _native("Embedding", *arguments, parts={"embedding_table": table})


def _pool(layer: CapturedLayer) -> NativeLayer | None:
    kernel, stride, padding, *rest = layer.attrs
    if layer.type == "max_pool":
        name, ceil_mode, usual = "MaxPool", rest[1], max(rest[0]) == 1
    else:
        name, ceil_mode, usual = "AvgPool", rest[0], rest[1] or not any(padding)
    fits = len(layer.shape) == len(kernel) + 2 and (
        len(kernel) == 2 or (len(kernel) == 1 and not any(padding))
    )
    if ceil_mode or not (usual and fits):
        return None
    margins = ["pad_mode='pad'", _window("padding", padding)] if any(padding) else []
    return _native(
        f"{name}{len(kernel)}d", _window("kernel_size", kernel), _window("stride", stride), *margins
    )


def _flatten(layer: CapturedLayer) -> NativeLayer | None:
    return _native("Flatten") if len(layer.shape) == 2 and layer.shape[0] == -1 else None


def _activation(name: str) -> Callable[[CapturedLayer], NativeLayer]:
    return lambda _: NativeLayer(f"{marked('activation', name)}()")


def _dropout(layer: CapturedLayer) -> NativeLayer:
    return NativeLayer(f"nn.Dropout({_keyword('p', round(layer.p, 12))})")


_LAYERS: dict[str, Callable[[CapturedLayer], NativeLayer | None]] = {
    "dense": _dense,
    **dict.fromkeys(("convolution", "transposed_convolution"), _convolution),
    **dict.fromkeys(("batch_norm", "batch_norm_frozen"), _batch_norm),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "embedding": _embedding,
    **dict.fromkeys(("max_pool", "avg_pool"), _pool),
    "dropout": _dropout,
    "relu": _activation("nn.ReLU"),
    "silu": _activation("nn.SiLU"),
    "sigmoid": _activation("nn.Sigmoid"),
    "hardsigmoid": _activation("nn.HSigmoid"),
    "tanh": _activation("Tanh"),  # one of the equivalents
    "gelu": lambda _: _native("GELU", "approximate=False"),
    "gelu_tanh": lambda _: _native("GELU", "approximate=True"),
    "softmax": lambda layer: _native("Softmax", f"axis={layer.attrs[0]}"),
}


def native_layer(layer: CapturedLayer, torch_class: str) -> NativeLayer | None:
    """For the one op of a torch.nn layer. None: it is spelt from MindSpore's table of ops instead."""
    if (layer.type, torch_class) == ("reshape", "Flatten"):
        return _flatten(layer)
    return _LAYERS[layer.type](layer) if layer.type in _LAYERS else None
