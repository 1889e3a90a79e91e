"""Taylor mode: derivatives with respect to the points, carried forward through a graph.

A derivative is built when it is asked for, so a graph holds only those that the equation needs.
What comes out is ordinary arithmetic: one backward pass trains it, and ONNX can hold it.
"""

import math
from collections import Counter
from itertools import product

from stepmark.suite.errors import Unsupported
from stepmark.suite.graph.nodes import Node, Value, ancestors, linear_op
from stepmark.suite.graph.ops import OPS

Orders = tuple[int, ...]  # the columns to differentiate by, sorted: u_xxt is (0, 0, 1)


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
    """The graph's one batched input holds the points."""

    def __init__(self) -> None:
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
        (columns,) = node.shape
        if len(orders) > 1 or columns == 1:
            return float(len(orders) == 1)
        return node.graph.row(column == orders[0] for column in range(columns))

    def _derive(self, node: Node, orders: Orders) -> Value:
        if node.op == "input":
            return self._derive_input(node, orders)
        d, rule = self.derivative, OPS[node.op].derivative
        a, b = (*node.args, 0.0)[:2]
        match rule:
            case None:
                raise Unsupported(f"the op {node.op!r} has no rule for a derivative by the points")
            case "sum":
                return d(a, orders) + d(b, orders)
            case "difference":
                return d(a, orders) - d(b, orders)
            case "product":
                return _total([(weight, d(a, left) * d(b, right)) for weight, left, right in _splits(orders)])
            case "quotient":
                lower = [
                    (weight, d(node, left) * d(b, right)) for weight, left, right in _splits(orders) if right
                ]
                return (d(a, orders) - _total(lower)) / b
            case "weighted":
                inner = d(a, orders)
                if inner and not isinstance(inner, Node):
                    inner = node.graph.row([inner])  # only a single column has a plain number as its slope
                return linear_op("matmul", inner, b)
            case "linear":
                return linear_op(node.op, d(a, orders), *node.args[1:], attrs=node.attrs)
        slope, first = rule(a, node), orders[:1]
        return _total(
            [(weight, d(slope, left) * d(a, first + right)) for weight, left, right in _splits(orders[1:])]
        )
