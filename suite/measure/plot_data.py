"""What a trained model learnt, as a few numbers that a report can draw. Runs in the worker.

A picture's "kind" is "curve", "scatter", "classes", "solution_1d" or "solution_2d". It is empty for
random data, from which nothing can be learnt.
"""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.spec.formula import evaluate_columns
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.sources import Equation, FormulaData, RandomData, Samples, StoredData
from stepmark.suite.training.scoring import in_chunks

MAX_OUTPUTS = 3
MAX_CLASSES = 20
MAX_WEIGHTS = 40
IMAGES = 10
IMAGE_SIDE = 64
POINTS = 200
GRID_SIDE = 64


def picture(problem: Problem, predict: Callable[[Array], Array], weights: Arrays) -> dict[str, Any]:
    """`predict` takes rows as the ONNX file does, and answers in the user's units or with logits."""
    if isinstance(problem.spec.data, RandomData):
        return {}

    def predict_stored(rows: Array) -> Array:
        return in_chunks(lambda x: np.array(predict(problem.inputs(x))), rows, problem.spec.network)

    # A solution may be singular on an edge; what is not finite becomes null.
    with np.errstate(all="ignore"):
        if problem.spec.equation:
            return _solution(problem.spec.equation, predict_stored)
        if problem.spec.loss == "cross_entropy":
            return _classes(problem, predict)
        if len(problem.spec.network.layers[-1].out_shape) > 1:
            return _pooled_fit(problem, predict_stored)
        return _fit(problem, predict_stored) | _linear_weights(problem, weights)


def _numbers(values: Array, digits: int = 7) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in np.ravel(values)]


def _digits(problem: Problem) -> int:
    """Enough to keep apart the values of a column that float32 would lose."""
    scalings = (problem.input_scaling, problem.output_scaling)
    return 16 if any(scaling and scaling.is_float64 for scaling in scalings) else 7


def _spread(count: int, most: int) -> Array:
    """At most `most` evenly spaced indices, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _named(names: Sequence[str], count: int, prefix: str) -> list[str]:
    return list(names) if len(names) == count else [f"{prefix}{i}" for i in range(count)]


def _column_names(problem: Problem) -> tuple[list[str], list[str]]:
    data, network = problem.spec.data, problem.spec.network
    if isinstance(data, FormulaData):
        return list(data.inputs), list(data.outputs)
    assert isinstance(data, StoredData)
    output_prefix = "" if problem.spec.loss == "cross_entropy" else "y"
    return (
        _named(data.input_names, prod(network.in_shape[:1]), "x"),
        _named(data.output_names, network.layers[-1].out_shape[problem.spec.class_axis - 1], output_prefix),
    )


def _fit(problem: Problem, predict: Callable[[Array], Array]) -> dict[str, Any]:
    inputs, outputs = _column_names(problem)
    rows = _spread(len(problem.test.x), POINTS)
    x, true = problem.test.x[rows], problem.test.y[rows].reshape(len(rows), -1)
    is_curve = x.shape[1:] == (1,) and not problem.spec.network.takes_tokens
    at = np.linspace(x.min(), x.max(), POINTS)[:, None] if is_curve else x
    predicted, numbers = predict(at), partial(_numbers, digits=_digits(problem))
    panels = [
        {"name": name, "true": numbers(true[:, i]), "predicted": numbers(predicted[:, i])}
        for i, name in enumerate(outputs[:MAX_OUTPUTS])
    ]
    shared = {"outputs": panels, "output_count": len(outputs)}
    if is_curve:
        return {"kind": "curve", "input": inputs[0], "x": numbers(x), "curve_x": numbers(at), **shared}
    return {"kind": "scatter", **shared}


def _pooled_fit(problem: Problem, predict: Callable[[Array], Array]) -> dict[str, Any]:
    """For outputs such as images or sequences: values from all over them, in one panel."""
    rows = _spread(len(problem.test.x), IMAGES)
    true, predicted = problem.test.y[rows].ravel(), predict(problem.test.x[rows]).ravel()
    # Evenly spaced values could all lie on an image's edge.
    shown = generator(problem.seed, "picture").choice(len(true), min(len(true), POINTS), replace=False)
    numbers = partial(_numbers, digits=_digits(problem))
    panel = {"name": "y", "true": numbers(true[shown]), "predicted": numbers(predicted[shown])}
    return {"kind": "scatter", "outputs": [panel], "output_count": 1}


def _linear_weights(problem: Problem, weights: Arrays) -> dict[str, Any]:
    layers = problem.spec.network.layers
    if [layer.type for layer in layers] != ["linear"] or problem.spec.network.size > MAX_WEIGHTS:
        return {}
    weight = weights["layer1.weight"].astype(np.float64)
    bias = weights.get("layer1.bias", np.zeros(len(weight))).astype(np.float64)
    if scaling := problem.input_scaling:
        weight = weight / scaling.deviation
        bias = bias - (weight * scaling.mean).sum(axis=1)
    if scaling := problem.output_scaling:
        weight = weight * np.reshape(scaling.deviation, (-1, 1))
        bias = bias * scaling.deviation + scaling.mean
    inputs, outputs = _column_names(problem)
    rows = []
    for output, learnt in zip(outputs, np.column_stack([weight, bias.ravel()]), strict=True):
        true = _true_coefficients(problem, output)
        rows += [
            {"output": output, "input": name, "learnt": value, "true": true_value}
            for name, value, true_value in zip(
                [*inputs, None], _numbers(learnt, _digits(problem)), true, strict=True
            )
        ]
    return {"weights": rows}


def _true_coefficients(problem: Problem, output: str) -> list[float | None]:
    """An affine formula's weights and bias, found by fitting it exactly; nulls for any other data."""
    data, x = problem.spec.data, problem.test.x.astype(np.float64)
    unknown: list[float | None] = [None] * (x.shape[1] + 1)
    if not isinstance(data, FormulaData):
        return unknown
    y = evaluate_columns([data.outputs[output]], list(data.inputs), x).ravel()
    centre, width = x.mean(axis=0), x.std(axis=0)
    if not (width.all() and np.isfinite(y).all()):
        return unknown
    design = np.column_stack([(x - centre) / width, np.ones(len(x))])
    fitted, _, rank, _ = np.linalg.lstsq(design, y, rcond=None)
    rounding = 1e-11 * np.abs(y).max()
    if rank < design.shape[1] or np.abs(design @ fitted - y).max() > rounding:
        return unknown
    slopes = np.where(np.abs(fitted[:-1]) > rounding, fitted[:-1], 0) / width
    intercept = fitted[-1] - slopes @ centre
    noise_mean = np.mean(data.noise.bounds) if data.noise and data.noise.kind == "uniform" else 0.0
    return _numbers(np.append(slopes, (intercept if abs(intercept) > rounding else 0) + noise_mean))


def _classes(problem: Problem, predict: Callable[[Array], Array]) -> dict[str, Any]:
    spec, test, names = problem.spec, problem.test, _column_names(problem)[1]
    predicted = in_chunks(lambda x: predict(problem.inputs(x)).argmax(spec.class_axis), test.x, spec.network)
    true, predicted = test.y.ravel().astype(int), predicted.ravel()
    shown = np.sort(np.argsort(-np.bincount(true, minlength=len(names)), kind="stable")[:MAX_CLASSES])
    by_position = len(true) > len(test.x)
    # A module's four axes may be anything, so they count as an image only with an image's channels.
    are_images = (
        test.x.ndim == 4 and not spec.network.takes_tokens and not (spec.module and test.x.shape[1] > 4)
    )
    images = test.x[: IMAGES if are_images and not by_position else 0]
    return {
        "kind": "classes",
        "classes": [names[i] for i in shown],
        "class_count": len(names),
        "by_position": by_position,
        "confusion": [np.bincount(predicted[true == i], minlength=len(names))[shown].tolist() for i in shown],
        "images": [
            {"true": names[true[i]], "predicted": names[predicted[i]], **_thumbnail(image)}
            for i, image in enumerate(images)
        ],
    }


def _thumbnail(image: Array) -> dict[str, Any]:
    """A [C, H, W] image as base64 bytes in [H, W, 1 or 3] order."""
    stride = -(-max(image.shape[1:]) // IMAGE_SIDE)
    pixels = image[: 3 if len(image) == 3 else 1, ::stride, ::stride].transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        low, high = min(pixels.min(), 0), max(pixels.max(), 1)
        pixels = ((pixels - low) / (high - low) * 255).round().astype(np.uint8)
    return {"shape": list(pixels.shape), "pixels": b64encode(pixels.tobytes()).decode()}


def _solution(equation: Equation, predict: Callable[[Array], Array]) -> dict[str, Any]:
    true: Array | None = None
    if equation.reference:
        rows = _middle_slice(equation, equation.reference)
        points = equation.reference.x[rows]
        true = equation.reference.y[rows].reshape(len(rows), -1)
    else:
        points = _grid(equation)
        if equation.exact:
            true = evaluate_columns(equation.exact, equation.variables, points)
    predicted = predict(points)
    shown, layout = _layout(points[:, :2])
    outputs = []
    for i, name in enumerate(equation.unknowns[:MAX_OUTPUTS]):
        output: dict[str, Any] = {"name": name, "predicted": _numbers(predicted[shown, i], 5)}
        if true is not None:
            error = predicted[:, i] - true[:, i]
            output["error"] = _numbers(error[shown], 3)
            # From every point, since thinning the points may drop the worst.
            output["largest_error"] = float(np.abs(error[np.isfinite(error)]).max(initial=0))
        outputs.append(output)
    return {
        "kind": "solution_1d" if len(equation.variables) == 1 else "solution_2d",
        "variables": list(equation.variables[:2]),
        "slice": {
            name: _numbers(np.array([column.min(), column.max()]))
            for name, column in zip(equation.variables[2:], points.T[2:], strict=True)
        },
        "outputs": outputs,
        "output_count": len(equation.unknowns),
        **layout,
    }


def _grid(equation: Equation) -> Array:
    side = POINTS if len(equation.domain) == 1 else GRID_SIDE
    axes = [np.linspace(low, high, side) for low, high in equation.domain[:2]]
    axes += [np.array([(low + high) / 2]) for low, high in equation.domain[2:]]
    grids = np.broadcast_arrays(*np.meshgrid(*axes[:2], indexing="ij"), *axes[2:])
    return np.column_stack([grid.ravel() for grid in grids])


def _middle_slice(equation: Equation, reference: Samples) -> Array:
    """The reference's rows whose third and later variables lie nearest to the middle of the domain."""
    if len(equation.domain) <= 2:
        return np.arange(len(reference.x))
    rest, bounds = reference.x[:, 2:], np.array(equation.domain[2:])
    distance = np.abs((rest - bounds.mean(axis=1)) / np.ptp(bounds, axis=1)).sum(axis=1)
    on_plane = np.flatnonzero((rest == rest[distance.argmin()]).all(axis=1))
    is_layered = len(on_plane) >= 4
    return on_plane if is_layered else np.argsort(distance)[: max(POINTS, len(rest) // 10)]


def _layout(points: Array) -> tuple[Array, dict[str, Any]]:
    """The rows to draw and their coordinates: a grid's two axes, or else one pair for each point."""
    order = np.lexsort(points.T[::-1])
    if points.shape[1] == 1:
        shown = order[_spread(len(order), POINTS)]
        return shown, {"x": _numbers(points[shown])}
    x, y = (np.unique(column) for column in points.T)
    if len(x) * len(y) == len(points) == len(np.unique(points, axis=0)):
        across, down = _spread(len(x), GRID_SIDE), _spread(len(y), GRID_SIDE)
        shown = order.reshape(len(x), len(y))[np.ix_(across, down)].ravel()
        return shown, {"grid": True, "x": _numbers(x[across]), "y": _numbers(y[down])}
    shown = _spread(len(points), GRID_SIDE**2 // 2)
    return shown, {"grid": False, "x": _numbers(points[shown, 0]), "y": _numbers(points[shown, 1])}
