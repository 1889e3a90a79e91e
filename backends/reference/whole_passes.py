"""Passes through a whole network or a user's module, and how far float32 strays in them."""

from dataclasses import dataclass
from functools import partial
from math import prod, sqrt

import numpy as np
import torch
from torch import Tensor

from stepmark.backends.pytorch.arrays import fill
from stepmark.backends.pytorch.graphs import Tensors
from stepmark.backends.pytorch.layers import OneLayer, criterion
from stepmark.backends.reference.kinks import Kinks, is_kinked
from stepmark.backends.reference.rounding import TIE_MARGIN, rounding_samples
from stepmark.backends.user_module.wrapper import UserModule
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.layer_cases import GRADIENT, checked_state, deviation, magnitude, masked_entries
from stepmark.suite.measure.layer_functions import input_names
from stepmark.suite.measure.parity import MARGIN, ROUNDOFF, dropout_masks
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.problem import Problem, generator

PRECISIONS = (torch.float64, torch.float32)


@np.errstate(over="ignore")
def narrowed(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def strays(found: Arrays, exact: Arrays) -> Arrays:
    return {name: deviation(found[name], value, finite_only=True) for name, value in exact.items()}


def largest_stray(value: Array, samples: list[Array]) -> Array:
    return np.max([np.maximum(ROUNDOFF * magnitude(value), 1e-37), *samples], axis=0)


@dataclass(frozen=True, eq=False)
class MeasuredPass:
    """The float64 results, and by name a `deviation` for each of the following."""

    exact: Arrays
    stray: Arrays  # of float32, without ties
    rounding: Arrays  # what is allowed for that
    ties: Arrays  # what is allowed for ties

    @property
    def widening(self) -> float:
        return max(float(self.ties[name][0] / self.rounding[name][0]) for name in self.exact)


class WholePasses:
    """Every pass starts from the checked state. Its results are rounded to float32."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._spec, self._network = problem, problem.spec, problem.spec.network
        self.state, self.masks = checked_state(problem), dropout_masks(problem)
        self.layers = {dtype: OneLayer(not self._spec.module, "cpu", dtype) for dtype in PRECISIONS}
        self._random = generator(problem.seed, "rounding")
        used = (layer for training in (True, False) for layer in self._network.in_mode(training))
        self._statistics = list({name: None for layer in used for name in layer.statistics})
        backwards = [name for layer in self._network.layers[::-1] for name in layer.parameters]
        self._parameters = list(dict.fromkeys([*backwards, *self._network.parameters]))

    @np.errstate(all="ignore")
    def moved(self, array: Array) -> Array:
        """By about one rounding error. Masked entries stay, since a mask's value is exact."""
        if array.dtype.kind != "f":
            return array
        result = np.asarray(self._random.random(array.shape, np.float32))
        result -= 0.5
        result *= 4 * ROUNDOFF
        result *= array
        result += array
        masked = masked_entries(array)
        np.copyto(result, array, where=~np.isfinite(result) | (False if masked is None else masked))
        return result

    def _mask(self, layer: Layer, dtype: torch.dtype) -> Tensor:
        # Scaled in the pass's own precision, as the module's dropout is.
        return torch.from_numpy(self.masks[layer.name] != 0).to(dtype) / (1 - layer.p)

    def loss(self, output: Tensor, rows: Array | None, kinks: Kinks | None = None) -> Tensor:
        y = self.layers[output.dtype].tensor(self._rows(rows)[1])
        if self._spec.loss == "mae" and kinks is not None:
            return kinks.through(
                "the loss", "abs", {"x": output - y}, lambda _, given: given["x"].abs()
            ).mean()
        return criterion(self._spec)(output, y)

    def _rows(self, rows: Array | None) -> tuple[Array, Array]:
        data = self.problem.training_rows(slice(None) if rows is None else rows)
        return data.x, data.y

    def _results(self, y: Tensor, loss: Tensor | None, tensors: Tensors) -> Arrays:
        """Gradients come from the last layer back. Of the statistics, only those that have changed count."""
        found = {"y": y}
        if loss is not None:
            weights = [tensors[name] for name in self._parameters]
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            found |= {
                "loss": loss,
                **{n + GRADIENT: g for n, g in zip(self._parameters, gradients, strict=True)},
            }
            del gradients
            found |= {name: tensors[name].detach().clone() for name in self._statistics}
        return {name: narrowed(found.pop(name).detach().numpy()) for name in list(found)}

    def changed(self, found: Arrays) -> Arrays:
        """Without the statistics that have stayed as they were."""
        same = {n for n in self._statistics if n in found and np.array_equal(found[n], self.state[n])}
        return {name: value for name, value in found.items() if name not in same}

    def network_pass(self, training: bool, rows: Array | None, dtype: torch.dtype, kinks: Kinks) -> Arrays:
        def tensor(array: Array) -> Tensor:
            return (
                self.layers[dtype].tensor(array)
                if dtype == torch.float64
                else torch.from_numpy(self.moved(array))
            )

        tensors = {name: tensor(self.state[name]).requires_grad_(training) for name in self._parameters}
        tensors |= {name: tensor(self.state[name]) for name in self._statistics}

        def compute(layer: Layer, precision: torch.dtype, given: Tensors) -> Tensor:
            return self.layers[precision].forward(layer, training, given)

        def apply(layer: Layer, *inputs: Tensor) -> Tensor:
            given = dict(zip(input_names(layer), inputs, strict=True))
            given |= {name: tensors[name] for name in layer.parameters | layer.statistics}
            if layer.type == "dropout" and training:
                given |= {f"{layer.name}.mask": self._mask(layer, dtype), "native_dropout": torch.zeros(())}
            if is_kinked(layer):
                return kinks.through(layer.name, layer.type, given, partial(compute, layer))
            return compute(layer, dtype, given)

        network = self._network.in_mode(training)
        y = network.forward(
            tensor(self._rows(rows)[0]), {each.name: partial(apply, each) for each in network}
        )
        return self._results(y, self.loss(y, rows, kinks) if training else None, tensors)

    def module_pass(
        self, module: UserModule, training: bool, rows: Array | None, dtype: torch.dtype
    ) -> Arrays:
        for name, tensor in module.tensors.items():
            fill(tensor, self.state[name])
        module.set_masks({each.name: self._mask(each, dtype) for each in self._network.of_type("dropout")})
        with torch.set_grad_enabled(training):
            y = module.train(training)(self.layers[dtype].tensor(self._rows(rows)[0]))
        return self._results(y, self.loss(y, rows) if training else None, module.tensors)

    def measure(self, training: bool, rows: Array | None) -> MeasuredPass:
        kinks = Kinks()
        exact = self.changed(self.network_pass(training, rows, torch.float64, kinks))

        def sample(tip: int) -> Arrays:
            kinks.tip = tip
            return strays(self.network_pass(training, rows, torch.float32, kinks), exact)

        samples = [sample(0) for _ in range(rounding_samples(self._spec))]
        tipped = [sample(tip) for tip in (1, -1) if kinks]
        # A kernel that adds n terms one after another strays about sqrt(n) times as far as torch's trees.
        terms = len(exact["y"]) * max(prod(layer.out_shape[1:]) for layer in self._network)
        margin = MARGIN + (sqrt(terms) / 2 if training else 0)
        stray = {
            name: largest_stray(value, [each[name] for each in samples]) for name, value in exact.items()
        }
        ties = {name: TIE_MARGIN * sum((each[name] for each in tipped), np.zeros(2)) for name in exact}
        return MeasuredPass(exact, stray, {name: margin * each for name, each in stray.items()}, ties)
