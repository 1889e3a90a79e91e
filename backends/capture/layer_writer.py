"""Writes the layers that stand for one traced op, and knows each value's shape and data type."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

import numpy as np

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import Calls, CapturedLayer, DataType, Weight, row_shape
from stepmark.suite.spec.network import INPUT

NUMPY_TYPES: dict[DataType, type] = {"float": np.float64, "int": np.int64, "bool": np.bool_}
DATA_TYPES: dict[str, DataType] = {"f": "float", "i": "int", "u": "int", "b": "bool"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class Untranslatable(Exception):
    """The message, if there is one, follows the op's name."""


@dataclass(frozen=True)
class BatchMultiple:
    """A number that is `factor` times the batch size."""

    factor: int


@dataclass(frozen=True)
class Traced:
    """In a shape, -k is k times the batch size. A constant whose rows are equal holds just one."""

    source: str | Weight | Constant | None  # None: a constant whose rows differ
    shape: Shape
    data_type: DataType
    counts_rows: bool = False  # it is arange(batch size)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, number: int) -> int:
        return number % max(self.rank, 1)

    def resized(self, axis: int, size: int) -> Shape:
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def size(self, axis: int) -> int:
        if self.shape[axis] < 0:
            raise Untranslatable("along the batch axis")
        return self.shape[axis]


Given: TypeAlias = Traced | BatchMultiple | float | int | bool


def constant(values: Array | float, data_type: DataType | None = None) -> Traced:
    data_type = data_type or DATA_TYPES[np.asarray(values).dtype.kind]
    return Traced(Constant(np.array(values, NUMPY_TYPES[data_type])), np.shape(values), data_type)


def free(shape: Shape) -> Shape:
    """As an op's attribute."""
    return tuple(max(size, -1) for size in shape)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


class LayerWriter:
    """Layers are named by number until the network is complete."""

    def __init__(self, x: Traced) -> None:
        self.layers: dict[str, CapturedLayer] = {}
        self.calls: Calls = ()
        self.result = x  # the shape and type that the op at hand gives, or the first of them
        self._values = {INPUT: x}

    def write(
        self,
        op: str,
        *operands: Traced | float | None,
        attrs: tuple[Any, ...] = (),
        shape: Shape | None = None,
        data_type: DataType | None = None,
        **settings: Any,
    ) -> Traced:
        """The result is like the first operand, unless `shape` or `data_type` says otherwise."""
        first = next((operand for operand in operands if isinstance(operand, Traced)), self.result)
        shape = first.shape if shape is None else shape
        if sum(size < 0 for size in shape) > 1:
            raise Untranslatable("with two axes that grow with the batch")
        sources = [self._whole(each).source if isinstance(each, Traced) else each for each in operands]
        inputs = tuple(dict.fromkeys(source for source in sources if isinstance(source, str)))
        value = Traced(name := str(len(self.layers)), shape, data_type or first.data_type)
        self.layers[name] = CapturedLayer(
            op,
            name,
            inputs,
            tuple(row_shape(self._values[source].shape) for source in inputs),
            operands=tuple(sources),
            attrs=attrs,
            shape=shape,
            data_type=value.data_type,
            calls=self.calls,
            **settings,
        )
        self._values[name] = value
        return value

    def _whole(self, x: Traced) -> Traced:
        if x.source is None:
            raise Untranslatable("on values that depend on a row's place in the batch")
        if isinstance(x.source, Constant) and x.source.shape != x.shape:
            return self.expand(replace(x, shape=x.source.shape), x.shape)
        return x

    def elementwise(
        self, op: str, *operands: Given, on: DataType = "float", gives: DataType | None = None
    ) -> Traced:
        """Casts the operands to the type `on`, other than a condition, and broadcasts them."""
        arithmetic = on == "float" and op in ("add", "sub", "mul", "div", "pow")
        values: list[Traced | float] = [
            float(each)
            if arithmetic and isinstance(each, int | float)
            else self.cast(each, "bool" if op == "where" and not number else on)
            for number, each in enumerate(operands)
        ]
        shape = broadcast(*(value.shape for value in values if isinstance(value, Traced)))
        if any(
            isinstance(v, Traced) and isinstance(v.source, str) and min(v.shape, default=0) < 0
            for v in values
        ):
            values = [
                replace(v, shape=v.source.shape)
                if isinstance(v, Traced) and isinstance(v.source, Constant)
                else v
                for v in values
            ]
        unchanged = self._unchanged(op, values)
        if unchanged and unchanged.shape == shape:
            return unchanged
        return self.write(op, *values, shape=shape, data_type=gives or on)

    @staticmethod
    def _unchanged(op: str, values: list[Traced | float]) -> Traced | None:
        """The x of x + 0 or x * 1, as a mask that hides nothing leaves them."""
        first, last = values[0], values[-1]
        number = (
            last.source.values if isinstance(last, Traced) and isinstance(last.source, Constant) else last
        )
        is_neutral = op in _NEUTRAL and not isinstance(number, Traced) and np.all(number == _NEUTRAL[op])
        return first if is_neutral and isinstance(first, Traced) and isinstance(first.source, str) else None

    def cast(self, x: Given, data_type: DataType) -> Traced:
        if isinstance(x, BatchMultiple):
            ones = replace(constant(np.ones(1)), shape=(-x.factor,))
            x = self.write("sum", ones, attrs=((0,), False), shape=())
        if not isinstance(x, Traced):
            return constant(x, data_type)
        if x.data_type == data_type:
            return x
        if isinstance(x.source, Constant):
            return replace(constant(x.source.values, data_type), shape=x.shape)
        return self.write("cast", x, attrs=(data_type,), data_type=data_type)

    def reshape(self, x: Traced, shape: Shape) -> Traced:
        if isinstance(x.source, Constant) and x.source.shape == x.shape:
            return constant(x.source.values.reshape(shape))
        before = self.layers.get(x.source) if isinstance(x.source, str) else None
        if before and before.type == "reshape" and before.inputs and before.calls == self.calls:
            x = self._values[before.inputs[0]]
        return x if shape == x.shape else self.write("reshape", x, attrs=(free(shape),), shape=shape)

    def permute(self, x: Traced, axes: Shape) -> Traced:
        if list(axes) == sorted(axes):
            return x
        return self.write("permute", x, attrs=(tuple(axes),), shape=tuple(x.shape[axis] for axis in axes))

    def slice(self, x: Traced, axis: int, start: int, stop: int, step: int = 1) -> Traced:
        count = len(range(start, stop, step))
        if count == x.size(axis):
            return x
        return self.write("slice", x, attrs=(axis, start, stop, step), shape=x.resized(axis, count))

    def select(self, x: Traced, axis: int, index: int) -> Traced:
        index %= x.size(axis)
        return self.reshape(self.slice(x, axis, index, index + 1), x.shape[:axis] + x.shape[axis + 1 :])

    def concat(self, parts: list[Traced], axis: int) -> Traced:
        parts = [part for part in parts if prod(part.shape)]
        if len({part.shape[axis] < 0 for part in parts}) > 1:
            raise Untranslatable("of rows that are not the batch's")
        shape = parts[0].resized(axis, sum(part.shape[axis] for part in parts))
        return self.write("concat", *parts, attrs=(axis,), shape=shape) if parts[1:] else parts[0]

    def take(self, x: Traced, indices: Traced | Array, axis: int) -> Traced:
        indices = indices if isinstance(indices, Traced) else constant(indices, "int")
        x.size(axis)
        return self.write(
            "take", x, indices, attrs=(axis,), shape=x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        )

    def expand(self, x: Traced, shape: Shape) -> Traced:
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        if x.shape == shape:
            return x
        multiple = max(0, -min(shape))
        batched = (value for value in reversed(self._values.values()) if value.shape[:1] == (-1,))
        like = next(batched) if multiple else None
        return self.write("expand", x, like, attrs=(free(shape), multiple), shape=shape)

    def dropout(self, x: Traced, p: float) -> Traced:
        x = self._whole(x)
        return (
            self.write("dropout", x if isinstance(x.source, str) else self.write("copy", x), p=p) if p else x
        )
