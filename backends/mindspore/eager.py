"""Eager (PyNative) mode: mindspore.nn cells and MindSpore's autograd, op by op."""

import mindspore as ms
import numpy as np
from mindspore import Tensor

from stepmark.backends.mindspore.layers import LOSSES, NetworkCell
from stepmark.backends.mindspore.ops import native_dropout, to_numpy
from stepmark.backends.mindspore.trainer import Trainer, fill, row_numbers
from stepmark.suite.adapter import Plan
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import loss_program
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.weights import unflatten
from stepmark.suite.training.schedules import update_terms


class Eager(Trainer):
    def __init__(self, problem: Problem) -> None:
        self._cell = NetworkCell(problem.spec)
        super().__init__(problem, self._cell.tensors)
        network, criterion = self._cell, LOSSES[self._spec.loss]()
        if self._spec.equation:
            self.choices["derivatives"] = "Taylor mode, op by op: nested eager derivatives can be wrong"
            program = self._bound(loss_program(self._spec))

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return program(x, y)[0] if self._spec.equation else criterion(network(x), y)

        self._loss_and_gradients = ms.value_and_grad(loss, None, self._weights)

    def run(self, plan: Plan) -> Array:
        losses = []
        for number, terms in enumerate(update_terms(self._stage, plan)):
            rows = None if plan.rows is None else row_numbers(plan.rows[number])
            loss, gradients = self._loss_and_gradients(*self._batch(rows))
            self._update(gradients, *(Tensor(np.array(term)) for term in terms))
            losses.append(loss)
        # Ops run in order, so this also waits for the last update.
        return to_numpy(ms.ops.stack(losses))

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        for name, value in unflatten(parameters, self._spec.network.parameters).items():
            fill(self._tensors[name], value)
        loss, gradients = self._loss_and_gradients(*self._batch(row_numbers(rows)))
        return float(to_numpy(loss)), np.concatenate([to_numpy(gradient).ravel() for gradient in gradients])

    def set_masks(self, masks: Arrays | None) -> None:
        for layer in self._spec.network.of_type("dropout"):
            self._cell.layers[layer.name].mask = masks and Tensor(masks[layer.name])

    def reseed(self, seed: int) -> None:
        for number, layer in enumerate(self._spec.network.of_type("dropout")):
            self._cell.layers[layer.name].dropout = native_dropout(layer.p, seed, number)

    def predict(self, x: Array) -> Array:
        y = self._cell.set_train(False)(Tensor(x))
        self._cell.set_train()
        return to_numpy(y)

    def probe(self, rows: Array | None) -> Arrays:
        if self._spec.equation:
            return self._prober()(rows)
        x, _ = self._batch(row_numbers(rows))
        return {name: to_numpy(y) for name, y in self._cell.outputs(x).items()}
