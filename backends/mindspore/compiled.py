"""Compiled mode: gathering, forward pass, backward pass and update as one jit graph.

A call into a graph costs as much as a small model's whole step, so small steps go several to a call.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from stepmark.backends.mindspore.ops import to_numpy
from stepmark.backends.mindspore.trainer import Trainer, row_numbers
from stepmark.suite.adapter import Plan
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.layer_cases import is_layered
from stepmark.suite.programs import loss_program, network_program
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.schedules import update_terms

UNROLL = 8
UNROLL_BELOW_WORK = 1e6
UNROLL_BELOW_OPS = 100


class Compiled(Trainer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        spec = self._spec
        self._program = loss_program(spec)
        small = spec.work_per_step < UNROLL_BELOW_WORK and len(self._program.nodes) < UNROLL_BELOW_OPS
        self.steps_per_call = UNROLL if small and not self._dropout else 1
        self._network = ms.jit(self._bound(network_program(spec)))
        self.reseed(1)
        self.choices |= {"graph": "the whole step, by jit", "steps_per_call": self.steps_per_call}
        if spec.equation:
            self.choices["derivatives"] = "Taylor mode, one pass for all points"

    def reseed(self, seed: int) -> None:
        """A dropout kernel takes its seed when it is built, so the graphs are built anew."""
        self._seed = seed
        self._loss_and_gradients = self._differentiated(self._program)
        self._steps, self._gradient = cache(self._steps_graph), cache(self._gradient_graph)
        self._probe = cache(lambda: self._prober(ms.jit))

    def _steps_graph(self, stage: Stage, count: int) -> Callable[..., Tensor]:
        loss_and_gradients, update, x, y = self._loss_and_gradients, self._update, self._x, self._y

        def batches(data: Tensor, rows: Tensor | None) -> Any:
            if rows is None:
                # Read once: each reading of a Parameter in a graph that assigns makes a copy.
                return (ops.stop_gradient(data),) * count
            return (ops.gather(data, rows[0], 0),) if count == 1 else ops.unstack(ops.gather(data, rows, 0))

        def steps(terms: Tensor, rows: Tensor | None) -> Tensor:
            numbers = ops.unstack(terms)
            xs, ys = batches(x, rows), batches(y, rows)
            losses: tuple[Tensor, ...] = ()
            for i in range(count):
                loss, gradients = loss_and_gradients(xs[i], ys[i])
                update(gradients, numbers[3 * i], numbers[3 * i + 1], numbers[3 * i + 2])
                losses += (loss,)
            return ops.stack(losses)

        return ms.jit(steps)

    def _gradient_graph(self) -> Callable[..., Tensor]:
        loss_and_gradients, weights = self._loss_and_gradients, self._weights
        shapes = tuple(self._spec.network.parameters.values())
        ends = np.cumsum([0, *map(prod, shapes)]).tolist()
        spans, count = tuple(zip(ends, ends[1:], strict=False)), len(shapes)  # noqa: RUF007

        def gradient(parameters: Tensor, x: Tensor, y: Tensor) -> Tensor:
            for i in range(count):
                ops.assign(weights[i], parameters[spans[i][0] : spans[i][1]].reshape(shapes[i]))
            loss, gradients = loss_and_gradients(x, y)
            flat: tuple[Tensor, ...] = (loss.reshape((1,)),)
            for i in range(count):
                flat += (gradients[i].reshape((-1,)),)
            return ops.concat(flat)

        return ms.jit(gradient)

    def run(self, plan: Plan) -> Array:
        terms, start, losses = update_terms(self._stage, plan), 0, []
        while start < len(terms):
            count = self.steps_per_call if len(terms) - start >= self.steps_per_call else 1
            rows = None if plan.rows is None else row_numbers(plan.rows[start : start + count])
            losses.append(self._steps(self._stage, count)(Tensor(terms[start : start + count].ravel()), rows))
            start += count
        return np.concatenate([to_numpy(loss) for loss in losses])

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        if is_layered(self._spec) and not self._stage.searches_line:
            # Only parity asks, and holds the compiled step to this. Op by op, it costs no second compilation.
            return super().gradient(parameters, rows)
        both = to_numpy(self._gradient()(Tensor(parameters), *self._batch(row_numbers(rows))))
        return float(both[0]), both[1:]

    def predict(self, x: Array) -> Array:
        return to_numpy(self._network(Tensor(x), None)[0])

    def probe(self, rows: Array | None) -> Arrays:
        return self._probe()(rows)
