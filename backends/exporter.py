"""A worker's part in exporting: the framework's exporter, and the values that the file is held against."""

from pathlib import Path

from stepmark.backends.session import runtime
from stepmark.suite.adapter import Setup
from stepmark.suite.problem import Problem
from stepmark.suite.programs import Program, formulas_program, layers_program, model_program
from stepmark.suite.spec import Array, Arrays, Formula

# No batch size that the file is verified at, and not 1, which exporters take for a constant.
EXPORT_BATCH = 3


def _program(problem: Problem, formulas: dict[str, Formula] | None) -> Program:
    return formulas_program(problem.spec, formulas) if formulas else model_program(problem)


def export(
    setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array, path: Path
) -> dict[str, str]:
    return runtime(setup).export(_program(problem, formulas), problem.weights, x[[0] * EXPORT_BATCH], path)


def outputs(setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array) -> Arrays:
    return runtime(setup).evaluator(_program(problem, formulas), problem.weights)(x)


def layer_outputs(setup: Setup, problem: Problem, x: Array) -> Arrays:
    scaled = problem.input_scaling.apply(x) if problem.input_scaling else x
    return runtime(setup).evaluator(layers_program(problem.spec, training=False), problem.weights)(scaled)
