"""The [equation] table as terms of the loss."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from stepmark.suite.aliases import Array, Formula, Interval
from stepmark.suite.errors import InputError, at, nearest
from stepmark.suite.loading.jumps import check_continuous
from stepmark.suite.loading.networks import interval
from stepmark.suite.loading.parsing import RESERVED, Scope
from stepmark.suite.loading.schema import Condition, EquationTable
from stepmark.suite.spec.formula import evaluate_columns, names_in, order, parts
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.sources import Equation, Term

Box = tuple[Interval, ...]


def check_names(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if not name.isidentifier() or name.startswith("__"):
            raise InputError(f"{name!r} can't be used in formulas; use letters, digits and underscores")
        if name in RESERVED or name in seen:
            raise InputError(f"the name {name!r} is already taken")
        seen.add(name)


def check_finite(formula: Formula, variables: Sequence[str], points: Array) -> None:
    """Checks every part of the formula that is known before training."""
    for part in parts(formula):
        known = (
            ("div", ("number", 1.0), part[2])
            if part[0] == "div" and names_in(part) - set(variables)
            else part
        )
        if names_in(known) <= set(variables) and not order(known):
            values = evaluate_columns([known], variables, points)[:, 0]
            # A large part may still be divided by another, so only the whole must fit float32.
            if (bad := ~(np.abs(values) < (3e38 if part is formula else np.inf))).any():
                point = ", ".join(
                    f"{name} = {x:.6g}" for name, x in zip(variables, points[bad][0], strict=True)
                )
                raise InputError(f"the formula is not finite at {point}")


def probe_points(box: Box, edges: bool = True) -> Array:
    """Points all over a box. Its ends, its middle and zero are added, where singularities like to sit."""
    low, high = np.array(box).T
    inside = np.random.default_rng(0).uniform(low, high, (1000, len(box)))
    if not edges:
        return inside
    marks = np.stack([low, high, (low + high) / 2, np.clip(0, low, high)])
    if len(box) > 4:
        return np.vstack([marks, inside])
    return np.vstack([list(product(*marks.T)), inside])


def _known(names: Iterable[str], valid: Sequence[str], what: str) -> None:
    for name in names:
        if name not in valid:
            raise InputError(f"{name!r} is not {what}; {nearest(name, valid)}")


def equation(table: EquationTable) -> Equation:
    variables, unknowns = tuple(table.domain), tuple(table.unknowns)
    with at("equation"):
        check_names([*variables, *unknowns, *table.constants])
    constants: dict[str, float] = {}
    for name, text in table.constants.items():
        with at(f"equation.constants.{name}"):
            constants[name] = Scope(constants=constants).number(text)
    scope = Scope(variables, unknowns, constants, differentiable=True)
    domain = _box(table.domain, "equation.domain", scope, {})

    plain = replace(scope, differentiable=False)
    transform = _by_unknown({name: name for name in unknowns} | table.transform, "transform", plain, domain)
    terms = [_residual_term(table, scope, domain)]
    for number, condition in enumerate(table.conditions, 1):
        terms.append(_condition_term(condition, number, scope, domain))
    _check_jumps(terms, variables, dict(zip(unknowns, transform, strict=True)))
    used = {name for term in terms for formula in term.residuals for name in names_in(formula)}
    if unused := [name for name in unknowns if name not in used]:
        raise InputError(f"equation.unknowns: no residual or condition uses {unused[0]!r}")

    if table.exact is not None and table.reference:
        raise InputError("equation: give either exact or reference")
    exact, reference = None, None
    if table.exact is not None:
        exact = _by_unknown(table.exact, "exact", plain, domain)
    if table.reference:
        from stepmark.suite.data.tables import load_reference

        with at("equation.reference"):
            reference = load_reference(Path(table.reference), variables, unknowns, table.decimal)
            for name, (low, high), values in zip(variables, domain, reference.x.T, strict=True):
                if (np.abs(values - np.clip(values, low, high)) > 1e-3 * (high - low)).any():
                    extent = f"from {values.min():g} to {values.max():g}"
                    raise InputError(f"{name} runs {extent}, outside the domain [{low:g}, {high:g}]")
    return Equation(variables, domain, unknowns, transform, tuple(terms), exact, reference)


def _check_jumps(terms: Sequence[Term], variables: Sequence[str], transform: Mapping[str, Formula]) -> None:
    for index, term in enumerate(terms):
        key = f"equation.conditions[{index}].residual" if index else "equation.residuals"
        for number, formula in enumerate(term.residuals, 1):
            with at(f"{key}[{number}]" if len(term.residuals) > 1 else key):
                check_continuous(formula, variables, transform, [box for box, _ in term.regions])


def _box(ranges: Mapping[str, Sequence[str]], key: str, scope: Scope, within: Mapping[str, Interval]) -> Box:
    box = dict(within)
    for name, bounds in ranges.items():
        with at(f"{key}.{name}"):
            _known([name], scope.variables, "a variable")
            low, high = box[name] = interval(bounds, scope)
            if within and (low < within[name][0] or high > within[name][1]):
                raise InputError(f"reaches outside the domain {list(within[name])}")
    return tuple(box.values())


def _by_unknown(texts: Mapping[str, str], key: str, scope: Scope, domain: Box) -> tuple[Formula, ...]:
    unknowns, formulas = scope.unknowns, []
    with at(f"equation.{key}"):
        _known(texts, unknowns, "an unknown")
    for name in unknowns:
        with at(f"equation.{key}.{name}"):
            if name not in texts:
                raise InputError("missing; give a formula for every unknown")
            formulas.append((replace(scope, unknowns=()) if key == "exact" else scope).parse(texts[name]))
            if key == "transform" and names_in(formulas[-1]).isdisjoint(unknowns):
                raise InputError("uses none of the network's outputs, so there is nothing to train")
            # An exact solution is only read inside the domain, so sin(x) / x is fine.
            check_finite(formulas[-1], scope.variables, probe_points(domain, edges=key != "exact"))
    return tuple(formulas)


def _residuals(
    texts: Sequence[str], key: str, scope: Scope, boxes: Sequence[Box], hint: str = ""
) -> tuple[Formula, ...]:
    formulas = []
    for number, text in enumerate(texts, 1):
        with at(f"{key}[{number}]" if len(texts) > 1 else key):
            formulas.append(scope.parse(text))
            if names_in(formulas[-1]).isdisjoint(scope.unknowns):
                example = f"{scope.unknowns[0]} - ({text})"
                raise InputError(f"uses no unknown; write what should be zero, such as {example!r}")
            try:
                check_finite(formulas[-1], scope.variables, np.vstack([probe_points(box) for box in boxes]))
            except InputError as error:
                raise InputError(f"{error}{hint}") from None
    return tuple(formulas)


def _residual_term(table: EquationTable, scope: Scope, domain: Box) -> Term:
    whole = dict(zip(scope.variables, domain, strict=True))
    box = _box(table.residual_domain, "equation.residual_domain", scope, whole)
    hint = "; if it is singular on an edge, keep its points away with residual_domain"
    residuals = _residuals(table.residuals, "equation.residuals", scope, [box], hint)
    weights = table.weights or [1.0] * len(residuals)
    if len(weights) != len(residuals):
        raise InputError(f"equation.weights: has {len(weights)} items for {len(residuals)} residuals")
    return Term("the equation", residuals, tuple(weights), ((box, table.points),))


def _condition_term(table: Condition, number: int, scope: Scope, domain: Box) -> Term:
    key = f"equation.conditions[{number}]"
    if (table.at is None) == (table.periodic is None):
        raise InputError(f"{key}: give either at or periodic")
    with at(f"{key}.{'periodic' if table.periodic else 'at'}"):
        if table.periodic is not None:
            _known([table.periodic], scope.variables, "a variable")
            places = [{table.periodic: repr(end)} for end in domain[scope.variables.index(table.periodic)]]
        faces = [_face(place, scope, domain) for place in table.at or places]
    wide = [face for face in faces if any(low < high for low, high in face)]
    points = table.points or 0
    if points < len(wide):
        raise InputError(f"{key}.points: {'too few' if points else 'missing'}; each face needs at least one")
    shares = iter(
        points // len(wide) + (i < points % len(wide) and not table.periodic) for i in range(len(wide))
    )
    regions = tuple((face, next(shares) if face in wide else 1) for face in faces)
    residuals = _residuals(table.residual, f"{key}.residual", scope, faces)
    return Term(
        f"condition {number}", residuals, (table.weight,) * len(residuals), regions, bool(table.periodic)
    )


def _face(place: Mapping[str, str], scope: Scope, domain: Box) -> Box:
    if not place:
        raise InputError("names no variable; write it as { x = 0 }")
    _known(place, scope.variables, "a variable")
    box = dict(zip(scope.variables, domain, strict=True))
    for name, text in place.items():
        value, (low, high) = scope.number(text), box[name]
        if not low <= value <= high:
            raise InputError(f"{name} = {value!r} is outside the domain [{low!r}, {high!r}]")
        box[name] = (value, value)
    return tuple(box.values())


def check_differentiable(network: Network, formulas: Iterable[Formula], unknowns: Sequence[str]) -> None:
    """Refuses layers through which the formulas' derivatives would be meaningless."""
    needed = max(order(formula, of=unknowns) for formula in formulas)
    for layer in network:
        place = f"model: layer {layer.position} ({layer.type})"
        if (highest := layer.kind.derivatives(layer)) < 0:
            raise InputError(f"{place}: an equation's solution must depend on its own point alone; remove it")
        if needed > highest:
            ordinal = {2: "second", 3: "third", 4: "fourth"}[needed]
            raise InputError(
                f"{place}: a {ordinal} derivative is needed, and {layer.type} has none at its kink, "
                "so training would learn nothing true; use tanh, sin, gelu, silu, sigmoid or softplus"
            )
