"""What parity layer by layer holds a cell to. The arrays wait in files, and are read a layer at a time.

Results are named "y" (the output), "loss", "<name>.gradient", or as the statistic that they are.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod, sqrt
from pathlib import Path

import numpy as np

from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.records.results import Check
from stepmark.suite.spec import Spec
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.problem import Problem, generator

LAYERED_FROM_SIZE = 1e6
# A value this many times further below zero than any is above it, and than 1, stands for minus infinity.
MASKING = 1e3
GRADIENT = ".gradient"


def is_layered(spec: Spec) -> bool:
    return bool(spec.module) or (not spec.equation and spec.network.size >= LAYERED_FROM_SIZE)


def checked_state(problem: Problem) -> Arrays:
    """The first weights. Zeros and ones would hide faults, so a tensor of equal entries is made uneven."""
    network, random = problem.spec.network, generator(problem.seed, "uneven weights")
    parameters, state = network.parameters, {}
    for name, shape in (parameters | network.statistics).items():
        state[name] = weight = problem.weights[name]
        if not weight.size or weight.min() != weight.max():
            continue
        value, shares = float(weight.flat[0]), random.uniform(0.6, 1, shape)
        if name in parameters and value == 0:
            uneven = random.normal(0, min(0.1, 1 / sqrt(prod(shape[1:]))), shape)
        elif value == 0 or (name in parameters and abs(value) < 0.1):
            uneven = np.copysign(0.2, value) * shares  # it may be a variance, so it keeps its sign
        else:
            uneven = value * shares
        state[name] = np.asarray(uneven, np.float32)
    return state


def masked_entries(value: Array) -> Array | None:
    """Those that an attention mask has pushed far below the others, if there are any."""
    if value.dtype.kind != "f":
        return None
    limit = -MASKING * float(value.max(initial=1))
    return np.less(value, np.float64(limit)) if float(value.min(initial=0)) < limit else None


def _largest(sizes: Array, masked: Array | None) -> Array:
    if masked is None:
        return np.full(2, sizes.max(initial=0), np.float64)
    return np.array([sizes.max(initial=0, where=~masked), sizes.max(initial=0)], np.float64)


@np.errstate(all="ignore")
def deviation(found: Array, value: Array, finite_only: bool = False) -> Array:
    """The largest difference outside the masked entries, and that of all. Equal infinities differ by 0."""
    sizes = np.atleast_1d(np.subtract(found, value, dtype=value.dtype if value.dtype.kind == "f" else float))
    np.abs(sizes, out=sizes)
    if not np.isfinite(sizes.max(initial=0)):
        same = ~np.isfinite(sizes) if finite_only else (found == value) | (np.isnan(found) & np.isnan(value))
        sizes[same] = 0
    return _largest(sizes, masked_entries(value))


def magnitude(value: Array) -> Array:
    """The largest finite size outside the masked entries, and that of all."""
    return deviation(np.zeros((), value.dtype), value, finite_only=True)


@dataclass(frozen=True, eq=False)
class StoredValue:
    path: Path
    allowed: Array = field(default_factory=lambda: np.zeros(2))  # the `deviation` that rounding explains

    def load(self) -> Array:
        return np.load(self.path)


StoredValues = Mapping[str, StoredValue]


@dataclass(frozen=True, eq=False)
class LayerCase:
    """One layer, on the reference's inputs and upstream gradient."""

    training: bool
    index: int  # among the layers of that mode
    given: StoredValues  # its inputs, and any statistics that earlier layers have changed
    upstream: StoredValue | None = None
    wanted: tuple[str, ...] = ()
    expected: StoredValues = field(default_factory=dict)

    def call(self, network: Network, state: Arrays, masks: Arrays) -> LayerCall:
        layer = network.in_mode(self.training).layers[self.index]
        given = {name: state[name] for name in layer.parameters | layer.statistics}
        given |= {name: value.load() for name, value in self.given.items()}
        if layer.type == "dropout" and self.training:
            given |= {f"{layer.name}.mask": masks[layer.name], "native_dropout": np.zeros((), np.float32)}
        upstream = self.upstream.load() if self.upstream else None
        return LayerCall(layer, self.training, given, upstream, self.wanted)


@dataclass(frozen=True, eq=False)
class BatchCase:
    """The whole model, in one forward and backward pass. The allowances include ties."""

    rows: Array | None
    expected: StoredValues
    entries: Arrays  # by weight, the flat indices at which updates are checked
    sharp: Mapping[str, float]  # by parameter, how far two gradients from the same kernels may differ


@dataclass(frozen=True)
class StageCase:
    full: BatchCase
    short: BatchCase | None


@dataclass(frozen=True, eq=False)
class LayeredReference:
    folder: Path
    capture: list[Check]  # of the captured network, against the user's module
    layers: list[LayerCase]
    stages: list[StageCase]
    prediction_rows: Array
    prediction: StoredValues


def owners(network: Network) -> dict[str, Layer]:
    """The first layer that uses each weight."""
    return {name: layer for layer in network.layers[::-1] for name in layer.parameters | layer.statistics}


def weight_words(name: str, owner: Layer | None) -> str:
    """Such as "layer 3 weight" for a spec, and the module's own name for a module's."""
    if owner is None or owner.name == owner.position:
        return name
    return f"layer {owner.position} {name.rpartition('.')[2]}"


def _subject(name: str, owner_of: Mapping[str, Layer], layer: Layer | None) -> tuple[str, Layer | None, str]:
    """A result's quantity, its layer, and both in words."""
    weight = name.removesuffix(GRADIENT) if name not in owner_of else name
    if weight in owner_of:
        owner, is_gradient = layer or owner_of[weight], weight != name
        words = weight_words(weight, owner) + " gradient" * is_gradient
        return "gradient" if is_gradient else name.rpartition(".")[2], owner, words
    if layer:
        quantity = "output" if name == "y" else "input gradient"
        return quantity, layer, f"layer {layer.position} {quantity}"
    return (quantity := "output" if name == "y" else name), None, quantity


def held(
    found: Arrays, expected: StoredValues, network: Network, when: str, layer: Layer | None = None
) -> list[Check]:
    """Compares all that is expected of the whole model, or of one layer."""
    checks, owner_of = [], owners(Network((layer,)) if layer else network)
    for name, stored in expected.items():
        quantity, owner, words = _subject(name, owner_of, layer)
        position, where = owner.position if owner else None, f"{when}, {words}"
        value, own = stored.load(), np.asarray(found[name])
        if own.shape != value.shape:
            shapes = f"has the shape {list(own.shape)}, not {list(value.shape)}"
            checks.append(Check("shape", position, f"{where}: {shapes}", None, 0))
            continue
        errors = deviation(own, value)
        worst = np.argmax(errors / np.maximum(stored.allowed, 1e-200))
        error = float(errors[worst]) if np.isfinite(errors[worst]) else None
        checks.append(Check(quantity, position, where, error, float(stored.allowed[worst])))
    return checks
