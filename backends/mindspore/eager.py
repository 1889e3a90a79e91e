"""Eager (PyNative) mode: mindspore.nn cells and MindSpore's autograd, op by op."""

import mindspore as ms
import numpy as np
from mindspore import Tensor

from stepmark.backends.mindspore.layers import LOSSES, NetworkCell
from stepmark.backends.mindspore.one_layer import native_layer
from stepmark.backends.mindspore.ops import native_dropout, to_numpy
from stepmark.backends.mindspore.trainer import Trainer, row_numbers
from stepmark.suite.adapter import LayerCall, Plan
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import loss_program, network_program
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.schedules import update_terms


class Eager(Trainer):
    def __init__(self, problem: Problem) -> None:
        spec = problem.spec
        # A captured module has no cells: its ops are called one by one.
        cell = self._cell = None if spec.module else NetworkCell(spec)
        super().__init__(problem, None if cell is None else cell.tensors)
        if spec.equation:
            self.choices["derivatives"] = "Taylor mode, op by op: nested eager derivatives can be wrong"
        if cell is None:
            self._network = self._bound(network_program(spec))
        if cell is None or spec.equation:
            self._loss_and_gradients = self._differentiated(loss_program(spec))
        else:
            criterion = LOSSES[spec.loss]()
            self._loss_and_gradients = ms.value_and_grad(
                lambda x, y: criterion(cell(x), y), None, self._weights
            )

    def run(self, plan: Plan) -> Array:
        losses = []
        for number, terms in enumerate(update_terms(self._stage, plan)):
            rows = None if plan.rows is None else row_numbers(plan.rows[number])
            loss, gradients = self._loss_and_gradients(*self._batch(rows))
            self._update(gradients, *(Tensor(np.array(term)) for term in terms))
            losses.append(loss)
        # Ops run in order, so this also waits for the last update.
        return to_numpy(ms.ops.stack(losses))

    def set_masks(self, masks: Arrays | None) -> None:
        if self._cell is None:
            super().set_masks(masks)
            return
        for layer in self._spec.network.of_type("dropout"):
            self._cell.layers[layer.name].mask = masks and Tensor(masks[layer.name])

    def reseed(self, seed: int) -> None:
        if self._cell is None:
            self._seed = seed
            self._loss_and_gradients = self._differentiated(loss_program(self._spec))
            return
        for number, layer in enumerate(self._spec.network.of_type("dropout")):
            self._cell.layers[layer.name].dropout = native_dropout(layer.p, seed, number)

    def predict(self, x: Array) -> Array:
        if self._cell is None:
            return to_numpy(self._network(Tensor(x), None)[0])
        y = self._cell.set_train(False)(Tensor(x))
        self._cell.set_train()
        return to_numpy(y)

    def layer(self, call: LayerCall) -> Arrays:
        return super().layer(call) if self._cell is None else native_layer(self._cell, call)

    def probe(self, rows: Array | None) -> Arrays:
        if self._cell is None or self._spec.equation:
            return self._prober()(rows)
        x, _ = self._batch(row_numbers(rows))
        return {name: to_numpy(y) for name, y in self._cell.outputs(x).items()}
