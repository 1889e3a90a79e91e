"""How far rounding can move each column of an exported model, measured without the float64 reference."""

import numpy as np

from stepmark.backends.session import runtime
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.graph.nodes import Node, Value
from stepmark.suite.measure.exports import LOGISTIC_OPS, distance
from stepmark.suite.measure.parity import MARGIN, ROUNDOFF
from stepmark.suite.programs import Program, formulas_program, network_program
from stepmark.suite.spec.problem import Problem, generator

PASSES = 6


def _program(problem: Problem, formulas: dict[str, Formula] | None) -> Program:
    return formulas_program(problem.spec, formulas) if formulas else network_program(problem.spec)


def _columns(setup: Setup, program: Program, weights: Arrays, x: Array) -> Array:
    return np.hstack(list(runtime(setup).evaluator(program, weights)(x).values()))


def column_rounding(setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array) -> Array:
    """Stands in for the reference's measurement: float32 passes, with every weight and input moved by about
    one rounding, are held against the pass that moves none."""
    program, random, x = _program(problem, formulas), generator(problem.seed, "rounding"), problem.scaled(x)

    def moved(array: Array) -> Array:
        return (array * (1 + 2 * ROUNDOFF * random.uniform(-1, 1, array.shape))).astype(np.float32)

    unmoved = _columns(setup, program, problem.weights, x)
    strays = [ROUNDOFF * unmoved]
    for _ in range(PASSES):
        weights = {name: moved(array) for name, array in problem.weights.items()}
        strays.append(_columns(setup, program, weights, moved(x)) - unmoved)
    return MARGIN * np.abs(strays).max((0, 1))


def logistic_strays(setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array) -> Array:
    """How far each value moves if the logistic function is off by a rounding of 1, even near zero."""
    program = _program(problem, formulas)
    copies: dict[Value, Node] = {}
    for node in program.nodes:
        graph, operands = node.graph, tuple(copies.get(operand, operand) for operand in node.args)
        copy = graph.shaped(node.op, operands, node.attrs, node.shape) if operands else node
        if node.op in LOGISTIC_OPS:
            shift = (
                graph.shaped("mul", (operands[0], ROUNDOFF), (), node.shape)
                if node.op == "silu"
                else ROUNDOFF
            )
            copy = graph.shaped("add", (copy, shift), (), node.shape)
        copies[node] = copy
    shifted = Program({name: copies[node] for name, node in program.outputs.items()})
    one, other = (_columns(setup, each, problem.weights, problem.scaled(x)) for each in (program, shifted))
    return distance(one, other)
