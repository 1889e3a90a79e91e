"""A network."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from stepmark.suite.aliases import Interval, Shape
from stepmark.suite.spec.layers import Layer

LOSSES = ("mse", "mae", "cross_entropy")


@dataclass(frozen=True)
class Distribution:
    """`scale` is a standard deviation or a constant, `bounds` a range; named initialisers need neither."""

    kind: str
    scale: float = 0.0
    bounds: Interval = (0.0, 0.0)


def walk(layers: tuple[Layer, ...]) -> Iterator[Layer]:
    """Every layer in the order that outputs are computed: a residual block follows its own layers."""
    for layer in layers:
        yield from walk(layer.layers)
        yield layer


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]
    init: Distribution
    bias_init: Distribution

    def __iter__(self) -> Iterator[Layer]:
        return walk(self.layers)

    @property
    def in_shape(self) -> Shape:
        return self.layers[0].in_shape

    @property
    def parameters(self) -> dict[str, Shape]:
        return {name: shape for layer in self for name, shape in layer.parameters.items()}

    @property
    def statistics(self) -> dict[str, Shape]:
        return {name: shape for layer in self for name, shape in layer.statistics.items()}

    @property
    def size(self) -> int:
        return sum(prod(shape) for shape in self.parameters.values())

    @property
    def multiplications(self) -> int:
        """Multiplications by a weight in the forward pass of one row."""
        return sum(
            prod(layer.out_shape) * prod(layer.parameters[f"{layer.name}.weight"][1:])
            for layer in self.of_type("linear", "conv2d")
        )

    def of_type(self, *types: str) -> list[Layer]:
        return [layer for layer in self if layer.type in types]
