"""Eager mode: torch.nn, torch.optim and nested autograd, with stock settings."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.pytorch.layers import NetworkModule, OneLayer, criterion
from stepmark.backends.user_module.wrapper import UserModule
from stepmark.suite.adapter import Plan
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.programs import probed_formulas
from stepmark.suite.records.results import Choices
from stepmark.suite.spec.formula import evaluate, order, solution
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.sources import Equation
from stepmark.suite.spec.weights import unflatten

OPTIMIZERS: dict[str, Callable[[Iterable[Tensor], Stage], torch.optim.Optimizer]] = {
    "sgd": lambda p, s: torch.optim.SGD(
        p, s.lr, s.momentum, weight_decay=s.weight_decay, nesterov=s.nesterov
    ),
    "adam": lambda p, s: torch.optim.Adam(p, s.lr, s.betas, s.eps, s.weight_decay),
    "adamw": lambda p, s: torch.optim.AdamW(p, s.lr, s.betas, s.eps, s.weight_decay),
}


def _columns(matrix: Tensor) -> list[Tensor]:
    return [matrix] if matrix.shape[1] == 1 else [matrix[:, i : i + 1] for i in range(matrix.shape[1])]


class Eager:
    steps_per_call = 1
    step_rounds_as_gradient = True

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._spec, self._device = problem.spec, device
        self._module = (UserModule if problem.spec.module else NetworkModule)(problem.spec, device)
        self._criterion = criterion(problem.spec)
        self.layer = OneLayer(not problem.spec.module, device)
        data = problem.training_rows()
        self._x, self._y = torch.from_numpy(data.x).to(device), torch.from_numpy(data.y).to(device)
        self.choices: Choices = {}
        if self._spec.equation:
            self.choices["derivatives"] = "nested autograd"
            if self._spec.network.of_type("layer_norm"):
                self.choices["layer_norm"] = "spelt out: the native kernel's third derivative is wrong"
            self.set_points(data.x)

    def begin(self, stage: Stage) -> None:
        self._stage = stage
        if not stage.searches_line:
            self._optimizer = OPTIMIZERS[stage.optimizer](self._module.weights.values(), stage)

    def run(self, plan: Plan) -> Array:
        optimizer, losses = self._optimizer, []
        (group,) = optimizer.param_groups
        batches = (
            [None] * len(plan.rates) if plan.rows is None else torch.from_numpy(plan.rows).to(self._device)
        )
        # The optimizer would not decay a weight that an equation's loss happens not to depend on.
        keep_zeros = bool(self._spec.equation and self._stage.weight_decay)
        for parameter in group["params"] if keep_zeros else ():
            parameter.grad = torch.zeros_like(parameter)
        for group["lr"], rows in zip(plan.rates.tolist(), batches, strict=True):
            optimizer.zero_grad(set_to_none=not keep_zeros)
            loss = self._loss(rows)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return to_numpy(torch.stack(losses))

    def _loss(self, rows: Tensor | None) -> Tensor:
        if equation := self._spec.equation:
            return self._equation_loss(equation)
        x, y = (self._x, self._y) if rows is None else (self._x[rows], self._y[rows])
        return self._criterion(self._module(x), y)

    def _equation_loss(self, equation: Equation) -> Tensor:
        losses = []
        for term, points in zip(equation.terms, self._points, strict=True):
            for weight, residual in zip(
                term.weights, self._formulas(equation, term.residuals, points), strict=True
            ):
                loss = (torch.sub(*residual.chunk(2)) if term.periodic else residual).square().mean()
                losses.append(loss if weight == 1 else weight * loss)
        return sum(losses[1:], losses[0])

    def _formulas(self, equation: Equation, formulas: Iterable[Formula], points: Tensor) -> list[Tensor]:
        # One backward pass gives the slopes along every variable, so each is made once.
        slopes: dict[Tensor, list[Tensor]] = {}

        def diff(value: Tensor, by: tuple[str, ...]) -> Tensor:
            for variable in by:
                if not value.requires_grad:
                    return torch.zeros_like(value)
                if value not in slopes:
                    ones = torch.ones_like(value)
                    (slope,) = torch.autograd.grad(
                        value, points, ones, create_graph=True, materialize_grads=True
                    )
                    slopes[value] = _columns(slope)
                value = slopes[value][equation.variables.index(variable)]
            return value

        values = solution(equation, _columns(points), _columns(self._module(points)), torch)
        return [evaluate(formula, values, torch, diff) for formula in formulas]

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        tensors = self._module.weights
        for name, array in unflatten(parameters, self._spec.network.parameters).items():
            fill(tensors[name], array)
        loss = self._loss(None if rows is None else torch.tensor(rows, device=self._device))
        gradients = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
        return loss.item(), to_numpy(torch.cat([gradient.reshape(-1) for gradient in gradients]))

    def _slots(self) -> dict[str, Tensor]:
        parameters = self._module.weights.items()
        return {
            f"{name}.{slot}": self._optimizer.state[p][slot]
            for name, p in parameters
            for slot in self._stage.slots
        }

    def get_state(self) -> Arrays:
        return {name: to_numpy(tensor) for name, tensor in (self._module.tensors | self._slots()).items()}

    def set_state(self, state: Arrays, step: int) -> None:
        for parameter in self._module.weights.values() if self._stage.slots else ():
            slots = {slot: torch.empty_like(parameter) for slot in self._stage.slots}
            self._optimizer.state[parameter] = slots | {"step": torch.tensor(float(step))}
        for name, tensor in (self._module.tensors | self._slots()).items():
            fill(tensor, state[name])

    def set_points(self, points: Array) -> None:
        assert self._spec.equation
        self._x = torch.tensor(points, device=self._device)
        self._points = [
            self._x[rows].requires_grad_(any(map(order, term.residuals)))
            for term, rows in self._spec.equation.spans
        ]

    def set_masks(self, masks: Arrays | None) -> None:
        tensors = {name: torch.tensor(mask, device=self._device) for name, mask in (masks or {}).items()}
        self._module.set_masks(tensors or None)

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def predict(self, x: Array) -> Array:
        with torch.no_grad():
            y = self._module.eval()(torch.tensor(x, device=self._device))
        self._module.train()
        return to_numpy(y)

    def probe(self, rows: Array | None) -> Arrays:
        found = self._module.outputs(self._x if rows is None else self._x[rows])
        if equation := self._spec.equation:
            for label, formula, span in probed_formulas(equation):
                (found[label],) = self._formulas(equation, [formula], self._x[span].requires_grad_())
        return {name: to_numpy(tensor) for name, tensor in found.items()}
