"""Parity's allowance for rounding, measured on the weights and rows that an ONNX file is verified with."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.reference.rounding import Passes, formula_values
from stepmark.backends.user_module.wrapper import UserModule
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.measure.exports import distance, verified_batch_sizes
from stepmark.suite.measure.parity import ROUNDOFF
from stepmark.suite.spec.problem import Problem, generator

MODULE_PASSES = 3


class _ColumnPasses(Passes):
    def columns(self, formulas: dict[str, Formula] | None, x: Array, dtype: torch.dtype) -> Arrays:
        """Each under a name of its own, so that a large column's allowance can't hide a small one's error."""
        weights, equation = self._problem.weights, self._problem.spec.equation
        if equation and formulas:
            module, points = self._load(weights, x, dtype)
            values = formula_values(equation, module, list(formulas.values()), points)
            y = np.hstack([to_numpy(value) for value in values])
        else:
            y = self.evaluation(weights, x, dtype)["prediction"]
        return {str(number): column for number, column in enumerate(y.T)}


def column_rounding(problem: Problem, formulas: dict[str, Formula] | None, x: Array) -> Array:
    """How far float32 may move each of an equation's formulas, or else each output of the bare network."""
    # Passes sizes its work by the training batch, and here the rows of `x` are the batch.
    spec = replace(problem.spec, stages=(replace(problem.spec.stages[0], batch=len(x)),))
    passes = _ColumnPasses(replace(problem, spec=spec))
    expected, _ = passes.expect(partial(passes.columns, formulas, problem.scaled(x)), 1)
    return np.array(list(expected.rounding.values()))


def _evaluate(module: UserModule, weights: Arrays, x: Array, move: Callable[[Array], Array]) -> Array:
    """Loads the weights each time, since a module may change its buffers even in evaluation mode."""
    for name, tensor in module.tensors.items():
        fill(tensor, move(weights[name]))
    with torch.no_grad():
        y = module.eval()(torch.tensor(x if module.network.takes_tokens else move(x)))
    return to_numpy(y).reshape(len(x), *module.network.layers[-1].out_shape)  # it may squeeze a single row


def _exact_outputs(problem: Problem, x: Array) -> dict[int, Array]:
    module, outputs = UserModule(problem.spec, "cpu", torch.float64), {}
    for size in reversed(verified_batch_sizes(len(x))):
        try:
            outputs[size] = _evaluate(module, problem.weights, x[:size], lambda array: array.astype(float))
        except (RuntimeError, IndexError, ValueError):
            if size > 1:
                raise
            outputs[size] = outputs[len(x)][:1]  # the module can't take a single row, but its file must
    return outputs


def module_outputs(problem: Problem, x: Array) -> tuple[dict[int, Array], Array]:
    """What the user's module itself gives in float64, by batch size, and how far each value for all of `x`
    strays in float32 passes whose weights and inputs are moved by about one rounding."""
    x, random = problem.scaled(x), generator(problem.seed, "rounding")
    exact = _exact_outputs(problem, x)

    def moved(array: Array) -> Array:
        shares = 4 * ROUNDOFF * (random.random(array.shape, np.float32) - np.float32(0.5))
        return np.asarray(array + array * shares, np.float32)

    module, strays = UserModule(problem.spec, "cpu"), ROUNDOFF * np.abs(exact[len(x)])
    for _ in range(MODULE_PASSES):
        np.maximum(strays, distance(_evaluate(module, problem.weights, x, moved), exact[len(x)]), out=strays)
    return exact, strays.astype(np.float32)
