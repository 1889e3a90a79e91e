"""The closed list of layers. Each is defined by its weights and by the ops that it stands for.

Its shape follows from those ops. Eager adapters and the reference have a table with the framework's own
layer for each.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import Literal, TypeAlias

from stepmark.suite.aliases import Shape, Size2d
from stepmark.suite.errors import InputError
from stepmark.suite.graph.nodes import FUNCTIONS, Graph, Node, Value, linear_op

# "taylor" is evaluation, with only such ops as have a derivative rule.
Purpose: TypeAlias = Literal["training", "evaluation", "taylor"]
SMOOTH = inf


@dataclass(frozen=True)
class Layer:
    """A node of a network. Shapes leave out the batch axis."""

    type: str
    position: str  # counted from 1; "5.2" is the second layer in the residual block at 5
    inputs: tuple[str, ...]  # the names of earlier layers, or "x"
    in_shapes: tuple[Shape, ...]
    out: int = 0  # features or channels
    bias: bool = True
    kernel: Size2d = (1, 1)
    stride: Size2d = (1, 1)
    padding: Size2d = (0, 0)
    dilation: Size2d = (1, 1)
    groups: int = 1
    eps: float = 1e-5
    momentum: float = 0.1
    p: float = 0.5
    slope: float = 0.01
    alpha: float = 1.0

    @property
    def name(self) -> str:
        return f"layer{self.position}"

    @property
    def kind(self) -> LayerKind:
        return LAYERS[self.type]

    @property
    def in_shape(self) -> Shape:
        return self.in_shapes[0]

    @cached_property
    def out_shape(self) -> Shape:
        """Raises InputError where the layer can't take its inputs."""
        graph = Graph()
        inputs = (graph.input(str(i), shape, batched=True) for i, shape in enumerate(self.in_shapes))
        return self.ops(graph, "training", *inputs).shape

    @property
    def parameters(self) -> dict[str, Shape]:
        """Trained arrays by their backend-neutral names, in PyTorch's layout."""
        if not self.kind.weight:
            return {}
        weight = self.kind.weight(self)
        bias = weight if self.kind.normalises else weight[:1]
        return {f"{self.name}.weight": weight} | ({f"{self.name}.bias": bias} if self.bias else {})

    @property
    def statistics(self) -> dict[str, Shape]:
        return {f"{self.name}.{name}": self.in_shape[:1] for name in self.kind.statistics}

    @property
    def multiplications(self) -> int:
        """By a weight, in the forward pass of one row. A norm layer's are not counted."""
        weight = None if self.kind.normalises else self.kind.weight
        return prod(self.out_shape) * prod(weight(self)[1:]) if weight else 0

    def ops(self, graph: Graph, purpose: Purpose, *inputs: Node) -> Node:
        """Adds the layer's ops to the graph."""
        weights = [graph.input(name, shape) for name, shape in (self.parameters | self.statistics).items()]
        output = self.kind.ops(self, purpose, *inputs, *weights)
        assert isinstance(output, Node)
        return output


@dataclass(frozen=True)
class LayerKind:
    ops: Callable[..., Value]  # from the layer, the purpose, its inputs, and then its weights
    # The highest derivative by an equation's points that is true through it. -1: it has no place there.
    derivatives: Callable[[Layer], float]
    weight: Callable[[Layer], Shape] | None = None
    normalises: bool = False  # its weights are elementwise, and start as the identity
    statistics: tuple[str, ...] = ()
    is_activation: bool = False


def _smooth(_: Layer) -> float:
    return SMOOTH


def _activation(derivatives: float | Callable[[Layer], float], *settings: str) -> LayerKind:
    """The op of the layer's own name, with those settings as its attributes."""

    def ops(layer: Layer, _: Purpose, h: Node) -> Node:
        return h.apply(layer.type, attrs=tuple(getattr(layer, name) for name in settings))

    highest = derivatives if callable(derivatives) else lambda _: derivatives
    return LayerKind(ops, highest, is_activation=True)


def _linear(layer: Layer, _: Purpose, h: Node, *weights: Node) -> Node:
    return h.apply("linear" if layer.bias else "matmul", *weights)


def _conv2d(layer: Layer, _: Purpose, h: Node, *weights: Node) -> Node:
    attrs = (layer.out, layer.kernel, layer.stride, layer.padding, layer.dilation, layer.groups)
    return h.apply("conv2d" if layer.bias else "conv2d_no_bias", *weights, attrs=attrs)


def _conv2d_weight(layer: Layer) -> Shape:
    return (layer.out, layer.in_shape[0] // layer.groups, *layer.kernel)


def _pool(layer: Layer, _: Purpose, h: Node) -> Node:
    return h.apply(layer.type, attrs=(layer.kernel, layer.stride, layer.padding, h.shape))


def _flatten(layer: Layer, _: Purpose, h: Node) -> Node:
    return h.apply("flatten", attrs=(prod(h.shape),)) if len(h.shape) > 1 else h


def _batch_norm(layer: Layer, purpose: Purpose, h: Node, *weights: Node) -> Node:
    op = "batch_norm" if purpose == "training" else "batch_norm_frozen"
    return h.apply(op, *weights, attrs=(layer.eps, layer.momentum, len(h.shape)))


def _layer_norm(layer: Layer, purpose: Purpose, h: Node, weight: Node, bias: Node) -> Value:
    if purpose != "taylor":
        return h.apply("layer_norm", weight, bias, attrs=(h.shape, layer.eps))
    centred = h - h.apply("row_mean")
    return centred / FUNCTIONS.sqrt(linear_op("row_mean", centred * centred) + layer.eps) * weight + bias


def _dropout(layer: Layer, purpose: Purpose, h: Node) -> Node:
    if purpose != "training" or not layer.p:
        return h
    given = h.graph.input(f"{layer.name}.mask", h.shape), h.graph.input("native_dropout", ())
    return h.apply("dropout", *given, attrs=(layer.p, h.index))


def _residual(layer: Layer, _: Purpose, h: Node, inner: Node) -> Value:
    if inner.shape != h.shape:
        raise InputError(
            f"its layers turn {list(h.shape)} into {list(inner.shape)}, so the two can't be added"
        )
    return h + inner


def _never(_: Layer) -> float:
    return -1


LAYERS: dict[str, LayerKind] = {
    "linear": LayerKind(_linear, _smooth, lambda layer: (layer.out, layer.in_shape[0])),
    "conv2d": LayerKind(_conv2d, _never, _conv2d_weight),
    "max_pool2d": LayerKind(_pool, _never),
    "avg_pool2d": LayerKind(_pool, _never),
    "global_avg_pool2d": LayerKind(lambda layer, _, h: h.apply(layer.type), _never),
    "flatten": LayerKind(_flatten, _smooth),
    "batch_norm": LayerKind(
        _batch_norm, _never, lambda layer: layer.in_shape[:1], True, ("running_mean", "running_var")
    ),
    "layer_norm": LayerKind(_layer_norm, _smooth, lambda layer: layer.in_shape, normalises=True),
    "dropout": LayerKind(_dropout, _never),
    "residual": LayerKind(_residual, _smooth),  # adds a block's input and its last layer's output
    "relu": _activation(1),
    "leaky_relu": _activation(1, "slope"),
    "tanh": _activation(SMOOTH),
    "sigmoid": _activation(SMOOTH),
    "gelu": _activation(SMOOTH),
    "silu": _activation(SMOOTH),
    "elu": _activation(lambda layer: 2 if layer.alpha == 1 else 1, "alpha"),
    "softplus": _activation(SMOOTH),
    "sin": _activation(SMOOTH),
}
ACTIVATIONS = tuple(name for name, kind in LAYERS.items() if kind.is_activation)
