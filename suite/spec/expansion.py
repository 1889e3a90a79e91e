"""Formulas with every derivative worked out, down to the unknowns' own: diff(x * u, x) is u + x * u_x."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepmark.suite.aliases import Array, Formula
from stepmark.suite.graph.nodes import FUNCTIONS, Graph, Node, Value, ancestors
from stepmark.suite.graph.ops import OPS
from stepmark.suite.graph.taylor import Orders, Taylor
from stepmark.suite.spec.formula import evaluate

# A variable, an unknown or one of its derivatives: u_xt is ("u", (0, 1)).
Symbol = tuple[str, Orders]


class Expansion(Taylor):
    """A graph whose inputs are symbols. With a transform, the unknowns' names are the network's outputs."""

    def __init__(
        self, variables: Sequence[str], unknowns: Sequence[str], transform: Sequence[Formula] = ()
    ) -> None:
        super().__init__()
        self._graph, self._variables = Graph(), variables
        self._names: dict[str, Value] = {name: self._input(name, ()) for name in (*variables, *unknowns)}
        self._names |= dict(zip(unknowns, map(self.expand, transform), strict=False))

    def expand(self, formula: Formula) -> Value:
        return evaluate(
            formula,
            self._names,
            FUNCTIONS,
            lambda value, by: self.derivative(value, tuple(map(self._variables.index, by))),
        )

    def _input(self, name: str, orders: Orders) -> Node:
        return self._graph.input((name, tuple(sorted(orders))), (), batched=True)

    def _derive_input(self, node: Node, orders: Orders) -> Value:
        name, own = node.attrs[0]
        if name in self._variables:
            return float(orders == (self._variables.index(name),))
        return self._input(name, own + orders)


class _Partial(Taylor):
    def __init__(self, symbol: Symbol) -> None:
        super().__init__()
        self._symbol = symbol

    def _derive_input(self, node: Node, orders: Orders) -> Value:
        return float(node.attrs[0] == self._symbol)


def slope(value: Value, symbol: Symbol) -> Value:
    """The derivative by one symbol, with all others held fixed."""
    return _Partial(symbol).derivative(value, (0,))


def symbols_in(value: Value) -> list[Symbol]:
    return [node.attrs[0] for node in ancestors([value]) if node.op == "input"]


def compute(outputs: Sequence[Value], symbols: Mapping[Symbol, Array]) -> list[Array]:
    """In float64, and each with the shape that the symbols' arrays have together."""
    known: dict[Value, Any] = {}
    with np.errstate(all="ignore"):
        for node in ancestors(outputs):
            if node.op == "input":
                known[node] = np.asarray(symbols[node.attrs[0]], np.float64)
            else:
                meaning = OPS[node.op].meaning
                assert meaning
                known[node] = meaning(*(known.get(arg, arg) for arg in node.args), *node.attrs)
    shape = np.broadcast_shapes(*(array.shape for array in symbols.values()))
    return [np.broadcast_to(known.get(output, output), shape) for output in outputs]
