"""Initial weights, and the flat vector that line searches work on."""

from collections.abc import Mapping
from math import prod, sqrt

import numpy as np

from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.spec.network import Distribution, Network

INITIALISERS = (
    *("default", "zeros", "xavier_uniform", "xavier_normal", "xavier_truncated_normal"),
    *("kaiming_uniform", "kaiming_normal", "lecun_uniform", "lecun_normal"),
)


def sample(distribution: Distribution, shape: Shape, random: np.random.Generator) -> Array:
    match distribution.kind:
        case "constant":
            return np.full(shape, distribution.scale)
        case "uniform":
            return random.uniform(*distribution.bounds, shape)
        case "even":
            return np.linspace(*distribution.bounds, prod(shape)).reshape(shape)
    values = random.standard_normal(shape)
    while distribution.kind == "truncated_normal" and (outside := np.abs(values) > 2).any():
        values[outside] = random.standard_normal(outside.sum())
    return values * distribution.scale


def _sized(initialiser: Distribution, fan_in: int, fan_out: int) -> Distribution:
    """A named initialiser's distribution for one layer."""
    if initialiser.kind not in INITIALISERS:
        return initialiser
    if initialiser.kind == "zeros":
        return Distribution("constant", 0.0)
    family, _, form = initialiser.kind.partition("_")
    variance = {"default": 1 / 3, "xavier": 2 * fan_in / (fan_in + fan_out), "kaiming": 2, "lecun": 1}[family]
    deviation = sqrt(variance / fan_in)
    return Distribution(form or "uniform", deviation, (-sqrt(3) * deviation, sqrt(3) * deviation))


def initial_weights(network: Network, random: np.random.Generator) -> Arrays:
    """Parameters and running statistics. Norm layers start as the identity whatever the initialiser is."""
    assert network.init and network.bias_init
    weights = {}
    for layer in network:
        for name, shape in (layer.parameters | layer.statistics).items():
            if not layer.kind.normalises:
                outputs, inputs, *kernel = layer.parameters[f"{layer.name}.weight"]
                initialiser = network.init if name.endswith("weight") else network.bias_init
                values = sample(
                    _sized(initialiser, inputs * prod(kernel), outputs * prod(kernel)), shape, random
                )
            else:
                values = np.full(shape, name.endswith(("weight", "running_var")))
            weights[name] = values.astype(np.float32)
    return weights


def flatten(arrays: Mapping[str, Array], shapes: Mapping[str, Shape], suffix: str = "") -> Array:
    return np.concatenate([arrays[name + suffix].ravel() for name in shapes])


def unflatten(flat: Array, shapes: Mapping[str, Shape], suffix: str = "") -> Arrays:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        end = start + prod(shape)
        arrays[name + suffix], start = flat[start:end].reshape(shape), end
    return arrays
