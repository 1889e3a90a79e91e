"""Text to formulas, against an allow-list. Python's parser builds the tree; nothing in it is ever run."""

import ast
import keyword
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

from stepmark.suite.aliases import Formula
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.spec.formula import FUNCTIONS, evaluate_numpy, operands, order

MAX_LENGTH = 4000
MAX_DEPTH = 150
MAX_ORDER = 4
RESERVED = (*FUNCTIONS, "pi", "diff")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
# `lambda` is a fine name for a constant, so keywords are marked as names before parsing.
_KEYWORDS = re.compile(rf"\b({'|'.join(keyword.kwlist)})\b")
_MARK = "__"


@dataclass(frozen=True)
class Scope:
    """The names that a formula may use. Derivatives are allowed only where `differentiable` is set."""

    variables: Sequence[str] = ()
    unknowns: Sequence[str] = ()
    constants: Mapping[str, float] = field(default_factory=dict)
    differentiable: bool = False

    def parse(self, text: str | float) -> Formula:
        """Raises InputError with the cause; the caller knows the place."""
        source = " ".join(str(text).replace("−", "-").split())
        if len(source) > MAX_LENGTH:
            raise InputError(f"the formula has {len(source):,} characters; the limit is {MAX_LENGTH:,}")
        if "^" in source:
            raise InputError(f"write ** for a power, not ^, in {source!r}")
        if "=" in source:
            raise InputError(f"{source!r} has an '='; write what should be zero, such as 'u_t - u_xx'")
        if "#" in source:
            raise InputError(f"{source!r} has a '#'; put comments outside the quotes")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(_KEYWORDS.sub(rf"{_MARK}\1", source), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InputError(f"can't read {source[:200]!r}: {cause} (a product needs its *)") from None
        formula = self._convert(tree, 0)
        if order(formula) > MAX_ORDER:
            raise InputError(f"a derivative of order {order(formula)}; the limit is {MAX_ORDER}")
        return formula

    def number(self, text: str | float) -> float:
        return float(Scope(constants=self.constants).parse(text)[1])

    def _convert(self, node: ast.expr, depth: int) -> Formula:
        if depth > MAX_DEPTH:
            raise InputError(f"the formula is nested more than {MAX_DEPTH} deep")
        formula: Formula
        match node:
            case ast.Constant(value=int(value) | float(value)):
                formula = ("number", float(value) if abs(value) < 1e300 else math.inf)
            case ast.Name(id=name):
                return self._name(name.removeprefix(_MARK))
            case ast.UnaryOp(op=ast.UAdd()):
                return self._convert(node.operand, depth + 1)
            case ast.UnaryOp(op=ast.USub()):
                formula = ("neg", self._convert(node.operand, depth + 1))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                sides = (self._convert(side, depth + 1) for side in (node.left, node.right))
                formula = (_OPERATORS[type(node.op)], *sides)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                formula = self._call(name, [self._convert(argument, depth + 1) for argument in node.args])
            case _:
                allowed = f"use numbers, names, + - * / **, and {', '.join(FUNCTIONS)}"
                raise InputError(f"{_text(node)!r} is not allowed in a formula; {allowed}")
        return _folded(formula, node)

    def _call(self, name: str, arguments: list[Formula]) -> Formula:
        if name == "diff":
            by = [argument[1] for argument in arguments[1:] if argument[0] == "name"]
            if not by or len(by) != len(arguments) - 1 or not set(by) <= set(self.variables):
                raise InputError("diff takes an expression and then variables, such as diff(u, x, x)")
            return self._derivative(arguments[0], by)
        if name not in FUNCTIONS:
            if name in (*self.variables, *self.unknowns, *self.constants):
                raise InputError(f"{name!r} is not a function; write {name} alone, or {name} * (...)")
            raise InputError(
                f"unknown function {name!r}; {nearest({'ln': 'log'}.get(name, name), FUNCTIONS)}"
            )
        if len(arguments) != 1:
            raise InputError(f"{name} takes one argument, not {len(arguments)}")
        return (name, *arguments)

    def _derivative(self, of: Formula, by: Sequence[str]) -> Formula:
        if not self.differentiable:
            raise InputError("derivatives are allowed only in residuals and conditions")
        if of[0] == "number":
            return ("number", 0.0)
        if of[0] == "diff":
            of, by = of[1], [*of[2:], *by]
        return ("diff", of, *sorted(by, key=self.variables.index))

    def _name(self, name: str) -> Formula:
        # Python's parser normalises names, so that µ and μ are one.
        known = {
            normalize("NFKC", known): known for known in (*self.variables, *self.unknowns, *self.constants)
        }
        if name in known:
            name = known[name]
            return ("number", self.constants[name]) if name in self.constants else ("name", name)
        if name == "pi":
            return ("number", math.pi)
        readings = [
            (unknown, by)
            for unknown in self.unknowns
            if name.startswith(f"{unknown}_") and len(name) < 100
            for by in _spellings(name[len(unknown) + 1 :], self.variables, 2 * MAX_ORDER)
            if by
        ]
        if len(readings) > 1:
            raise InputError(f"{name!r} can be read in several ways; write it with diff(...)")
        if readings:
            return self._derivative(("name", readings[0][0]), readings[0][1])
        slopes = [f"{u}_{x * n}" for u in self.unknowns for x in self.variables for n in (1, 2)]
        valid = [*known.values(), "pi", *(slopes if self.differentiable else [])]
        raise InputError(f"unknown name {name!r}; {nearest(name, valid)}")


def _spellings(text: str, variables: Sequence[str], most: int) -> list[list[str]]:
    """The ways to write `text` as a run of variables."""
    if not text or not most:
        return [] if text else [[]]
    return [
        [variable, *rest]
        for variable in variables
        if text.startswith(variable)
        for rest in _spellings(text[len(variable) :], variables, most - 1)
    ]


def _folded(formula: Formula, node: ast.expr) -> Formula:
    """Works out constant parts now, so that a framework never meets a function of a plain number."""
    inner = operands(formula)
    if formula[0] == "div" and inner[1] == ("number", 0.0):
        raise InputError(f"{_text(node)!r} divides by zero")
    if inner and all(operand[0] == "number" for operand in inner):
        names = {str(index): operand[1] for index, operand in enumerate(inner)}
        formula = ("number", float(evaluate_numpy((formula[0], *(("name", name) for name in names)), names)))
    if formula[0] == "number" and not abs(formula[1]) < 3e38:
        raise InputError(f"{_text(node)[:200]!r} is not a finite float32 number")
    if formula[0] == "pow" and inner[0][0] == "number" and inner[0][1] <= 0:
        raise InputError(f"{_text(node)!r} raises a number that is not positive to a varying power")
    return formula


def _text(node: ast.expr) -> str:
    return ast.unparse(node).replace(_MARK, "")
