"""Single layers as functions, from a backend's table of ops."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from stepmark.suite.graph.nodes import Graph, Node
from stepmark.suite.programs import Program
from stepmark.suite.rendering import Target, render
from stepmark.suite.spec.layers import Layer


def input_names(layer: Layer) -> list[str]:
    return [f"{source}.output" for source in layer.inputs]


def layer_program(layer: Layer, training: bool) -> Program:
    """Its inputs have the names of `LayerCall.given`."""
    graph = Graph()
    shapes = zip(input_names(layer), layer.in_shapes, strict=True)
    inputs = [graph.input(name, shape, batched=True) for name, shape in shapes]
    return Program({"y": layer.ops(graph, "training" if training else "evaluation", *inputs)})


def _form(node: Node) -> Hashable:
    """All of a node that reaches the rendered function. As text, 1 and 1.0 stay apart."""
    operands = [f"v{each.index}" if isinstance(each, Node) else each for each in node.args]
    attrs = {"input": (), "constant": node.attrs}.get(node.op)
    return node.index, node.op, repr(operands), repr(node.attrs) if attrs is None else attrs


class RenderedLayers:
    """Layers that differ only in their names share one function."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, layer: Layer, training: bool, given: Mapping[str, Any]) -> Any:
        program = layer_program(layer, training)
        if (form := tuple(map(_form, program.nodes))) not in self._functions:
            self._functions[form] = render(program, self._target)
        return self._functions[form](*(given[name] for name in program.inputs))[0]
