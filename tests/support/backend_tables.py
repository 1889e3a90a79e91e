"""Runs in a worker: what a backend's tables hold."""

from pkgutil import resolve_name

from stepmark.backends.session import runtime
from stepmark.suite.graph.nodes import Graph
from stepmark.suite.programs import Program


def keys(table):
    return sorted(resolve_name(f"stepmark.backends.{table}"))


def apply(setup, op, constants, attrs, x):
    node = Graph().input("x", x.shape[1:], batched=True).apply(op, *constants, attrs=attrs)
    return runtime(setup).evaluator(Program({"y": node}), {})(x)["y"]
