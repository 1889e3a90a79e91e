"""Taylor mode: derivatives with respect to the points, carried forward through a graph.

A derivative is built when it is asked for, so a graph holds only those that the equation needs.
What comes out is ordinary arithmetic: one backward pass trains it, and ONNX can hold it.
"""

import math
from collections import Counter
from collections.abc import Callable
from itertools import product

from stepmark.suite.graph.nodes import Node, Value, ancestors, linear_op

Orders = tuple[int, ...]  # the columns to differentiate by, sorted: u_xxt is (0, 0, 1)


def _normal_density(z: Node) -> Value:
    return z.graph.node("exp", z * z * -0.5) * (2 * math.pi) ** -0.5


# The first derivative of y = f(z). Every higher one follows from it by Leibniz's rule.
SLOPES: dict[str, Callable[[Node, Node], Value]] = {
    "sin": lambda z, y: z.apply("cos"),
    "cos": lambda z, y: -z.apply("sin"),
    "tan": lambda z, y: 1.0 + y * y,
    "sinh": lambda z, y: z.apply("cosh"),
    "cosh": lambda z, y: z.apply("sinh"),
    "tanh": lambda z, y: 1.0 - y * y,
    "exp": lambda z, y: y,
    "log": lambda z, y: 1.0 / z,
    "sqrt": lambda z, y: 0.5 / y,
    "pow": lambda z, y: y.args[1] * z ** (y.args[1] - 1.0),
    "abs": lambda z, y: z.apply("step") - z.graph.node("step", -z),
    "step": lambda z, y: 0.0,
    "relu": lambda z, y: z.apply("step"),
    "leaky_relu": lambda z, y: y.attrs[0] + (1 - y.attrs[0]) * z.apply("step"),
    "elu": lambda z, y: z.apply("step") + (1.0 - z.apply("step")) * (y + y.attrs[0]),
    "sigmoid": lambda z, y: y - y * y,
    "softplus": lambda z, y: z.apply("sigmoid"),
    "silu": lambda z, y: z.apply("sigmoid") + y * (1.0 - z.apply("sigmoid")),
    "gelu": lambda z, y: z.apply("normal_cdf") + z * _normal_density(z),
    "normal_cdf": lambda z, y: _normal_density(z),
}


def _splits(orders: Orders) -> list[tuple[float, Orders, Orders]]:
    """Leibniz's rule: each way to share the derivatives between two factors, with its binomial weight."""
    counts = Counter(orders)
    splits = []
    for taken in product(*(range(count + 1) for count in counts.values())):
        left = Counter(dict(zip(counts, taken, strict=True)))
        weight = math.prod(math.comb(counts[column], left[column]) for column in counts)
        splits.append((float(weight), tuple(left.elements()), tuple((counts - left).elements())))
    return splits


def _total(terms: list[tuple[float, Value]]) -> Value:
    merged: dict[Value, float] = {}
    for weight, term in terms:
        merged[term] = merged.get(term, 0.0) + weight
    total: Value = 0.0
    for term, weight in merged.items():
        total = total + term * weight
    return total


class Taylor:
    """The graph's one batched input holds the points, in `columns` columns."""

    def __init__(self, columns: int = 1) -> None:
        self._columns = columns
        self._known: dict[tuple[Node, Orders], Value] = {}

    def derivative(self, value: Value, orders: Orders) -> Value:
        orders = tuple(sorted(orders))
        if not orders:
            return value
        if not isinstance(value, Node) or not value.batched:
            return 0.0
        # From the inputs onwards, since recursion would overflow the stack on a deep network.
        for node in ancestors([value], stop=lambda n: not n.batched or (n, orders) in self._known):
            if (node, orders) not in self._known:
                self._known[node, orders] = self._derive(node, orders)
        return self._known[value, orders]

    def _derive_input(self, node: Node, orders: Orders) -> Value:
        if len(orders) > 1 or self._columns == 1:
            return float(len(orders) == 1)
        return node.graph.row(column == orders[0] for column in range(self._columns))

    def _derive(self, node: Node, orders: Orders) -> Value:
        d = self.derivative
        if node.op == "input":
            return self._derive_input(node, orders)
        a, b = (*node.args, 0.0)[:2]
        match node.op:
            case "add":
                return d(a, orders) + d(b, orders)
            case "sub":
                return d(a, orders) - d(b, orders)
            case "mul":
                return _total([(weight, d(a, left) * d(b, right)) for weight, left, right in _splits(orders)])
            case "div":
                lower = [
                    (weight, d(node, left) * d(b, right)) for weight, left, right in _splits(orders) if right
                ]
                return (d(a, orders) - _total(lower)) / b
            case "linear" | "matmul":
                inner = d(a, orders)
                if inner and not isinstance(inner, Node):
                    inner = node.graph.row([inner])  # only a single column has a plain number as its slope
                return linear_op("matmul", inner, b)
            case "column" | "rows" | "row_mean":
                return linear_op(node.op, d(a, orders), *node.args[1:], attrs=node.attrs)
        assert isinstance(a, Node)
        slope, first = SLOPES[node.op](a, node), orders[:1]
        return _total(
            [(weight, d(slope, left) * d(a, first + right)) for weight, left, right in _splits(orders[1:])]
        )
