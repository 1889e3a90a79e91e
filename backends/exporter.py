"""A worker's part in exporting: the framework's exporter, and the values that the file is held against."""

from pathlib import Path

import numpy as np

from stepmark.backends.session import runtime
from stepmark.suite.adapter import Setup
from stepmark.suite.exports import float64_ends, needing_onnx_packages
from stepmark.suite.inference import forward_pass
from stepmark.suite.problem import Problem, generator
from stepmark.suite.programs import formulas_program, layers_program, model_program, network_program
from stepmark.suite.spec import Array, Arrays, Formula

# No batch size that the file is verified at, and not 1, which exporters take for a constant.
EXPORT_BATCH = 3
ROUNDOFF, MARGIN, PASSES = 2.0**-24, 32, 6


def export(
    setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array, path: Path
) -> dict[str, str]:
    program = formulas_program(problem.spec, formulas) if formulas else model_program(problem)
    rows = float64_ends(problem).enter(x[[0] * EXPORT_BATCH])
    with needing_onnx_packages():
        return runtime(setup).export(program, problem.weights, rows, path)


def prediction(setup: Setup, problem: Problem, x: Array) -> Array:
    return forward_pass(runtime(setup), problem, problem.weights)(x)


def formula_outputs(setup: Setup, problem: Problem, formulas: dict[str, Formula], x: Array) -> Arrays:
    return runtime(setup).evaluator(formulas_program(problem.spec, formulas), problem.weights)(x)


def layer_outputs(setup: Setup, problem: Problem, x: Array) -> Arrays:
    program = layers_program(problem.spec, training=False)
    return runtime(setup).evaluator(program, problem.weights)(problem.scaled(x))


def column_rounding(setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array) -> Array:
    """Stands in for the reference's measurement: float32 passes, with every weight moved by about one
    rounding, are held against the pass that moves none."""
    program = formulas_program(problem.spec, formulas) if formulas else network_program(problem.spec)
    random = generator(problem.seed, "rounding")

    def columns(reach: float) -> Array:
        weights = {
            name: (array * (1 + random.uniform(-reach, reach, array.shape))).astype(np.float32)
            for name, array in problem.weights.items()
        }
        return np.hstack(list(runtime(setup).evaluator(program, weights)(problem.scaled(x)).values()))

    unmoved = columns(0)
    strays = [columns(2 * ROUNDOFF) - unmoved for _ in range(PASSES)]
    return MARGIN * np.abs([ROUNDOFF * unmoved, *strays]).max((0, 1))
