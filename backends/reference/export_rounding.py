"""Parity's allowance for rounding, measured on the weights and rows that an ONNX file is verified with."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from stepmark.backends.pytorch.arrays import to_numpy
from stepmark.backends.reference.rounding import Passes, formula_values
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.spec.problem import Problem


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
