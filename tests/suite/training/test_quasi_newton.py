import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import rosen, rosen_der

from stepmark.suite.training.line_search import CURVATURE, SUFFICIENT_DECREASE, wolfe
from stepmark.suite.training.quasi_newton import HISTORY, LimitedMemory, QuasiNewton, SelfScaled


def rosenbrock(x):
    return float(rosen(x.astype(float))), rosen_der(x.astype(float))


def bfgs(inverse, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ inverse @ left.T + np.outer(s, s) / (s @ y)


@pytest.mark.parametrize("kind", ["lbfgs", "ssbfgs"])
def test_finds_the_minimum_and_then_stands_still(kind):
    search = QuasiNewton(kind, rosenbrock, np.full(10, -0.5))
    losses = [search.step() for _ in range(400)]
    np.testing.assert_allclose(search.x, 1, atol=1e-4)
    assert losses == sorted(losses, reverse=True) and search.stalled


@pytest.mark.parametrize("kind", ["lbfgs", "ssbfgs"])
def test_a_restored_search_goes_on_exactly(kind):
    first, second = (QuasiNewton(kind, rosenbrock, np.full(30, -0.5)) for _ in range(2))
    for _ in range(55):
        first.step()
    second.set_state(first.get_state())
    assert [first.step() for _ in range(40)] == [second.step() for _ in range(40)]


def moves(size, count):
    """Steps, and gradients before and after them, under a curvature that keeps changing."""
    random = np.random.default_rng(0)
    return [
        (random.uniform(0.5, 2), random.normal(size=size), random.uniform(0.3, 3, size)) for _ in range(count)
    ]


def test_self_scaled_is_the_textbook_formula():
    hessian, dense = SelfScaled(6), np.eye(6)
    for step, before, curvature in moves(6, 70):
        direction = -dense @ before
        s, y = step * direction, curvature * step * direction
        dense = bfgs(dense / min(1, y @ s / (s @ np.linalg.solve(dense, s))), s, y)
        np.testing.assert_allclose(
            hessian.update(step, direction, before, before + y), dense @ (before + y), rtol=1e-6
        )


def test_limited_memory_is_bfgs_over_its_last_pairs():
    hessian, pairs = LimitedMemory(80), []
    for step, direction, curvature in moves(80, HISTORY + 5):
        pairs.append((step * direction, curvature * direction))
        product = hessian.update(step, direction, np.zeros(80), pairs[-1][1])
    s, y = pairs[-1]
    dense = np.eye(80) * (s @ y) / (y @ y)
    for pair in pairs[-HISTORY:]:
        dense = bfgs(dense, *pair)
    np.testing.assert_allclose([product, hessian.times(s)], [dense @ y, dense @ s], atol=1e-9)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.integers(-7, 2), st.booleans())
def test_the_line_search_meets_wolfes_conditions(seed, exponent, strong):
    x = np.random.default_rng(seed).uniform(-2, 2, 4)
    loss, gradient = rosenbrock(x)
    slope = -gradient @ gradient
    trial = wolfe(rosenbrock, x, loss, gradient, -gradient, 10.0**exponent, strong)
    assert trial.step > 0 and trial.loss <= loss + SUFFICIENT_DECREASE * trial.step * slope
    assert (abs(trial.slope) if strong else -trial.slope) <= -CURVATURE * slope


def test_the_line_search_backs_away_from_nan():
    def cliff(x):
        return (float((x[0] - 1) ** 2), 2 * (x - 1)) if x[0] < 2 else (np.nan, np.full(1, np.nan))

    trial = wolfe(cliff, np.zeros(1), 1.0, np.array([-2.0]), np.ones(1), 1000.0, True)
    assert trial.loss < 0.9
