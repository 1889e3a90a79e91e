"""The float64 values of one forward and backward pass, and how far float32 may stray from them.

The allowance has two parts, both measured on this very model and batch:

- Rounding: the same pass in float32, several times over with every input moved by about one rounding error.
- Ties: where a ReLU's input or two pooled values lie within rounding of a tie, either side is right. The
  float32 passes are held to float64's choices, and two more passes tip every such tie one way and the other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod, sqrt

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.pytorch.layers import LOSSES, NetworkModule
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.measure.parity import MARGIN, ROUNDOFF, Expected, dropout_masks
from stepmark.suite.programs import probed_formulas
from stepmark.suite.spec import Spec
from stepmark.suite.spec.formula import evaluate, solution
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.sources import Equation

TIE_WIDTH = 4
TIE_MARGIN = 3


def rounding_samples(spec: Spec) -> int:
    """A scalar's error can be small by chance, so small models, where that matters, get more samples."""
    return 2 if spec.work_per_step > 2e7 else 3 if spec.work_per_step > 1e6 else 6


@contextmanager
def threads_for(spec: Spec) -> Iterator[None]:
    """Other workers start meanwhile, and threads that wait for each other then slow small passes a lot."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if spec.work_per_step > 1e9 else 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def formula_values(
    equation: Equation, network: Callable[[Tensor], Tensor], formulas: list[Formula], points: Tensor
) -> list[Tensor]:
    """By nested autograd, one variable at a time."""
    point = [column.detach().requires_grad_() for column in points.split(1, dim=1)]

    def diff(value: Tensor, by: tuple[str, ...]) -> Tensor:
        for variable in by:
            column = point[equation.variables.index(variable)]
            (value,) = torch.autograd.grad((value + 0 * column).sum(), column, create_graph=True)
        return value

    values = solution(equation, point, network(torch.cat(point, dim=1)).split(1, dim=1), torch)
    return [evaluate(formula, values, torch, diff) for formula in formulas]


class _Ties:
    """Records what each kink sees in float64, and makes later passes choose as that one did."""

    def __init__(self) -> None:
        self.seen: list[Tensor] = []
        self.widths: list[float] = []
        self.replay(None)

    def replay(self, tip: int | None) -> None:
        """None records. 0 repeats the choices and measures the rounding; 1 and -1 tip the near ties."""
        self._tip, self._next = tip, 0

    def through(self, layer: Layer | None, x: Tensor, y: Tensor) -> Tensor:
        """`layer` is None for the absolute value in a loss."""
        if self._tip is None:
            self.seen.append(x.detach())
            self.widths.append(0.0)
            return y
        number, self._next = self._next, self._next + 1
        exact = self.seen[number]
        if not self._tip:
            self.widths[number] = max(
                self.widths[number], TIE_WIDTH * float((x.detach() - exact).abs().max())
            )
        shift = self._tip * self.widths[number]
        if layer and layer.type == "max_pool2d":
            rows, columns = (
                torch.arange(size) % kernel for size, kernel in zip(x.shape[2:], layer.kernel, strict=True)
            )
            ranks = rows[:, None] * layer.kernel[1] + columns
            window = (layer.kernel, layer.stride, layer.padding)
            _, chosen = functional.max_pool2d(exact + shift * ranks.double(), *window, return_indices=True)
            return x.flatten(2).gather(2, chosen.flatten(2)).view_as(chosen)
        below = -1.0 if layer is None else layer.slope if layer.type == "leaky_relu" else 0.0
        left = layer.alpha * x.clamp(max=1).expm1() if layer and layer.type == "elu" else below * x
        return torch.where(exact + shift > 0, x, left)


class Passes:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._spec = problem, problem.spec
        self._random = generator(problem.seed, "rounding")
        self._ties: _Ties | None = None
        network, masks = self._spec.network, dropout_masks(problem)
        kinks = network.of_type("relu", "leaky_relu", "max_pool2d") + [
            e for e in network.of_type("elu") if e.alpha != 1
        ]
        self._has_kinks = bool(kinks) or self._spec.loss == "mae"
        self._modules = {
            dtype: NetworkModule(self._spec, "cpu", dtype) for dtype in (torch.float64, torch.float32)
        }
        for dtype, module in self._modules.items():
            for name, mask in masks.items():
                module.layers[name].mask = torch.tensor(mask, dtype=dtype)
            for layer in kinks:
                module.layers[layer.name].register_forward_hook(partial(self._at_kink, layer))
        self._samples = rounding_samples(self._spec)

    def _at_kink(self, layer: Layer | None, _: object, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        return self._ties.through(layer, inputs[0], y) if self._ties else y

    def _load(self, state: Arrays, x: Array, dtype: torch.dtype) -> tuple[NetworkModule, Tensor]:
        def moved(array: Array) -> Array:
            if dtype == torch.float64:
                return array
            return array * (
                1 + 4 * ROUNDOFF * (self._random.random(array.shape, np.float32) - 0.5).astype(np.float64)
            )

        module = self._modules[dtype]
        for name, tensor in module.tensors.items():
            fill(tensor, moved(state[name]))
        # Points stay where they are: one on an edge must not leave the domain.
        return module, torch.tensor(x if self._spec.equation else moved(x), dtype=dtype)

    def training(self, state: Arrays, rows: Array | None, probes: bool, dtype: torch.dtype) -> Arrays:
        """Any probes, the loss, the gradients from the last layer back, and the new running statistics."""
        data = self._problem.training_rows(slice(None) if rows is None else rows)
        module, x = self._load(state, data.x, dtype)
        found = module.outputs(x) if probes else {}
        if equation := self._spec.equation:
            for label, formula, span in probed_formulas(equation) if probes else ():
                (found[label],) = formula_values(equation, module, [formula], x[span])
            loss = x.new_zeros(())
            for term, span in equation.spans:
                residuals = formula_values(equation, module, list(term.residuals), x[span])
                for weight, r in zip(term.weights, residuals, strict=True):
                    half = len(r) // 2
                    loss = loss + weight * torch.mean((r[:half] - r[half:] if term.periodic else r) ** 2)
        else:
            output = list(found.values())[-1] if probes else module(x)
            y = torch.tensor(data.y, dtype=torch.int64 if self._spec.loss == "cross_entropy" else dtype)
            loss = LOSSES[self._spec.loss]()(output, y)
            if self._spec.loss == "mae":
                loss = self._at_kink(None, None, (output - y,), loss).mean()
        gradients = torch.autograd.grad(loss, list(module.weights.values()), materialize_grads=True)
        found["loss"] = loss
        by_name = dict(zip(module.weights, gradients, strict=True))
        for layer in reversed(list(self._spec.network)):
            found |= {f"{name}.gradient": by_name[name] for name in layer.parameters}
        if not probes:
            found |= {name: module.tensors[name] for name in self._spec.network.statistics}
        return {name: to_numpy(tensor) for name, tensor in found.items()}

    def evaluation(self, state: Arrays, x: Array, dtype: torch.dtype) -> Arrays:
        module, inputs = self._load(state, x, dtype)
        y = module.eval()(inputs)
        module.train()
        return {"prediction": to_numpy(y)}

    def expect(self, compute: Callable[[torch.dtype], Arrays], rows: int) -> tuple[Expected, float]:
        """Also returns how much ties widened the allowance, as a multiple of the rounding's."""
        ties = self._ties = _Ties()
        exact = compute(torch.float64)

        def strays(tip: int) -> dict[str, float]:
            ties.replay(tip)
            return {
                name: float(np.abs(value - exact[name]).max())
                for name, value in compute(torch.float32).items()
            }

        samples = [strays(0) for _ in range(self._samples)]
        tipped = [strays(tip) for tip in (1, -1) if self._has_kinks]
        self._ties = None
        # A kernel that adds n terms one after another strays about sqrt(n) times as far as torch's trees.
        terms = rows * max(prod(layer.in_shape[1:]) for layer in self._spec.network)
        rounding, widening = {}, 0.0
        for name, value in exact.items():
            stray = max(ROUNDOFF * float(np.abs(value).max()), 1e-37, *(sample[name] for sample in samples))
            summed = name == "loss" or name.endswith(".gradient") or self._spec.network.statistics
            plain = stray * (MARGIN + (sqrt(terms) / 2 if summed else 0))
            for_ties = TIE_MARGIN * sum(sample[name] for sample in tipped)
            rounding[name], widening = np.array(plain + for_ties), max(widening, for_ties / plain)
        return Expected(exact, rounding), widening
