"""Evaluating parsed formulas over anything with arithmetic: arrays, tensors or graph nodes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepmark.suite.aliases import Array, Formula
from stepmark.suite.spec.sources import Equation

FUNCTIONS = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt", "abs")
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
}
Differentiate = Callable[[Any, tuple[str, ...]], Any]


def evaluate(
    formula: Formula, values: Mapping[str, Any], library: Any, diff: Differentiate | None = None
) -> Any:
    """`library` has an attribute for each of FUNCTIONS, as the numpy module does."""
    operation = formula[0]
    if operation == "name":
        return values[formula[1]]
    if operation == "number":
        return formula[1]
    if operation == "diff":
        assert diff, "only residuals may hold derivatives"
        return diff(evaluate(formula[1], values, library, diff), formula[2:])
    operands = [evaluate(operand, values, library, diff) for operand in formula[1:]]
    return (ARITHMETIC.get(operation) or getattr(library, operation))(*operands)


def evaluate_numpy(formula: Formula, values: Mapping[str, Array]) -> Array:
    """In float64, and with the values' shape even where the formula is a constant."""
    arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
    with np.errstate(all="ignore"):
        result = evaluate(formula, arrays, np)
    return np.zeros(np.broadcast_shapes(*(array.shape for array in arrays.values()))) + result


def evaluate_columns(formulas: Sequence[Formula], names: Sequence[str], rows: Array) -> Array:
    """One column for each formula, from `rows` with one column for each name."""
    values = dict(zip(names, rows.T, strict=True))
    return np.stack([evaluate_numpy(formula, values) for formula in formulas], axis=1)


def solution(
    equation: Equation, point: Sequence[Any], outputs: Sequence[Any], library: Any
) -> dict[str, Any]:
    """The variables and the unknowns by name, from columns of the network's input and output."""
    variables = dict(zip(equation.variables, point, strict=True))
    raw = variables | dict(zip(equation.unknowns, outputs, strict=True))
    transformed = (evaluate(formula, raw, library) for formula in equation.transform)
    return variables | dict(zip(equation.unknowns, transformed, strict=True))


def operands(formula: Formula) -> list[Formula]:
    return [part for part in formula[1:] if isinstance(part, tuple)]


def parts(formula: Formula) -> Iterator[Formula]:
    """The formula and everything in it, innermost first."""
    for operand in operands(formula):
        yield from parts(operand)
    yield formula


def names_in(formula: Formula) -> set[str]:
    return {part[1] for part in parts(formula) if part[0] == "name"}


def order(formula: Formula, of: Sequence[str] | None = None) -> int:
    """The highest order of a derivative in the formula, or of one that reaches the names in `of`."""
    if of is not None and names_in(formula).isdisjoint(of):
        return 0
    own = len(formula) - 2 if formula[0] == "diff" else 0
    return own + max((order(operand, of) for operand in operands(formula)), default=0)


def summands(formula: Formula) -> list[Formula]:
    """The terms that are added or subtracted at the top level."""
    if formula[0] in ("add", "sub", "neg"):
        return [term for operand in operands(formula) for term in summands(operand)]
    return [formula]


def derivatives(formulas: Sequence[Formula]) -> dict[str, Formula]:
    """Each unknown's derivative that the formulas name, as users write it, lowest order first."""
    found = {
        f"{part[1][1]}_{''.join(part[2:])}": part
        for formula in formulas
        for part in parts(formula)
        if part[0] == "diff" and part[1][0] == "name"
    }
    return dict(sorted(found.items(), key=lambda item: len(item[1])))
