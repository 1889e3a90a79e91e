"""A trained model's predictions in the user's units, and its metrics on data that it has not seen."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod

import numpy as np

from stepmark.suite.adapter import Adapter, Runtime
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import Program, conditions_program, formulas_program
from stepmark.suite.spec.formula import solution
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.residuals import ResidualMetric

_VALUES_AT_ONCE = 2**23


def in_chunks(function: Callable[[Array], Array], x: Array, network: Network) -> Array:
    """Bounds the memory that evaluating takes, whatever the number of rows."""
    rows = max(1, _VALUES_AT_ONCE // sum(prod(layer.out_shape) for layer in network))
    return np.concatenate([function(x[start : start + rows]) for start in range(0, len(x), rows)])


class Scorer:
    def __init__(self, problem: Problem, runtime: Runtime, adapter: Adapter) -> None:
        self._problem, self._runtime, self._adapter = problem, runtime, adapter
        if equation := problem.spec.equation:
            self._residuals = formulas_program(problem.spec, equation.residuals)
            self._conditions = conditions_program(problem.spec) if len(equation.terms) > 1 else None

    def predict(self, x: Array) -> Array:
        """What the exported file should compute. Scaling and transforms are applied apart from its graph."""
        problem = self._problem
        scaled = problem.scaled(x).astype(np.float32)
        y = in_chunks(self._adapter.predict, scaled, problem.spec.network).astype(np.float64)
        if equation := problem.spec.equation:
            values = solution(equation, list(x.astype(np.float64).T), list(y.T), np)
            return np.stack([values[name] for name in equation.unknowns], axis=1)
        return problem.output_scaling.undo(y) if problem.output_scaling else y

    def residuals(self, weights: Arrays, points: Array) -> Array:
        """One column for each of the equation's residuals."""
        return self._columns(self._residuals, weights, points)

    def relative_residuals(self, weights: Arrays) -> dict[str, float]:
        """Each equation and condition by name, on fresh points and against the size of its own terms."""
        if not self._problem.spec.equation:
            return {}
        metric, program = self._residual_metric
        return metric.scores(self._columns(program, weights, metric.points))

    @cached_property
    def _residual_metric(self) -> tuple[ResidualMetric, Program]:
        metric = ResidualMetric(self._problem)
        formulas = {str(column): formula for column, formula in enumerate(metric.formulas)}
        return metric, formulas_program(self._problem.spec, formulas)

    def _columns(self, program: Program, weights: Arrays, points: Array) -> Array:
        evaluate = self._runtime.evaluator(program, weights)
        columns = in_chunks(
            lambda x: np.hstack(list(evaluate(x).values())), points, self._problem.spec.network
        )
        return columns.astype(np.float64)

    def condition_loss(self, weights: Arrays) -> float:
        if not self._conditions:
            return 0.0
        return float(self._runtime.evaluator(self._conditions, weights)(self._problem.train.x)["loss"])

    def metrics(self, residuals: Mapping[str, float]) -> dict[str, float]:
        """Of the adapter as it stands. `residuals` are its weights' relative ones, where they are wanted."""
        problem, metrics = self._problem, {}
        if problem.test.y.size:
            predicted = in_chunks(
                lambda x: self.predict(problem.inputs(x)), problem.test.x, problem.spec.network
            )
            score = class_metrics if problem.spec.loss == "cross_entropy" else value_metrics
            metrics = score(predicted, problem.test.y)
        if residuals:
            metrics["residual"] = float(np.max(list(residuals.values())))  # unlike max, it keeps a NaN
        return metrics


def class_metrics(logits: Array, labels: Array) -> dict[str, float]:
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return {
        "accuracy": float(np.mean(logits.argmax(axis=1) == labels)),
        "cross_entropy": float(losses.mean()),
    }


def value_metrics(predicted: Array, true: Array) -> dict[str, float]:
    error = predicted - true
    metrics = {"mse": float(np.mean(error**2)), "mae": float(np.mean(np.abs(error)))}
    # Nothing is relative to a solution that is zero everywhere.
    if size := np.linalg.norm(true):
        metrics["relative_l2"] = float(np.linalg.norm(error) / size)
    return metrics
