"""How well a solution meets its equations and conditions, each against the size of its own terms.

A term is a derivative times the residual's slope by it. An unknown's value has no size of its own, as
kelvin and Celsius show, so its spread stands in. Scores therefore depend neither on units and offsets nor
on how a formula is written.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import inf, pi, prod

import numpy as np

from stepmark.suite.aliases import Array, Formula
from stepmark.suite.graph.nodes import Value
from stepmark.suite.spec.expansion import Expansion, Symbol, compute, slope, symbols_in
from stepmark.suite.spec.formula import evaluate_numpy, names_in
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.sources import Equation, Term

INNER_POINTS = 10_000
FACE_POINTS = 2_000
_LEAST_SPREAD = 1e-30
_NEWTON_STEPS = 12
Sizes = Mapping[str, float]


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


@dataclass(frozen=True, eq=False)
class _Requirement:
    """One formula that should be zero in one place."""

    name: str
    residual: Value
    slopes: dict[Symbol, Value]  # by each unknown and derivative in it
    rows: slice
    fixed: tuple[int, ...]  # the variables that its face fixes; none for an equation
    periodic: bool

    @property
    def unknowns(self) -> set[str]:
        return {name for name, _ in self.slopes}


@dataclass(frozen=True, eq=False)
class _Reading:
    """A requirement's residual and slopes, for one solution."""

    requirement: _Requirement
    residual: Array
    slopes: dict[Symbol, Array]
    values: dict[Symbol, Array]

    @cached_property
    def terms(self) -> dict[Symbol, float]:
        return {s: _rms(slopes * self.values[s]) for s, slopes in self.slopes.items() if s[1]}

    @cached_property
    def coefficients(self) -> dict[Symbol, float]:
        if self.requirement.fixed or len(self.slopes) == 1:
            return {symbol: _rms(slopes) for symbol, slopes in self.slopes.items()}
        # Medians, so that a coefficient such as 1 / x**2 near 0 can't excuse a residual elsewhere.
        return {symbol: float(np.median(np.abs(slopes))) for symbol, slopes in self.slopes.items()}


def _read(requirement: _Requirement, solution: Mapping[Symbol, Array]) -> _Reading:
    values = {symbol: column[requirement.rows] for symbol, column in solution.items()}
    residual, *slopes = compute([requirement.residual, *requirement.slopes.values()], values)
    if requirement.periodic:
        residual = np.subtract(*np.split(residual, 2))
    finite = (np.where(np.isfinite(column), column, 0.0) for column in slopes)
    return _Reading(requirement, residual, dict(zip(requirement.slopes, finite, strict=True)), values)


class ResidualMetric:
    """Scores run from 0 to 1, where 1 means that a residual is as large as anything in it."""

    def __init__(self, problem: Problem) -> None:
        assert problem.spec.equation
        self._equation = equation = problem.spec.equation
        expansion = Expansion(equation.variables, equation.unknowns)
        self._requirements: list[_Requirement] = []
        points: list[Array] = []
        for term in equation.terms:
            for where, fixed, drawn in _places(problem, equation, term):
                start = sum(map(len, points))
                points.append(drawn)
                for number, residual in enumerate(map(expansion.expand, term.residuals), 1):
                    slopes = {
                        s: slope(residual, s) for s in symbols_in(residual) if s[0] in equation.unknowns
                    }
                    name = _name(term, number, where)
                    rows = slice(start, start + len(drawn))
                    self._requirements.append(
                        _Requirement(name, residual, slopes, rows, fixed, term.periodic)
                    )
        self.points = np.vstack(points).astype(np.float32)
        self._symbols = sorted(
            {(name, ()) for name in equation.unknowns}.union(*(r.slopes for r in self._requirements))
        )
        # Where a condition gives an unknown's value on a whole face, as a variable's number.
        self._anchors = {
            (name, r.fixed[0])
            for r in self._requirements
            for name, orders in r.slopes
            if len(r.slopes) == len(r.fixed) == 1 and not (orders or r.periodic)
        }

    @property
    def formulas(self) -> list[Formula]:
        """The unknowns and derivatives that `scores` needs."""
        variables = self._equation.variables
        return [
            ("diff", ("name", name), *(variables[column] for column in orders)) if orders else ("name", name)
            for name, orders in self._symbols
        ]

    def scores(self, columns: Array) -> dict[str, float]:
        """From a column for each of `formulas`, with a row for each of `points`."""
        symbols = [*((name, ()) for name in self._equation.variables), *self._symbols]
        solution = dict(zip(symbols, np.hstack([self.points, columns]).T.astype(np.float64), strict=True))
        with np.errstate(all="ignore"):
            readings = [_read(requirement, solution) for requirement in self._requirements]
            sizes = self._sizes(solution, readings)
            shares = self._shares(readings, sizes)
            scores = {}
            for reading in readings:
                miss = _rms(reading.residual)
                scale = self._scale(reading, sizes, shares if reading.requirement.fixed else {})
                scores[reading.requirement.name] = miss and miss / max(miss, scale)
        return scores

    def _waves(self, reading: _Reading, sizes: Sizes) -> dict[Symbol, float]:
        """What each term would be if the unknown were half a sine wave across the domain."""
        rates = [pi / (high - low) for low, high in self._equation.domain]
        return {
            (name, orders): coefficient * sizes[name] * prod(rates[column] for column in orders)
            for (name, orders), coefficient in reading.coefficients.items()
            if name in sizes
        }

    def _scale(self, reading: _Reading, sizes: Sizes, shares: Mapping[tuple[str, int], float]) -> float:
        """The largest term of the unknowns in `sizes`.

        In u_xx = 0 a right solution leaves no term, so a wave's stands in. Along a variable with no value
        given at an end, an error need not vary at all, so only the weakest of those counts.
        """
        terms = [size for (name, _), size in reading.terms.items() if name in sizes]
        along: dict[int, float] = {}
        mixed = []
        for (name, orders), wave in self._waves(reading, sizes).items():
            wave *= min((shares.get((name, column), 1.0) for column in orders), default=1.0)
            if len(set(orders)) > 1:
                mixed.append(wave)
            elif not orders or (name, orders[0]) in self._anchors:
                terms.append(wave)
            if len(set(orders)) == 1 and wave:
                along[orders[0]] = max(wave, along.get(orders[0], 0.0))
        return max([*terms, min(along.values() or mixed, default=0.0)])

    def _shares(self, readings: list[_Reading], sizes: Sizes) -> dict[tuple[str, int], float]:
        """The part of an unknown's size that the equations leave room for along each variable.

        Across a thin plate that is little, and a slope that looks small there carries all the heat.
        """
        shares: dict[tuple[str, int], float] = {}
        for reading in readings:
            if not reading.requirement.fixed:
                scale = max(self._scale(reading, sizes, {}), _rms(reading.residual))
                for (name, orders), wave in self._waves(reading, sizes).items():
                    if len(set(orders)) == 1 and wave > scale:
                        shares[name, orders[0]] = min(scale / wave, shares.get((name, orders[0]), 1.0))
        return shares

    def _sizes(self, solution: dict[Symbol, Array], readings: list[_Reading]) -> Sizes:
        """Each unknown's spread or, if that is more, the least that it would need to balance what drives it.

        The second serves where a solution is flat, rightly or not. Unknowns are taken in turn, the most
        clearly driven first, with those still to come held constant.
        """
        inner = {name: solution[name, ()][:INNER_POINTS] for name in self._equation.unknowns}
        spreads = {name: max(float(values.std()), _LEAST_SPREAD) for name, values in inner.items()}
        levels = {name: self._level(name, solution) for name in inner}
        pending = {name: level for name, level in levels.items() if level is not None}
        sizes = {name: spreads[name] for name in inner if name not in pending}
        while pending:
            held, shortfalls = _held(solution, pending), dict.fromkeys(pending, inf)
            for reading in readings:
                if names := reading.requirement.unknowns & set(pending):
                    drive = self._drive(_read(reading.requirement, held), sizes, pending)
                    for name in names:
                        if drive and (own := self._scale(reading, {name: spreads[name]}, {})):
                            # A formula may be singular at a constant, which then is no solution.
                            shortfalls[name] = min(shortfalls[name], drive / own if drive < inf else 1.0)
            name = min(pending, key=shortfalls.__getitem__)
            level = pending.pop(name)
            # Where nothing drives it, a constant solves the problem and is the only size that it has.
            needed = spreads[name] * shortfalls[name] if shortfalls[name] < inf else abs(level) or 1.0
            sizes[name] = max(spreads[name], needed)
        return sizes

    def _drive(self, held: _Reading, sizes: Sizes, levels: Sizes) -> float:
        """The size of a residual's data, and of its terms in the unknowns that have a size."""
        rounding = 1e-12 * sum(
            _rms(slopes) * abs(levels.get(name, 0.0))
            for (name, orders), slopes in held.slopes.items()
            if not orders
        )
        data = _rms(held.residual)
        return max(0.0 if data <= rounding else data, self._scale(held, sizes, {}))

    def _level(self, name: str, solution: dict[Symbol, Array]) -> float | None:
        """The constant that an unknown would be if it were one. None: its transform says that it varies."""
        equation = self._equation
        transform = equation.transform[equation.unknowns.index(name)]
        if names_in(transform) != {name}:
            point = {variable: solution[variable, ()] for variable in equation.variables}
            built_in = evaluate_numpy(transform, point | dict.fromkeys(equation.unknowns, np.zeros(1)))
            return None if np.ptp(built_in) else float(built_in[0])
        level = float(solution[name, ()][:INNER_POINTS].mean())
        own = [r for r in self._requirements if r.unknowns == {name} and (name, ()) in r.slopes]
        for requirement in sorted((r for r in own if not r.periodic), key=lambda r: len(r.slopes))[:1]:
            for _ in range(_NEWTON_STEPS):
                reading = _read(requirement, _held(solution, {name: level}))
                slopes = reading.slopes[name, ()]
                step = np.mean(slopes * reading.residual) / np.mean(slopes**2)
                if not (step and np.isfinite(step)):
                    break
                level -= float(step)
        return level if abs(level) > _LEAST_SPREAD else 0.0


def _held(solution: Mapping[Symbol, Array], levels: Sizes) -> dict[Symbol, Array]:
    """The solution with some unknowns replaced by constants."""
    return {
        (name, orders): np.full_like(column, 0.0 if orders else levels[name]) if name in levels else column
        for (name, orders), column in solution.items()
    }


def _places(problem: Problem, equation: Equation, term: Term) -> Iterator[tuple[str, tuple[int, ...], Array]]:
    """Each place of a term in words, with the variables that are fixed there and fresh points on it."""
    if term is equation.terms[0]:
        yield "", (), problem.fresh_points(INNER_POINTS, "residual metric")
        return
    for face, _ in term.regions[:1] if term.periodic else term.regions:
        low, high = np.array(face).T
        fixed = tuple(np.flatnonzero(low == high).tolist())
        random = generator(problem.seed, f"residual metric, {term.label}")
        points = random.uniform(low, high, (FACE_POINTS if len(fixed) < len(face) else 1, len(face)))
        if term.periodic:
            opposite = points + (np.array(term.regions[1][0])[:, 0] - low)
            yield f", periodic in {equation.variables[fixed[0]]}", fixed, np.vstack([points, opposite])
        else:
            where = ", ".join(f"{equation.variables[column]} = {low[column]:.10g}" for column in fixed)
            yield f" at {where}", fixed, points


def _name(term: Term, number: int, where: str) -> str:
    if len(term.residuals) == 1:
        return term.label + where
    return f"{term.label} (residual {number}){where}" if where else f"equation {number}"
