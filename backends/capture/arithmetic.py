"""Lowerings of elementwise ops and reductions. Each takes the writer, then the arguments of its ATen op."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from stepmark.backends.capture.layer_writer import BatchMultiple, Given, LayerWriter, Traced, Untranslatable
from stepmark.suite.spec.captured import DataType

Lowering = Callable[..., Any]
_SOFTPLUS_THRESHOLD = 20


def _unary(op: str) -> Lowering:
    """Whole numbers, as in `abs`, go through floats."""

    def lower(w: LayerWriter, x: Traced, *attrs: Any) -> Traced:
        numbers = tuple(None if attr is None else float(attr) for attr in attrs)
        return w.cast(w.write(op, w.cast(x, "float"), attrs=numbers), w.result.data_type)

    return lower


def _arithmetic(op: str) -> Lowering:
    def lower(w: LayerWriter, a: Given, b: Given, alpha: float = 1) -> Traced:
        on: DataType = "float" if w.result.data_type == "float" else "int"
        b = b if alpha == 1 else w.elementwise("mul", b, alpha, on=on)
        return w.cast(w.elementwise(op, a, b, on=on), w.result.data_type)

    return lower


def _on_floats(op: str) -> Lowering:
    return lambda w, a, b: w.cast(w.elementwise(op, a, b), w.result.data_type)


def _divide(w: LayerWriter, a: Given, b: Given, rounding: str | None = None) -> Traced:
    y = w.elementwise("div", a, b)
    if rounding == "trunc":
        y = w.elementwise("mul", w.write("sign", y), w.write("floor", w.write("abs", y)))
    return w.cast(w.write("floor", y) if rounding == "floor" else y, w.result.data_type)


def _remainder(rounding: str) -> Lowering:
    return lambda w, a, b: _on_floats("sub")(w, a, w.elementwise("mul", _divide(w, a, b, rounding), b))


def _compare(op: str, swapped: bool = False) -> Lowering:
    def lower(w: LayerWriter, *both: Given) -> Traced:
        floats = any(isinstance(v, float) or getattr(v, "data_type", None) == "float" for v in both)
        return w.elementwise(
            op, *both[:: -1 if swapped else 1], on="float" if floats else "int", gives="bool"
        )

    return lower


def _logical(op: str, bitwise: bool = False) -> Lowering:
    def lower(w: LayerWriter, *operands: Given) -> Traced:
        if bitwise and w.result.data_type != "bool":
            raise Untranslatable("on whole numbers")
        return w.elementwise(op, *operands, on="bool")

    return lower


def _clamp(w: LayerWriter, x: Traced, low: Given | None, high: Given | None) -> Traced:
    if all(isinstance(bound, int | float | None) for bound in (low, high)):
        return _unary("clamp")(w, x, low, high)
    for bound, inside in ((low, _compare("greater_equal")), (high, _compare("greater_equal", swapped=True))):
        if bound is not None:
            x = w.elementwise("where", inside(w, x, bound), x, bound, on=w.result.data_type)
    return x


def _scaled(w: LayerWriter, x: Traced, factor: float) -> Traced:
    return x if factor == 1 else w.elementwise("mul", x, factor)


def _elu(w: LayerWriter, x: Traced, alpha: float, scale: float, input_scale: float) -> Traced:
    y = w.write("elu", _scaled(w, x, input_scale), attrs=(float(alpha * input_scale),))
    return _scaled(w, y, scale / input_scale)


def _softplus(w: LayerWriter, x: Traced, beta: float, threshold: float) -> Traced:
    z = _scaled(w, x, beta)
    y = _scaled(w, w.write("softplus", z), 1 / beta)
    if threshold >= _SOFTPLUS_THRESHOLD:
        return y
    return w.elementwise("where", _compare("greater")(w, z, float(threshold)), x, y)


def _reduced(w: LayerWriter, op: str, x: Traced, dims: Sequence[int] | int | None, keepdim: bool) -> Traced:
    axes = tuple(
        sorted({x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank))})
    )
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes)
    return w.write(op, w.cast(x, "float"), attrs=(axes, bool(keepdim)), shape=shape) if x.rank else x


def _reduction(op: str, sign: float = 1) -> Lowering:
    def lower(w: LayerWriter, x: Traced, dims: Any = None, keepdim: bool = False, *_: Any) -> Traced:
        y = _scaled(w, _reduced(w, op, _scaled(w, x, sign), dims, keepdim), sign)
        return w.cast(y, w.result.data_type)

    return lower


def _argmax(w: LayerWriter, x: Traced, dim: int | None, keepdim: bool = False, sign: float = 1) -> Traced:
    if dim is None:
        x, dim = w.reshape(x, (prod(x.shape),)), 0
    axis, x = x.axis(dim), _scaled(w, w.cast(x, "float"), sign)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    return w.reshape(w.write("argmax", x, attrs=(axis,), shape=shape, data_type="int"), w.result.shape)


def _extreme(sign: float) -> Lowering:
    """Along an axis, the first of equal values gets the whole gradient."""

    def lower(w: LayerWriter, x: Traced, dim: Traced | int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return _reduction("amax", sign)(w, x)
        if isinstance(dim, Traced):
            return _on_floats("maximum" if sign > 0 else "minimum")(w, x, dim)
        axis, indices = x.axis(dim), _argmax(w, x, dim, sign=sign)
        kept = w.reshape(indices, x.resized(axis, 1))
        return w.reshape(
            w.write("take_along", x, kept, attrs=(axis,), shape=kept.shape), indices.shape
        ), indices

    return lower


def _variance(w: LayerWriter, x: Traced, dims: Any, correction: float | None, keepdim: bool) -> Traced:
    centred = w.elementwise("sub", x, _reduced(w, "mean", x, dims, True))
    total = _reduced(w, "sum", w.elementwise("mul", centred, centred), dims, keepdim)
    count, lost = (
        prod(x.shape[axis] for axis in dims or range(x.rank)),
        1 if correction is None else correction,
    )
    return w.elementwise(
        "div", total, count - lost if count > 0 else w.elementwise("sub", BatchMultiple(-count), lost)
    )


def _along(op: str) -> Lowering:
    return lambda w, x, dim, *_: w.cast(
        w.write(op, w.cast(x, "float"), attrs=(x.axis(dim),)), w.result.data_type
    )


LOWERINGS: dict[str, Lowering] = {
    **{
        op: _unary(op)
        for op in (
            *(
                "sin",
                "cos",
                "tan",
                "sinh",
                "cosh",
                "tanh",
                "exp",
                "log",
                "sqrt",
                "abs",
                "erf",
                "log1p",
                "expm1",
            ),
            *("atan", "floor", "sign", "rsqrt", "relu", "leaky_relu", "sigmoid", "silu", "hardswish"),
            *("hardsigmoid", "hardtanh"),
        )
    },
    **{op: _arithmetic(op) for op in ("add", "sub", "mul")},
    **{op: _on_floats(op) for op in ("pow", "maximum", "minimum")},
    **{f"logical_{op}": _logical(f"logical_{op}") for op in ("and", "or", "not")},
    **{f"bitwise_{op}": _logical(f"logical_{op}", bitwise=True) for op in ("and", "or", "not")},
    **{op: _along(op) for op in ("softmax", "log_softmax", "cumsum")},
    **{op: _reduction(op) for op in ("sum", "mean", "amax")},
    "div": _divide,
    "remainder": _remainder("floor"),
    "fmod": _remainder("trunc"),
    "neg": lambda w, x: _arithmetic("mul")(w, x, -1),
    "reciprocal": lambda w, x: w.elementwise("div", 1.0, x),
    "eq": _compare("equal"),
    "ne": lambda w, a, b: w.write("logical_not", _compare("equal")(w, a, b)),
    "gt": _compare("greater"),
    "ge": _compare("greater_equal"),
    "lt": _compare("greater", swapped=True),
    "le": _compare("greater_equal", swapped=True),
    "where": lambda w, *operands: w.elementwise("where", *operands, on=w.result.data_type),
    "clamp": _clamp,
    "gelu": lambda w, x, form: w.write({"none": "gelu", "tanh": "gelu_tanh"}[form], x),
    "elu": _elu,
    "softplus": _softplus,
    "_to_copy": lambda w, x, *_: w.cast(x, w.result.data_type),
    "detach": lambda w, x: w.write("detach", x) if x.data_type == "float" else x,
    **{f"{op}.default": lambda w, x, _, op=op: _reduction(op)(w, x) for op in ("sum", "mean")},
    "amin": _reduction("amax", -1),
    "any": lambda w, x, *rest: _reduction("amax")(w, w.cast(x, "bool"), *rest),
    "max": _extreme(1),
    "min": _extreme(-1),
    "argmax": _argmax,
    "argmin": lambda w, *arguments: _argmax(w, *arguments, sign=-1),  # type: ignore[misc]
    "var.correction": _variance,
}
