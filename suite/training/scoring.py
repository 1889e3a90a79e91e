"""A trained model's predictions in the user's units, and its metrics on data that it has not seen."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import ceil, prod

import numpy as np

from stepmark.suite.adapter import Adapter, Runtime
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import Program, conditions_program, formulas_program
from stepmark.suite.spec.formula import solution
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.residuals import ResidualMetric

_VALUES_AT_ONCE = 2**23
_SAMPLE_ROWS = (256, 128, 64, 32, 16, 8, 4)
_SAMPLE_VALUES, _SAMPLE_MULTIPLICATIONS = 2**26, 2**33


def _values_per_row(network: Network) -> int:
    return sum(prod(layer.out_shape) for layer in network.in_mode(training=False))


def sample_rows(network: Network) -> int:
    """How many rows a trained model is compared with its ONNX file on."""
    most = min(
        _SAMPLE_VALUES // _values_per_row(network),
        _SAMPLE_MULTIPLICATIONS // (network.multiplications or 1),
        _VALUES_AT_ONCE // prod(network.layers[-1].out_shape),  # outputs are held several times, in float64
    )
    return next((rows for rows in _SAMPLE_ROWS if rows <= most), _SAMPLE_ROWS[-1])


def chunks(rows: Array, network: Network) -> list[Array]:
    """Bounds the memory that evaluating takes, whatever the number of rows.

    Sample rows stay together, since a module may mix its rows. None is left alone, since it may squeeze them.
    """
    most = max(sample_rows(network), _VALUES_AT_ONCE // _values_per_row(network))
    return np.array_split(rows, ceil(len(rows) / most))


def in_chunks(function: Callable[[Array], Array], x: Array, network: Network) -> Array:
    return np.concatenate([function(chunk) for chunk in chunks(x, network)])


class Scorer:
    def __init__(self, problem: Problem, runtime: Runtime, adapter: Adapter) -> None:
        self._problem, self._runtime, self._adapter = problem, runtime, adapter
        if equation := problem.spec.equation:
            self._residuals = formulas_program(problem.spec, equation.residuals)
            self._conditions = conditions_program(problem.spec) if len(equation.terms) > 1 else None

    def predict(self, x: Array) -> Array:
        """What the exported file should compute. Scaling and transforms are applied apart from its graph."""
        problem = self._problem
        network = problem.spec.network
        scaled = problem.scaled(x).astype(np.int64 if network.takes_tokens else np.float32)
        y = in_chunks(self._adapter.predict, scaled, network).astype(np.float64)
        y = y.reshape(len(x), *network.layers[-1].out_shape)  # a module may squeeze a single row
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
        if problem.spec.loss == "cross_entropy":
            metrics = self._class_metrics()
        elif problem.test.y.size:
            predicted = in_chunks(
                lambda x: self.predict(problem.inputs(x)), problem.test.x, problem.spec.network
            )
            metrics = value_metrics(predicted, problem.test.y)
        if residuals:
            metrics["residual"] = float(np.max(list(residuals.values())))  # unlike max, it keeps a NaN
        return metrics

    def _class_metrics(self) -> dict[str, float]:
        """Means over every position that has a label. Logits can be huge, so only a chunk's are held."""
        problem, spec, test = self._problem, self._problem.spec, self._problem.test
        totals = np.zeros(2)
        for x, labels in zip(chunks(test.x, spec.network), chunks(test.y, spec.network), strict=True):
            totals += _class_totals(self.predict(problem.inputs(x)), labels, spec.class_axis)
        accuracy, cross_entropy = (totals / test.y.size).tolist()
        return {"accuracy": accuracy, "cross_entropy": cross_entropy}


def _class_totals(logits: Array, labels: Array, axis: int) -> tuple[float, float]:
    """The number of right answers, and the sum of the losses."""
    with np.errstate(invalid="ignore"):  # a model that has diverged scores NaN
        shifted = logits - logits.max(axis, keepdims=True)
    chosen = np.take_along_axis(shifted, np.expand_dims(labels, axis), axis).sum()
    losses = np.log(np.exp(shifted, out=shifted).sum(axis)).sum() - chosen
    return float(np.sum(logits.argmax(axis) == labels)), float(losses)


def value_metrics(predicted: Array, true: Array) -> dict[str, float]:
    error = predicted - true
    metrics = {"mse": float(np.mean(error**2)), "mae": float(np.mean(np.abs(error)))}
    # Nothing is relative to a solution that is zero everywhere.
    if size := np.linalg.norm(true):
        metrics["relative_l2"] = float(np.linalg.norm(error) / size)
    return metrics
