"""The metric `residual`: small for a right solution and large for a wrong one, in any units."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.backends.session import Session
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.spec.expansion import Expansion, compute
from stepmark.suite.training.residuals import ResidualMetric

SQUARE = {"x": [0, 1], "y": [0, 1]}
STRIP = {"x": [0, 1], "t": [0, 1]}
# What training leaves in a good solution: no term of a right answer is ever exactly zero.
RIPPLE = "1e-5 * sin(3 * x + 1)"


def problem_of(domain, residuals, conditions, unknowns=("u",), steps=1, **keys):
    """A condition is a place, or a periodic variable's name, with its residuals."""
    tables = [
        {"periodic" if isinstance(place, str) else "at": place, "residual": residual, "points": 16}
        for place, residual in conditions
    ]
    equation = {"domain": domain, "unknowns": list(unknowns), "residuals": residuals, "points": 64}
    spec = {
        "model": {"mlp": [len(domain), 16, 16, len(unknowns)], "activation": "tanh"},
        "equation": equation | {"conditions": tables} | keys,
        "train": [{"optimizer": "lbfgs", "steps": steps}],
        "target": {"residual": 1e-2},
    }
    return draw(build_spec("test", spec), 0)


def scores(problem, *answers):
    """Of a formula for each unknown, in place of a network."""
    metric, equation = ResidualMetric(problem), problem.spec.equation
    expansion = Expansion(
        equation.variables, equation.unknowns, list(map(Scope(equation.variables).parse, answers))
    )
    point = {(name, ()): column for name, column in zip(equation.variables, metric.points.T, strict=True)}
    return metric.scores(np.stack(compute(list(map(expansion.expand, metric.formulas)), point), axis=1))


def rod(hot=450, cold=300, length=0.2, k=45, **keys):
    ends = [({"x": 0}, f"u - {hot}"), ({"x": length}, f"u - {cold}")]
    return problem_of({"x": [0, length]}, [f"{k} * u_xx"], ends, **keys)


WAVE = (
    STRIP,
    ["u_tt - 4 * u_xx"],
    [({"t": 0}, ["u - sin(pi * x) - 0.5 * sin(4 * pi * x)", "u_t"]), ([{"x": 0}, {"x": 1}], "u")],
)
LOW_NOTE, HIGH_NOTE = "sin(pi * x) * cos(2 * pi * t)", "0.5 * sin(4 * pi * x) * cos(8 * pi * t)"
ENDS = [{"x": 0}, {"x": 1}]
THIN = {"x": [0, 1], "y": [0, 1e-3]}
FLOW = ["u * u_x + v * u_y + p_x - u_xx - u_yy", "u * v_x + v * v_y + p_y - v_xx - v_yy", "u_x + v_y"]
COUETTE = (
    SQUARE,
    FLOW,
    [([{"y": 0}, {"y": 1}], ["u - y", "v"]), ("x", ["u", "v", "p"]), ({"x": 0, "y": 0}, "p - 1e5")],
    ("u", "v", "p"),
)

# The problem, a right answer, a wrong one, and what that one misses.
CASES = {
    "a missing note": (WAVE, [f"{LOW_NOTE} + {HIGH_NOTE}"], [LOW_NOTE], "condition 1 (residual 1) at t = 0"),
    "a start in motion": (
        WAVE,
        [f"{LOW_NOTE} + {HIGH_NOTE}"],
        [f"{LOW_NOTE} + {HIGH_NOTE} + 0.3 * sin(pi * x) * sin(2 * pi * t)"],
        "condition 1 (residual 2) at t = 0",
    ),
    "one term": (
        ({"x": [0, 1]}, ["u_xx"], [(ENDS, "u - x")]),
        ["x"],
        ["x + 0.3 * x * (1 - x)"],
        "the equation",
    ),
    "a zero at one end": (
        ({"x": [0, 1]}, ["u_xx + 2"], [(ENDS, "u")]),
        ["x * (1 - x)"],
        ["x * (1.1 - x)"],
        "condition 1 at x = 1",
    ),
    "an insulated end": (
        ({"x": [0, 1]}, ["u_xx + 2"], [({"x": 0}, "u - 300"), ({"x": 1}, "u_x")]),
        ["300 + x * (2 - x)"],
        ["300 + x * (1.5 - x)"],
        "condition 2 at x = 1",
    ),
    "a cooled end": (
        ({"x": [0, 1]}, ["u_xx"], [({"x": 0}, "u - 302"), ({"x": 1}, "u_x + 1 * u - 300")]),
        ["302 - x"],
        ["302 - 0.5 * x"],
        "condition 2 at x = 1",
    ),
    "periodic": (
        ({"x": [0, 1]}, ["u_xx + 4 * pi**2 * sin(2 * pi * x)"], [("x", ["u", "u_x"]), ({"x": 0}, "u - 300")]),
        ["300 + sin(2 * pi * x)"],
        ["300 + sin(2 * pi * x) + 0.3 * x"],
        "condition 1 (residual 1), periodic in x",
    ),
    "a constant": (({"x": [0, 1]}, ["u_xx"], [(ENDS, "u - 3")]), ["3"], ["3 - x"], "condition 1 at x = 1"),
    "zero": (({"x": [0, 1]}, ["u_xx - u"], [(ENDS, "u")]), ["0"], ["0.3 * sinh(x)"], "condition 1 at x = 1"),
    "a source left out": (
        ({"x": [0, 1]}, ["u_xx + 2"], [(ENDS, "u")]),
        ["x * (1 - x)"],
        ["0"],
        "the equation",
    ),
    "a steady state": (
        (STRIP, ["u_t - 1e-6 * u_xx"], [([{"t": 0}, *ENDS], "u - x")]),
        ["x + 1e-5 * t"],
        ["x + t * x * (1 - x)"],
        "the equation",
    ),
    "a product's derivative": (
        ({"x": [0, 1]}, ["diff((1 + x) * u_x, x)"], [(ENDS, "u - x")]),
        ["log(1 + x) / log(2)"],
        ["x"],
        "the equation",
    ),
    "a singular coefficient": (
        ({"x": [1e-3, 1]}, ["u_xx - 2 * u / x**2"], [([{"x": 1e-3}, {"x": 1}], "u - x**2")]),
        ["x**2 - " + RIPPLE],
        ["x**3"],
        "the equation",
    ),
    "a thin plate's source": (
        (THIN, ["u_xx + u_yy + 2"], [(ENDS, "u - x"), ([{"y": 0}, {"y": 1e-3}], "u_y")]),
        ["x * (2 - x)"],
        ["x"],
        "the equation",
    ),
    "a thin plate's heated face": (
        (THIN, ["u_xx + u_yy"], [(ENDS, "u - x"), ({"y": 0}, "u_y"), ({"y": 1e-3}, "u_y - 2e-3")]),
        ["x * (2 - x) + y**2"],
        ["x"],
        "condition 3 at y = 0.001",
    ),
    "a wall of two materials, by its flux": (
        (
            {"x": [0, 1]},
            ["q / (0.55 - 0.45 * abs(x - 0.4) / (x - 0.4)) - u_x", "q_x"],
            [(ENDS, "u - x")],
            ("u", "q"),
        ),
        ["(x + 4.5 * (x - 0.4 + abs(x - 0.4))) / 6.4", "1 / 6.4"],
        ["x", "1 / 6.4"],
        "equation 1",
    ),
    "a condition on part of a face": (
        (STRIP, ["u_t - u_xx"], [(ENDS, "u - x"), ({"t": 0}, "(1 + tanh(50 * (x - 0.8))) * (u - x)")]),
        ["x"],
        ["x + sin(pi * x) * exp(-pi**2 * t)"],
        "condition 2 at t = 0",
    ),
    "singular at a constant": (
        ({"x": [0, 1]}, ["u_x - 1e-12 / u_x"], [({"x": 0}, "u - 1")]),
        [f"1 + 1e-6 * x - {RIPPLE}"],
        [f"1.001 + 1e-6 * x - {RIPPLE}"],
        "condition 1 at x = 0",
    ),
    "unknowns that are flat": (COUETTE, ["y", "0", "1e5"], ["y", "0", "1e5 + y"], "equation 2"),
    "a weak coupling": (
        ({"x": [0, 1]}, ["u_xx + 2 + 1e-9 * v", "v_xx + 12 * u"], [(ENDS, ["u", "v"])], ("u", "v")),
        ["x * (1 - x)", "x**4 - 2 * x**3 + x"],
        ["x * (1 - x)", "x**4 - 2 * x**3 + 1.1 * x"],
        "condition 1 (residual 2) at x = 1",
    ),
}


@pytest.mark.parametrize(("problem", "right", "wrong", "missed"), CASES.values(), ids=CASES)
def test_right_scores_small_and_wrong_large(problem, right, wrong, missed):
    problem = problem_of(*problem)
    assert max(scores(problem, *(f"{answer} + {RIPPLE}" for answer in right)).values()) < 1e-3
    found = scores(problem, *(f"{answer} + {RIPPLE}" for answer in wrong))
    assert max(found, key=found.get) == missed and 0.05 < found[missed] <= 1


def test_a_flat_rod_misses_both_ends_by_half_their_difference():
    assert scores(rod(), "375") == {
        "the equation": 0,
        "condition 1 at x = 0": 0.5,
        "condition 2 at x = 0.2": 0.5,
    }


@settings(max_examples=20)
@given(st.integers(-9, 9), st.integers(-6, 6), st.integers(-9, 9), st.floats(-1e3, 1e3))
def test_units_and_offsets_change_no_score(degree, metre, watt, offset):
    def scored(degree, metre, watt, offset):
        problem = rod((450 + offset) * degree, (300 + offset) * degree, 0.2 * metre, 45 * watt)
        return scores(problem, f"{degree} * ({offset} + 440 - 730 * x / {metre} + sin(20 * x / {metre}))")

    found, usual = scored(10.0**degree, 10.0**metre, 10.0**watt, offset), scored(1, 1, 1, 0)
    assert list(found.values()) == pytest.approx(list(usual.values()), rel=1e-4)


def test_a_start_that_is_built_in_sets_the_size():
    problem = problem_of({"x": [0, 1]}, ["u_x + u"], [], transform={"u": "1e-6 * (1 + x * u)"})
    assert scores(problem, f"1e-6 * (exp(-x) + {RIPPLE})")["the equation"] < 1e-3
    assert scores(problem, "1e-6")["the equation"] > 0.5


def test_conditions_are_judged_on_points_that_were_not_trained_on():
    problem = problem_of(*WAVE)
    points = ResidualMetric(problem).points
    assert not set(map(tuple, points.tolist())) & set(map(tuple, problem.train.x.tolist()))
    assert (points[:, 1] == 0).sum() == (points[:, 0] == 1).sum() == 2000


@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
def test_a_trained_rod_meets_its_target_only_if_it_is_right(pool, backend):
    setup, met = Setup(backend, "eager" if backend == "pytorch" else "compiled", "cpu", 1), []
    with pool.start(setup) as worker:
        for hot, cold in ((450, 300), (0.45, 0.3)):
            problem = rod(hot, cold, k=45 if hot > 1 else 0.01, steps=100)
            session = worker.create(Session, problem, setup)
            trained = session.call(Session.train)
            ends = session.call(Session.predict, np.float32([[0], [0.1], [0.2]]))[:, 0]
            right = np.allclose(ends, [hot, (hot + cold) / 2, cold], rtol=0, atol=0.01 * (hot - cold))
            assert list(trained.residuals) == [
                "the equation",
                "condition 1 at x = 0",
                "condition 2 at x = 0.2",
            ]
            assert trained.metrics["residual"] == max(trained.residuals.values())
            met.append(problem.spec.meets_target(trained.metrics))
            assert right or not met[-1]
    assert met[-1]
