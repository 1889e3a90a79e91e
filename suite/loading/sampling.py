"""Draws everything random for one seed, once, so that every backend gets the same numbers."""

import warnings
from collections.abc import Callable

import numpy as np

from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.spec import Spec
from stepmark.suite.spec.captured import ModuleSource
from stepmark.suite.spec.formula import evaluate_columns
from stepmark.suite.spec.network import Distribution
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.scaling import fit_scaling, input_type, output_type
from stepmark.suite.spec.sources import Equation, FormulaData, RandomData, Samples, StoredData, Term
from stepmark.suite.spec.weights import initial_weights, sample

TEST_POINTS = 10_000
EXAMPLE_ROWS = 4
_SCALED_ROWS = 1000


def draw(
    spec: Spec, seed: int, first_weights: Callable[[ModuleSource, int], Arrays] | None = None
) -> Problem:
    """A module draws its own weights, so a spec with one needs `first_weights`."""
    data = spec.data
    if isinstance(data, Equation):
        train, test = _collocation(data, seed), _solution_samples(data, seed)
    elif isinstance(data, FormulaData):
        train = _formula_samples(data, generator(seed, "training data"), fresh=False)
        test = _formula_samples(data, generator(seed, "test data"), fresh=True)
    elif isinstance(data, RandomData):
        train, test = (
            _random_samples(data, generator(seed, f"{part} data")) for part in ("training", "test")
        )
    else:
        train, test = _split(data, seed)
    if spec.module:
        assert first_weights
        weights = first_weights(spec.module.source, seed)
    else:
        weights = initial_weights(spec.network, generator(seed, "weights"))
    problem = Problem(spec, seed, weights, train, test)
    if not spec.standardize:
        return problem
    dtype = input_type(train.x)
    input_scaling = fit_scaling(problem.inputs(train.x, dtype), dtype)
    output_scaling = None if spec.loss == "cross_entropy" else fit_scaling(train.y, output_type(train.y))
    return Problem(spec, seed, problem.weights, train, test, input_scaling, output_scaling)


def example(data: FormulaData | RandomData | StoredData, standardize: bool) -> Array:
    """A few rows as the network sees them. Tokens include both extremes, to try an embedding's size."""
    random = generator(0, "example")
    if isinstance(data, RandomData):
        x = _random_values((EXAMPLE_ROWS, *data.x_shape), data.tokens, random)
        if data.tokens:
            x.flat[-1] = data.tokens - 1
        return x
    if isinstance(data, FormulaData):
        x = _formula_samples(data, random, fresh=True).x
    elif data.train.x.dtype == np.int64:
        parts = [part.x for part in (data.train, data.test) if part]
        ends = [x[find(x) // x[0].size] for x in parts for find in (np.argmin, np.argmax)]
        return np.stack([*data.train.x[: EXAMPLE_ROWS - 2], min(ends, key=np.min), max(ends, key=np.max)])
    else:
        x = data.inputs(data.train.x[: _SCALED_ROWS if standardize else EXAMPLE_ROWS], np.float64)
    rows = x[np.arange(EXAMPLE_ROWS) % len(x)]
    return (fit_scaling(x, np.float64).apply(rows) if standardize else rows).astype(np.float32)


def _random_values(shape: Shape, below: int | None, random: np.random.Generator) -> Array:
    return random.integers(below, size=shape) if below else random.standard_normal(shape, np.float32)


def _random_samples(data: RandomData, random: np.random.Generator) -> Samples:
    return Samples(
        _random_values((data.rows, *data.x_shape), data.tokens, random),
        _random_values((data.rows, *data.y_shape), data.classes, random),
    )


def _split(data: StoredData, seed: int) -> tuple[Samples, Samples]:
    if data.test:
        return data.train, data.test
    rows = np.split(generator(seed, "split").permutation(len(data.train.x)), [data.training_rows])
    train, test = (Samples(data.train.x[part], data.train.y[part]) for part in rows)
    return train, test


def _formula_samples(data: FormulaData, random: np.random.Generator, fresh: bool) -> Samples:
    count = TEST_POINTS if fresh else data.samples
    columns: list[Array] = []
    for source in data.inputs.values():
        if fresh and source.kind == "even":
            source = Distribution("uniform", bounds=source.bounds)
        column = sample(source, (count,), random)
        # Two even columns in the same order would lie on one line.
        columns.append(random.permutation(column) if columns and source.kind == "even" else column)
    x = np.stack(columns, axis=1)
    x = x.astype(input_type(x))
    y = evaluate_columns(list(data.outputs.values()), list(data.inputs), x)
    return Samples(x, y + sample(data.noise, y.shape, random) if data.noise else y)


def _term_points(term: Term, random: np.random.Generator) -> Array:
    from scipy.stats import qmc

    points, unit = [], None
    for box, count in term.regions:
        low, high = np.array(box).T
        free = low < high
        if free.any() and (unit is None or not term.periodic):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The balance properties")
                unit = qmc.Sobol(int(free.sum()), rng=random).random(count)
        region = np.tile(low, (count, 1))
        if free.any():
            region[:, free] += unit * (high - low)[free]
        points.append(region)
    return np.vstack(points)


def _collocation(equation: Equation, seed: int) -> Samples:
    terms = enumerate(equation.terms)
    x = np.vstack([_term_points(term, generator(seed, "points", number)) for number, term in terms])
    return Samples(x.astype(np.float32), np.empty((len(x), 0)))


def _solution_samples(equation: Equation, seed: int) -> Samples:
    if equation.reference:
        return equation.reference
    low, high = np.array(equation.domain).T
    x = generator(seed, "test data").uniform(low, high, (TEST_POINTS, len(low))).astype(np.float32)
    return Samples(x, evaluate_columns(equation.exact, equation.variables, x) if equation.exact else x[:, :0])
