"""Expression graphs. Equal expressions are one node, and arithmetic with 0 and 1 makes none."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.graph.ops import OPS

Value: TypeAlias = "Node | float"


@dataclass(frozen=True, eq=False)
class Constant:
    """Truth values, int64, or float64 that each backend rounds to its own precision."""

    values: Array

    @property
    def shape(self) -> Shape:
        return self.values.shape


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    graph: Graph
    index: int
    op: str  # one of OPS, or a leaf: "input", "row" or "constant"
    args: tuple[Value, ...]  # None stands for an operand that is left out, such as a bias
    attrs: tuple[Any, ...]  # only an input's holds text that a user wrote
    shape: Shape  # without the batch axis
    batched: bool  # False: one row stands for the whole batch

    def apply(self, op: str, *others: Value, attrs: tuple[Any, ...] = ()) -> Node:
        return self.graph.node(op, self, *others, attrs=attrs)

    def __add__(self, other: Value) -> Value:
        return add(self, other)

    def __sub__(self, other: Value) -> Value:
        return add(self, -other)

    def __rsub__(self, other: float) -> Value:
        return add(other, -self)

    def __mul__(self, other: Value) -> Value:
        return multiply(self, other)

    def __neg__(self) -> Value:
        return multiply(self, -1.0)

    def __truediv__(self, other: Value) -> Value:
        return self.apply("div", other) if isinstance(other, Node) else self * (1 / other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.node("div", float(other), self) if other else 0.0

    def __pow__(self, power: Value) -> Value:
        if isinstance(power, Node):
            return FUNCTIONS.exp(power * self.apply("log"))
        if power != int(power):
            return self.apply("pow", power)
        if power <= 0:
            return 1.0 / self**-power if power else 1.0
        root = self ** (power // 2)
        return root * root * (self if power % 2 else 1.0)

    def __rpow__(self, base: float) -> Value:
        return FUNCTIONS.exp(self * math.log(base))

    __radd__, __rmul__ = __add__, __mul__


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}

    def node(self, op: str, *args: Value, attrs: tuple[Any, ...] = ()) -> Node:
        """Raises InputError where the op can't take the operands' shapes."""
        rule = OPS[op].shape
        assert rule, f"{op} has no shape rule"
        shape = rule([arg.shape if isinstance(arg, Node) else () for arg in args], *attrs)
        return self._interned(op, args, attrs, shape, any(isinstance(a, Node) and a.batched for a in args))

    def shaped(self, op: str, args: tuple[Value, ...], attrs: tuple[Any, ...], shape: Shape) -> Node:
        """An op whose shape is known. It is never merged with an equal one, since it may change a buffer."""
        node = self._nodes[object()] = Node(self, len(self._nodes), op, args, attrs, shape, True)
        return node

    def constant(self, constant: Constant) -> Node:
        return self._interned("constant", (), (constant,), constant.shape, False)

    def input(self, name: Hashable, shape: Shape, batched: bool = False) -> Node:
        return self._interned("input", (), (name,), shape, batched)

    def row(self, values: Iterable[float]) -> Node:
        """A constant of shape [1, n]."""
        numbers = tuple(map(float, values))
        return self._interned("row", (), numbers, (len(numbers),), False)

    def _interned(
        self, op: str, args: tuple[Value, ...], attrs: tuple[Any, ...], shape: Shape, batched: bool
    ) -> Node:
        key = (op, args, attrs)
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), op, args, attrs, shape, batched)
        return self._nodes[key]


def _number(op: str, value: float) -> float:
    meaning = OPS[op].meaning
    assert meaning
    return float(meaning(value))


class _Functions:
    """Stands in for the numpy module when formulas are evaluated over nodes."""

    def __getattr__(self, name: str) -> Callable[[Value], Any]:
        return lambda value: value.apply(name) if isinstance(value, Node) else _number(name, value)


FUNCTIONS = _Functions()


def _split(value: Value) -> tuple[float, Node | None]:
    """A value as a number times a node."""
    if not isinstance(value, Node):
        return float(value), None
    if value.op == "mul" and not isinstance(value.args[1], Node):
        return value.args[1], value.args[0]  # type: ignore[return-value]
    return 1.0, value


def _commuting(op: str, left: Value, right: Value) -> Node:
    nodes = sorted((side for side in (left, right) if isinstance(side, Node)), key=lambda node: node.index)
    return nodes[0].apply(op, *nodes[1:], *(side for side in (left, right) if not isinstance(side, Node)))


def multiply(left: Value, right: Value) -> Value:
    # Numbers move outwards, where they merge or become a subtraction.
    (a, x), (b, y) = _split(left), _split(right)
    product, factor = _commuting("mul", x, y) if x and y else x or y, a * b
    if product is None or factor == 0:
        return factor
    return product if factor == 1 else product.apply("mul", factor)


def add(left: Value, right: Value) -> Value:
    (a, x), (b, y) = _split(left), _split(right)
    if a == 0 or b == 0:
        return right if a == 0 else left
    if x is y:
        return multiply(x or 1.0, a + b)
    if x and y and a == b:
        return multiply(_commuting("add", x, y), a)
    if y and b == -1:
        return y.graph.node("sub", left, y)
    if x and a == -1:
        return x.graph.node("sub", right, x)
    return _commuting("add", left, right)


def linear_op(op: str, value: Value, *others: Value, attrs: tuple[Any, ...] = ()) -> Value:
    """Applies an op that is linear in `value`, leaving out what is known beforehand."""
    if not isinstance(value, Node):
        return value
    if op == "rows" and not value.batched:
        return value
    if op == "column" and value.op == "row":
        return float(value.attrs[attrs[0]])
    return value.apply(op, *others, attrs=attrs)


def ancestors(outputs: Iterable[Value], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that the outputs need, in an order in which they can be computed."""
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in seen and not stop(node):
            seen.add(node)
            pending.extend(node.args)
    return sorted(seen, key=lambda node: node.index)
