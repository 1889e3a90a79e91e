import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepmark.suite.errors import InputError
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.spec.formula import evaluate_numpy, order

SCOPE = Scope(("x", "t"), ("u",), {"lambda": 3.0, "µ": 0.5}, differentiable=True)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x**2", -4),
        ("2**-1 * x", 1),
        ("x / t / 2", 0.25),
        ("x - t - 1", -3),
        ("lambda * µ", 1.5),
        ("sqrt(t) + abs(-x) + cos(pi)", 3),
        ("1e-1 * x\n + t", 4.2),
        ("x − t", -2),
        (7, 7),
    ],
)
def test_value(text, value):
    found = evaluate_numpy(SCOPE.parse(text), {"x": np.full(3, 2), "t": np.full(3, 4)})
    assert found.tolist() == pytest.approx([value] * 3)


def test_derivatives_have_one_form():
    forms = {SCOPE.parse(text) for text in ("u_xxt", "u_txx", "diff(u, x, t, x)", "diff(diff(u_x, t), x)")}
    assert forms == {("diff", ("name", "u"), "x", "x", "t")}
    assert order(SCOPE.parse("diff(u * u_xx, t)")) == 3
    assert Scope(("x1", "x2"), ("u",), differentiable=True).parse("u_x2x1")[2:] == ("x1", "x2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "not allowed"),
        ("x.real", "not allowed"),
        ("[x][0]", "not allowed"),
        ("x % 2", "not allowed"),
        ("1j", "not allowed"),
        ("'text'", "not allowed"),
        ("x^2", r"write \*\* for a power"),
        ("u_t = u_xx", "write what should be zero"),
        ("2x", "can't read"),
        ("", "can't read"),
        ("sinn(x)", "did you mean 'sin'"),
        ("ln(x)", "did you mean 'log'"),
        ("lamda", "did you mean 'lambda'"),
        ("u_y", "unknown name 'u_y'"),
        ("u(x)", "not a function"),
        ("sin(x, t)", "one argument"),
        ("diff(u, 2)", "then variables"),
        ("u_xxxxx", "order 5; the limit is 4"),
        ("diff(u * u_xxx, t, t)", "order 5"),
        ("x / (1 - 1)", "divides by zero"),
        ("9**9**9**9", "not a finite"),
        ("log(0) * x", "not a finite"),
        ("(-2)**x", "not positive"),
        ("(" * 1000 + "x" + ")" * 1000, "can't read"),
        ("-" * 500 + "x", "nested more than"),
        ("x + " * 2000 + "x", "the limit is 4,000"),
    ],
)
def test_refusal(text, message):
    with pytest.raises(InputError, match=message):
        SCOPE.parse(text)


def test_an_ambiguous_shorthand_is_refused():
    with pytest.raises(InputError, match="several ways"):
        Scope(("x", "y", "xy"), ("u",), differentiable=True).parse("u_xy")


@given(st.text("xtu_ ()+-*/.,1e9sinpdf", max_size=14) | st.text(max_size=8))
def test_any_text_is_a_formula_or_a_clear_error(text):
    try:
        formula = SCOPE.parse(text)
    except InputError as error:
        assert str(error)
    else:
        assert formula[0] != "number" or math.isfinite(formula[1])
