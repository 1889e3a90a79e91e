"""One op as an expression: MindSpore's table of ops, with plainer spellings for the commonest cases."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepmark.backends.mindspore import equivalents
from stepmark.backends.mindspore.ops import RULES
from stepmark.backends.port.text.marked_settings import literal, setting, size, sizes
from stepmark.suite.aliases import Array
from stepmark.suite.errors import Unsupported
from stepmark.suite.graph.captured_ops import CAPTURED_OPS
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import CapturedLayer, Operand

# The ops that take a plain number, with what it is to each.
_NUMBER_NAMES = {"add": "offset", "sub": "offset", "mul": "scale", "div": "divisor"}
_NUMBER_NAMES |= dict.fromkeys(("equal", "greater", "greater_equal"), "threshold")
_PLAINER = {
    "relu": "ops.relu({0})",
    "sigmoid": "ops.sigmoid({0})",
    "reshape": "{0}.reshape({a[0]})",
    "permute": "{0}.transpose({a[0]})",
    "mean": "{0}.mean({a[0]}, keep_dims={a[1]})",
}
_OLDER_ATTRIBUTES = {
    "leaky_relu": "slope",
    "elu": "alpha",
    "layer_norm": "shape, eps",
    **dict.fromkeys(("batch_norm", "batch_norm_frozen"), "eps, momentum, rank"),
}
_TYPES = {"f": "ms.float32", "i": "ms.int64", "b": "ms.bool_"}
_LONGEST_LITERAL = 16


class _Attribute:
    """Takes an attribute's place in a template, and comes out as a marked setting."""

    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value

    def __getitem__(self, index: int) -> "_Attribute":
        return _Attribute(self._name, self._value[index])

    def __repr__(self) -> str:
        if self._name in ("shape", "size") and isinstance(self._value, tuple):
            return sizes("size", self._value)
        return (size if self._name in ("start", "stop") else setting)(self._name, self._value)


def _attributes(layer: CapturedLayer) -> list[_Attribute]:
    listed = _OLDER_ATTRIBUTES.get(layer.type) or CAPTURED_OPS.get(layer.type, "").partition("; ")[2]
    names = [name.strip("?") for name in listed.split(", ")]
    if len(names) != len(layer.attrs) or not all(map(str.isidentifier, names)):
        names = [layer.type] * len(layer.attrs)
    return [_Attribute(name, value) for name, value in zip(names, layer.attrs, strict=True)]


def _resizing(layer: CapturedLayer) -> str | None:
    """Spellings that need none of the op's matrices."""
    if layer.type == "adaptive_avg_pool" and max(layer.attrs[0]) == 1:
        return f"{{0}}.mean({tuple(range(2, len(layer.shape)))}, keep_dims=True)"
    if len(layer.shape) != 4:
        return None
    if layer.type == "adaptive_avg_pool":
        return "ops.adaptive_avg_pool2d({0}, {a[0]})"
    mode, corners, antialias = layer.attrs[2:]
    factors = [
        matrix.shape[0] / matrix.shape[1] for matrix in layer.operands[1:] if isinstance(matrix, Constant)
    ]
    given = layer.attrs[1]
    # For other factors, each framework rounds a pixel's place in its own way.
    doubles = len(factors) == 2 and all(factor in (1, 2, 4, 8) for factor in factors)
    if not doubles or antialias or (given is not None and np.any(np.array(given) != factors)):
        return None
    rows, columns = (setting("factor", int(factor)) for factor in factors)
    to = f"({{0}}.shape[2] * {rows}, {{0}}.shape[3] * {columns})"
    if mode == "nearest":
        return f"ops.interpolate({{0}}, {to}, mode='nearest')"
    if mode == "bilinear":
        return f"ops.interpolate({{0}}, {to}, mode='bilinear', align_corners={bool(corners)})"
    return None


def _number(name: str, operand: Operand) -> str | None:
    if isinstance(operand, Constant) and operand.shape == () and operand.values.dtype.kind != "b":
        return setting(name, operand.values.item())
    return setting(name, operand) if isinstance(operand, float | int) else None


def expression(layer: CapturedLayer, read: Callable[[Operand], str], keep: Callable[[str, str], str]) -> str:
    """`read` spells an operand. `keep` makes an attribute from a name and an operator's code."""
    if layer.type == "pow" and isinstance(exponent := layer.operands[1], float) and exponent:
        return f"ops.pow({read(layer.operands[0])}, {setting('exponent', exponent)})"
    plainer = _resizing(layer) if layer.type in ("adaptive_avg_pool", "interpolate") else None
    given = layer.operands[:1] if plainer else layer.operands
    if (rule := plainer or _PLAINER.get(layer.type) or RULES.get(layer.type)) is None:
        raise Unsupported(f"{layer.name}: MindSpore has no rule for the op {layer.type!r}")
    name = _NUMBER_NAMES.get(layer.type)
    operands = [f"({(name and _number(name, each)) or read(each)})" for each in given]
    attributes, listed = _attributes(layer), ", ".join(operands)
    if isinstance(rule, str):
        return rule.format(*operands, a=attributes, all=listed)
    maker = rule.__name__ if rule.__name__ in equivalents.NAMES else f"ops.{rule.__name__}"
    operator = keep(layer.type, f"{maker}({', '.join(map(repr, attributes))})")
    return f"{operator}({listed})"


def _numpy_code(values: Array) -> str | None:
    flat, shape = values.ravel(), sizes("size", values.shape)
    if not values.ndim:
        return setting("number", values.item())
    if (flat == flat[0]).all():
        return f"np.full({shape}, {setting('number', flat[0].item())})"
    reshaped = f".reshape({shape})" if values.ndim > 1 else ""
    if values.dtype.kind != "b" and abs(flat[0]) < 2**24:
        start = int(flat[0])
        if np.array_equal(flat, start + np.arange(flat.size)):
            return f"np.arange({size('start', start)}, {size('stop', start + flat.size)}){reshaped}"
    if values.ndim > 1 and (side := values.shape[-1]) ** 2 == values.size:
        lower, upper = flat[-side].item(), flat[side - 1].item()
        if np.array_equal(flat, np.where(np.tri(side), lower, upper).ravel()):
            return f"np.where(np.tri({size('size', side)}), {literal(lower)}, {literal(upper)}){reshaped}"
    if values.size <= _LONGEST_LITERAL:
        return f"np.array({setting('values', values.tolist())})"
    return None


def constant_code(values: Array, float_type: str = "ms.float32") -> tuple[str, bool]:
    """Code that makes the constant, and whether the checkpoint has to fill it."""
    data_type = (_TYPES | {"f": float_type})[values.dtype.kind]
    if data_type == "ms.float32" and values.size <= _LONGEST_LITERAL:
        values = values.astype(np.float32).astype(str).astype(float)  # no more digits than count
    if code := _numpy_code(values) if values.size else f"np.zeros({values.shape})":
        return f"ms.Tensor({code}, {data_type})", False
    return (
        f"ms.Parameter(ms.Tensor(np.zeros({sizes('size', values.shape)}), {data_type}), requires_grad=False)",
        True,
    )
