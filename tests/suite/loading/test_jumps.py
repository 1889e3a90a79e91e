"""A derivative across a jump is refused when the spec is loaded. Every other jump and kink is allowed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.suite.errors import InputError
from stepmark.suite.loading.specs import build_spec

SIGN = "(abs(x - a) / (x - a))"


def load(residual, a=0.4, **keys):
    table = {"domain": {"x": [0, 1], "t": [0, 2]}, "unknowns": ["u"], "constants": {"a": a}, "points": 8}
    model = {"mlp": [2, 4, 1], "activation": "tanh"}
    equation = table | {"residuals": [residual]} | keys
    return build_spec(
        "wall", {"model": model, "equation": equation, "train": [{"optimizer": "adam", "steps": 1}]}
    )


@pytest.mark.parametrize(
    ("residual", "place"),
    [
        (
            f"diff((1 + (0.1 - 1) * (1 + {SIGN}) / 2) * u_x, x)",
            "by x of an expression that jumps at x = 0.4.",
        ),
        (f"diff((300 + 1e-3 * {SIGN}) * u_x, x)", "jumps at x = 0.4."),
        ("diff((2 + (x - a) / sqrt((x - a)**2)) * u_x, x)", "jumps at x = 0.4."),
        ("diff((2 + (x - a) / (x**2 - 2 * a * x + a**2)**0.5) * u_x, x)", "jumps at x = 0.4."),
        ("diff((2 + (x - 0.5) / (abs(x - 0.5) + 1e-12)) * u_x, x)", "jumps at x = 0.5."),
        ("diff((2 + tanh(1e6 * (x - a))) * u_x, x)", "jumps at x = 0.4."),
        ("diff((2 + tanh(1 / (x - a))) * u_x, x)", "jumps at x = 0.4."),
        (f"diff((3 + {SIGN} - abs(x - a - 1e-5) / (x - a - 1e-5)) * u_x, x)", "jumps at x = 0.4"),
        ("diff((2 + abs(sin(9 * x + 1)) / sin(9 * x + 1)) * u_x, x)", "jumps at x = 0.237955."),
        ("diff((2 + diff(abs(x - a), x)) * u_x, x)", "jumps at x = 0.4."),
        ("u_t - diff(abs(x - a) * u, x, x)", "whose derivative by x jumps at x = 0.4."),
        ("u - diff(sqrt(abs(x - a)), x, x)", "whose derivative by x jumps at x = 0.4."),
        ("diff(abs(x - a)**3 * u, x, x, x, x)", "whose derivative by x, x, x jumps at x = 0.4."),
        ("diff(abs(x - t / 3 - a) * u, x, t)", "whose derivative by x jumps at t = "),
        ("diff(u * abs(t - 1.3) / (t - 1.3), t)", "by t of an expression that jumps at t = 1.3."),
        ("diff(u / (x - a), x)", "jumps at x = 0.4."),
        ("diff((2 + abs(u - 273) / (u - 273)) * u_x, x)", "jumps if the solution passes u = 273."),
        ("u_t - diff(abs(u), x, x)", "jumps if the solution passes u = 0."),
        ("u_t - diff(u_x / abs(u_x), x)", "jumps if the solution passes u_x = 0."),
    ],
)
def test_a_derivative_across_a_jump_is_refused(residual, place):
    with pytest.raises(InputError, match=r"^equation\.residuals: takes the derivative") as refusal:
        load(residual)
    assert place in str(refusal.value) and "solve another equation" in str(refusal.value)


@pytest.mark.parametrize(
    "residual",
    [
        f"u_xx - {SIGN}",
        f"(2 + {SIGN}) * u_xx",
        f"diff((2 + {SIGN}) * u_t, t)",
        "diff((2 + abs(x - 1.5) / (x - 1.5)) * u_x, x)",
        "diff((1 + abs(x - a)) * u_x, x)",
        f"diff((x - a) * {SIGN} * u_x, x)",
        "diff(abs(x - a) * u, x, t)",
        "diff(abs(x - a)**3 * u, x, x, x)",
        "diff(abs(x) * abs(1 - x) * u, x, x)",
        "diff((2 + tanh(500 * (x - a))) * u_x, x)",
        "diff(sin(x - a) / (x - a) * u, x, x, x, x)",
        "diff(sqrt(1e-3 + (x - a)**2) * u, x, x)",
        "diff(abs(u_x) * u_x, x)",
        "diff(u_x / sqrt(1 + u_x**2 + u_t**2), x)",
        "diff(u_x / u, x) + diff(log(u), t, t) + diff(u**1.5, x, x)",
        "diff(exp(-5000 / u) * u_x, x)",
        "diff(tanh(u) * u_x, x)",
        "diff(sqrt((x - 0.5)**2 + (t - 1)**2) * u, x, x)",
    ],
)
def test_other_jumps_and_kinks_are_allowed(residual):
    assert load(residual).equation.residuals


def test_a_small_inclusion_is_found():
    ball = "((x - a)**2 + (y - 0.7)**2 + (z - 0.2)**2 - 0.01**2)"
    with pytest.raises(InputError, match=r"jumps at x = 0\.[34]\d*, y = 0\.[67]\d*, z = 0\.[12]"):
        load(f"diff((2 + abs({ball}) / {ball}) * u_x, x)", domain={name: [0, 1] for name in "xyz"})


def test_a_kink_in_a_transform_counts():
    transform = {"u": "abs(x - a) * u"}
    assert load("u_x + u_tt", transform=transform).equation.transform
    with pytest.raises(InputError, match=r"jumps at x = 0\.4 \(through equation\.transform\)"):
        load("u_xx", transform=transform)


def test_only_where_the_formula_is_imposed_counts():
    flux = f"diff({SIGN} * u, x)"
    assert load(flux, residual_domain={"x": [0.5, 1]}).equation.residuals
    assert load("u_t", conditions=[{"at": {"x": 0}, "residual": flux, "points": 4}]).equation.residuals
    with pytest.raises(InputError, match=r"conditions\[1\]\.residual\[2\]: .* jumps at x = 0\.4"):
        load("u_t", conditions=[{"at": {"t": 0}, "residual": ["u", flux], "points": 4}])


@settings(max_examples=15)
@given(st.floats(0.01, 0.49), st.integers(-6, 6), st.integers(0, 3))
def test_a_power_of_the_distance_has_just_so_many_derivatives(share, exponent, power):
    length = 10.0**exponent
    keys = {"a": share * length, "domain": {"x": [0, length], "t": [0, 1]}}
    expression = f"u * (1 + {SIGN} * ((x - a) / {length})**{power})"
    if power:
        assert load(f"diff({expression}{', x' * power})", **keys).equation.residuals
    with pytest.raises(InputError, match="jumps at x"):
        load(f"diff({expression}{', x' * (power + 1)})", **keys)
