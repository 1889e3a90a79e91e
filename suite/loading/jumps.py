"""Refuses a derivative across a jump.

Such a derivative is zero on both sides and infinite between them, where no point falls. Training would
solve the equation without it, and no residual would show that.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from stepmark.suite.aliases import Array, Formula, Interval
from stepmark.suite.errors import InputError
from stepmark.suite.graph.nodes import Node, Value, ancestors
from stepmark.suite.spec.expansion import Expansion, Symbol, compute, symbols_in
from stepmark.suite.spec.formula import parts

LINES = 512
AIMED_LINES = 32
# A line through a cone's tip meets a jump in its slope, but one point is no surface.
LEAST_LINES = 4
GRID = np.linspace(0, 1, 513)
# As parts of a line's length. The wider takes a step too narrow for the scoring points to be a jump;
# the narrower tells apart jumps that lie close together.
GAPS = (5e-5, 5e-8)
# An unknown may take any value, so its lines run through sinh(-20) to sinh(20).
_UNKNOWN_RANGE = (-20.0, 20.0)
# A formula can only jump where the last operand of one of these is zero, or at a pole of tan.
_SWITCHING = ("abs", "step", "sqrt", "log", "div", "tanh", "exp")


def check_continuous(
    formula: Formula,
    variables: Sequence[str],
    transform: Mapping[str, Formula],
    boxes: Sequence[Sequence[Interval]],
) -> None:
    """A derivative of order n needs those below n to be continuous, along its variables and in the boxes."""
    expansion = Expansion(variables, tuple(transform), tuple(transform.values()))
    for part in dict.fromkeys(part for part in parts(formula) if part[0] == "diff"):
        for before, along in _steps(part[2:]):
            value = expansion.expand(("diff", part[1], *before))
            moved = [s for s in symbols_in(value) if s[0] == along or s[0] in transform]
            for box in boxes:
                for symbol in moved:
                    if place := _Lines(value, symbol, variables, box).jump():
                        what = f"whose derivative by {', '.join(before)}" if before else "that"
                        plain = Expansion(variables, tuple(transform)).expand(("diff", part[1], *before))
                        own = symbol in symbols_in(plain) and _Lines(plain, symbol, variables, box).jump()
                        raise InputError(
                            f"takes the derivative by {along} of an expression {what} jumps {place}"
                            f"{'' if own else ' (through equation.transform)'}. No point can see a "
                            "derivative across a jump, so training would solve another equation. Smooth the "
                            "jump with tanh, or give the expression an unknown of its own, as in "
                            "['q / k - u_x', 'q_x'] for diff(k * u_x, x)"
                        )


def _steps(by: Sequence[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each lower derivative on the way to this one, with a variable that it is then differentiated by."""
    for count in range(len(by)):
        for before in dict.fromkeys(combinations(by, count)):
            yield from ((before, name) for name in dict.fromkeys(by) if by.count(name) > before.count(name))


def _switches(value: Value) -> list[Node]:
    nodes = ancestors([value])
    found = [node.args[-1] for node in nodes if node.op in _SWITCHING]
    found += [node.args[0] for node in nodes if node.op == "pow"]
    found += [node.graph.node("cos", *node.args) for node in nodes if node.op == "tan"]
    return [node for node in dict.fromkeys(found) if isinstance(node, Node)]


def _distance(switch: Node, symbols: Mapping[Symbol, Array]) -> Array:
    return np.fmin(np.abs(compute([switch], symbols)[0]), np.inf)  # NaN counts as far away


class _Lines:
    """A value on lines along which one symbol moves. Positions on a line run from 0 to 1."""

    def __init__(self, value: Value, moved: Symbol, variables: Sequence[str], box: Sequence[Interval]):
        self._value, self._moved, self._variables = value, moved, variables
        self._ranges = dict(zip(variables, box, strict=True))
        self._random = random = np.random.default_rng(0)
        self._held = {
            symbol: random.permutation(np.linspace(*self._ranges[symbol[0]], 2 * LINES + 1)[1::2])
            if symbol[0] in variables
            else random.choice([-1, 1, 1], LINES) * random.lognormal(0, 4, LINES)
            for symbol in symbols_in(value)
        }

    def jump(self) -> str | None:
        """Where the value jumps, in words."""
        low, high = self._ranges.get(self._moved[0], _UNKNOWN_RANGE)
        for switch in _switches(self._value):
            symbols = symbols_in(switch)
            if low == high or self._moved not in symbols:
                continue
            self._aim(switch)
            lines, places = self._nearest_zero(switch)
            # 1 / u is fine, since a solution keeps away from such a pole. It can't from one of 1 / x.
            poles = all(name in self._variables for name, _ in symbols)
            found = self._jumps(lines, places, GAPS[0], poles) | self._jumps(lines, places, GAPS[1], False)
            if len(set(lines[found].tolist())) >= LEAST_LINES:
                point = self._symbols(lines[found][:1], places[found][:1, None])
                where = ", ".join(self._describe(symbol, point[symbol].item()) for symbol in sorted(symbols))
                return f"at {where}" if poles else f"if the solution passes {where}"
        return None

    def _describe(self, symbol: Symbol, value: float) -> str:
        name, orders = symbol
        low, high = self._ranges.get(name, _UNKNOWN_RANGE)
        by = "".join(self._variables[column] for column in orders)
        return f"{name}{'_' * bool(by)}{by} = {value if abs(value) > 1e-9 * (high - low) else 0:.6g}"

    def _symbols(self, lines: Array, positions: Array) -> dict[Symbol, Array]:
        low, high = self._ranges.get(self._moved[0], _UNKNOWN_RANGE)
        moved = low + positions * (high - low)
        held = {symbol: values[lines, None] for symbol, values in self._held.items()}
        return held | {self._moved: moved if self._moved[0] in self._variables else np.sinh(moved)}

    def _aim(self, switch: Node) -> None:
        """Moves some lines to where |switch| is least, as the others can miss a small inclusion."""
        lines = np.arange(AIMED_LINES)
        positions = self._random.random((AIMED_LINES, 1))
        for symbol in symbols_in(switch):
            if symbol != self._moved and symbol[0] in self._variables:
                low, high = self._ranges[symbol[0]]
                tried = self._symbols(lines, positions) | {symbol: low + GRID * (high - low)}
                best = GRID[_distance(switch, tried).argmin(1)] + self._random.normal(0, GRID[1], len(lines))
                self._held[symbol][lines] = low + np.clip(best, GRID[1], GRID[-2]) * (high - low)

    def _nearest_zero(self, switch: Node) -> tuple[Array, Array]:
        """Each local minimum of |switch| inside a line, as a zero may touch without a change of sign."""
        size = _distance(switch, self._symbols(np.arange(LINES), np.tile(GRID, (LINES, 1))))
        padded = np.pad(size, [(0, 0), (1, 1)], constant_values=np.inf)
        lines, columns = np.nonzero((size < padded[:, :-2]) & (size <= padded[:, 2:]))
        places, width = GRID[columns], GRID[1]
        while width > 1e-15:
            near = np.clip(places[:, None] + width * np.linspace(-1, 1, 17), 0, 1)
            best = _distance(switch, self._symbols(lines, near)).argmin(1)
            places, width = near[np.arange(len(near)), best], width / 8
        inside = np.abs(places - 0.5) < 0.5 - 1e-6
        return lines[inside], places[inside]

    def _jumps(self, lines: Array, places: Array, gap: float, poles: bool) -> Array:
        """Whether the difference between the two sides stays, or with `poles` grows, as the gap halves."""
        gaps = gap * 2.0 ** np.arange(4, -1, -1)
        left, right = (
            compute([self._value], self._symbols(lines, places[:, None] + side * gaps))[0] for side in (-1, 1)
        )
        with np.errstate(all="ignore"):
            across = right - left
            height = 2 * across[:, 1:] - across[:, :-1]  # without what a slope explains
            growth = height[:, 1:] / height[:, :-1]
            beside = np.abs(left[:, -1] - left[:, -2]) + np.abs(right[:, -1] - right[:, -2])
            rounding = 1e-11 * np.abs(left[:, -1]) + 0.05 * beside
            steady = (np.abs(growth / growth[:, :1] - 1) < 0.1).all(1) & (growth > 0.9).all(1)
            return steady & (np.abs(height[:, -1]) > rounding) & (poles | (growth < 1.1).all(1))
