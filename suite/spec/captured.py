"""A user's PyTorch module as a network: one layer for each op that was captured from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal, TypeAlias

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.graph.nodes import Constant, Graph, Node
from stepmark.suite.spec.layers import Layer, Purpose
from stepmark.suite.spec.network import Network

DataType: TypeAlias = Literal["float", "int", "bool"]


@dataclass(frozen=True, eq=False)
class ModuleSource:
    """How a worker gets a user's module."""

    target: str  # "/absolute/file.py:NAME" or "package.module:NAME"; for a pickled module, its class's name
    folder: str  # the user's working directory
    example: Array  # two or more rows of x: float32, or int64 tokens
    args: Mapping[str, Any] = field(default_factory=dict)
    weights: str | None = None  # a state_dict's file
    pickled: bytes | None = None  # a module that was given to the Python API, with its weights


@dataclass(frozen=True)
class Weight:
    """A parameter or a buffer, by its name in the module. Tied weights have the first of their names."""

    name: str
    shape: Shape
    trained: bool


@dataclass(frozen=True)
class Submodule:
    class_name: str
    # If its `forward` is that of a torch.nn class: that class's name, and its attributes that are plain data.
    torch_class: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


# Text is the name of an earlier layer, or "x".
Operand: TypeAlias = str | Weight | Constant | float | None
# The calls of submodules that an op is in, from the outermost: each one's path, and which call of it this is.
Calls: TypeAlias = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class CapturedLayer(Layer):
    """`type` is an op, and `position` a name such as "blocks.0.conv1" or "blocks.0.add"."""

    operands: tuple[Operand, ...] = ()
    attrs: tuple[Any, ...] = ()
    shape: Shape = ()  # with the batch axis, wherever that is: -k stands for k times the batch size
    data_type: DataType = "float"
    calls: Calls = ()

    @property
    def name(self) -> str:
        return self.position

    @property
    def out_shape(self) -> Shape:
        return row_shape(self.shape)

    @property
    def weights(self) -> list[Weight]:
        return [operand for operand in self.operands if isinstance(operand, Weight)]

    @property
    def parameters(self) -> dict[str, Shape]:
        return {weight.name: weight.shape for weight in self.weights if weight.trained}

    @property
    def statistics(self) -> dict[str, Shape]:
        return {weight.name: weight.shape for weight in self.weights if not weight.trained}

    @property
    def multiplications(self) -> int:
        shapes = dict(zip(self.inputs, self.in_shapes, strict=True))

        def shape(operand: Operand) -> Shape:
            return shapes[operand] if isinstance(operand, str) else getattr(operand, "shape", ())

        match self.type:
            case "dense" | "convolution":
                return prod(self.out_shape) * prod(shape(self.operands[1])[1:])
            case "transposed_convolution":
                return prod(shape(self.operands[0])) * prod(shape(self.operands[1])[1:])
            case "batch_matmul":
                return prod(self.out_shape) * shape(self.operands[0])[-1]
            case "lstm" | "gru":
                return self.shape[0] * sum(prod(shape(matrix)) for matrix in self.operands[-4:-2])
        return 0

    def ops(self, graph: Graph, purpose: Purpose, *inputs: Node) -> Node:
        if self.type == "dropout":
            mask = graph.input(f"{self.name}.mask", self.out_shape)
            given = (*inputs, mask, graph.input("native_dropout", ()))
            return graph.shaped("dropout", given, (self.p, mask.index), self.out_shape)
        nodes = dict(zip(self.inputs, inputs, strict=True))

        def node(operand: Operand) -> Any:
            if isinstance(operand, Weight):
                return graph.input(operand.name, operand.shape)
            if isinstance(operand, Constant):
                return graph.constant(operand)
            return nodes[operand] if isinstance(operand, str) else operand

        return graph.shaped(self.type, tuple(map(node, self.operands)), self.attrs, self.out_shape)


def row_shape(shape: Shape) -> Shape:
    """What one row of the batch takes."""
    return tuple(map(abs, shape[1:] if shape[:1] == (-1,) else shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class CapturedNetwork(Network):
    """`layers` are those of training mode. In evaluation mode a module may run other code altogether."""

    source: ModuleSource
    evaluation: tuple[Layer, ...]
    weights: tuple[Weight, ...]  # all that are floats, in the module's order
    submodules: Mapping[str, Submodule]  # by path; the module itself is ""
    digest: str  # of its code, its arguments and any weights that it was given

    def in_mode(self, training: bool) -> Network:
        return self if training else Network(self.evaluation)

    @property
    def in_shape(self) -> Shape:
        return self.source.example.shape[1:]

    @property
    def takes_tokens(self) -> bool:
        return self.source.example.dtype.kind == "i"

    @property
    def parameters(self) -> dict[str, Shape]:
        return {weight.name: weight.shape for weight in self.weights if weight.trained}

    @property
    def statistics(self) -> dict[str, Shape]:
        """What no optimizer changes: buffers, frozen parameters, and those that the loss does not reach."""
        return {weight.name: weight.shape for weight in self.weights if not weight.trained}
