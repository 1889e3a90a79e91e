"""A worker's part in exporting: the framework's exporter, and the values that the file is held against."""

from pathlib import Path

from stepmark.backends.session import runtime
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array, Formula
from stepmark.suite.errors import Unsupported
from stepmark.suite.measure.exports import Digest, float64_ends, needing_onnx_packages
from stepmark.suite.measure.inference import forward_pass
from stepmark.suite.programs import Program, formulas_program, layers_program, model_program
from stepmark.suite.spec.problem import Problem

# No batch size that the file is verified at, and not 1, which exporters take for a constant.
EXPORT_BATCH = 3
# Protobuf's limit is 2 GiB, and the graph needs some of that.
MOST_BYTES = 2**31 - 2**24


def _check_size(program: Program, problem: Problem) -> None:
    size = sum(problem.weights[name].nbytes for name in program.inputs if name != "x")
    size += sum(4 * node.attrs[0].values.size for node in program.nodes if node.op == "constant")
    if size > MOST_BYTES:
        raise Unsupported(
            f"the model's weights take {size / 2**30:.2f} GiB, and a single ONNX file holds less than 2 GiB"
        )


def export(
    setup: Setup, problem: Problem, formulas: dict[str, Formula] | None, x: Array, path: Path
) -> dict[str, str]:
    program = formulas_program(problem.spec, formulas) if formulas else model_program(problem)
    _check_size(program, problem)
    rows = float64_ends(problem).enter(x[[0] * EXPORT_BATCH])
    with needing_onnx_packages():
        return runtime(setup).export(program, problem.weights, rows, path)


def prediction(setup: Setup, problem: Problem, x: Array) -> Array:
    return forward_pass(runtime(setup), problem, problem.weights)(x)


def formula_outputs(
    setup: Setup, problem: Problem, formulas: dict[object, Formula], x: Array
) -> dict[object, Array]:
    program = formulas_program(problem.spec, {str(key): formula for key, formula in formulas.items()})
    outputs = runtime(setup).evaluator(program, problem.weights)(x)
    return {key: outputs[str(key)] for key in formulas}


def layer_digests(setup: Setup, problem: Problem, x: Array) -> dict[str, Digest]:
    """By name, for each layer that gives floats."""
    program = layers_program(problem.spec, training=False)
    outputs = runtime(setup).evaluator(program, problem.weights)(problem.scaled(x))
    return {
        name.removesuffix(".output"): Digest.of(output)
        for name, output in outputs.items()
        if output.dtype.kind == "f"
    }
