"""A model as a graph of layers. Programs, eager adapters and the reference all walk it with `forward`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TypeVar

from stepmark.suite.aliases import Interval, Shape
from stepmark.suite.spec.layers import Layer

INPUT = "x"
LOSSES = ("mse", "mae", "cross_entropy")
Tensor = TypeVar("Tensor")


@dataclass(frozen=True)
class Distribution:
    """`scale` is a standard deviation or a constant, `bounds` a range; named initialisers need neither."""

    kind: str
    scale: float = 0.0
    bounds: Interval = (0.0, 0.0)


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]  # each comes after its inputs, and the last gives the network's output
    init: Distribution | None = None  # None: a user's module draws its own weights
    bias_init: Distribution | None = None

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def in_mode(self, training: bool) -> "Network":
        return self

    @cached_property
    def _steps(self) -> list[tuple[str, tuple[str, ...], list[str]]]:
        """Each layer's name and inputs, and those of them that no later layer needs."""
        last_user = {source: layer.name for layer in self for source in layer.inputs}
        return [
            (layer.name, layer.inputs, [name for name in set(layer.inputs) if last_user[name] == layer.name])
            for layer in self
        ]

    def forward(
        self, x: Tensor, layers: Mapping[str, Callable[..., Tensor]], outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        """`layers` computes each layer, by its name. `outputs` is filled with each "<layer>.output"."""
        values = {INPUT: x}
        for name, inputs, spent in self._steps:
            x = values[name] = layers[name](*[values[source] for source in inputs])
            if outputs is not None:
                outputs[f"{name}.output"] = x
            for source in spent:  # so that a framework can free what its backward pass does not need
                del values[source]
        return x

    def outputs(self, x: Tensor, layers: Mapping[str, Callable[..., Tensor]]) -> dict[str, Tensor]:
        """Every layer's output."""
        outputs: dict[str, Tensor] = {}
        self.forward(x, layers, outputs)
        return outputs

    @property
    def in_shape(self) -> Shape:
        return self.layers[0].in_shape

    @property
    def takes_tokens(self) -> bool:
        return False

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
        return sum(layer.multiplications for layer in self)

    def of_type(self, *types: str) -> list[Layer]:
        return [layer for layer in self if layer.type in types]
