"""From trained weights to a verified ONNX file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stepmark.backends import exporter, float32_rounding, worker_only
from stepmark.backends.process.worker import WorkerError, cause_of
from stepmark.runs.pool import SharedWorker, WorkerPool
from stepmark.suite.aliases import Arrays, Formula
from stepmark.suite.errors import InputError, NotInstalled, Unsupported, at
from stepmark.suite.files import replacing
from stepmark.suite.loading.equations import check_differentiable
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.measure.exports import LOGISTIC_OPS, Expectation, expectation, float64_ends, sample_inputs
from stepmark.suite.programs import unknown_formulas
from stepmark.suite.records.results import Onnx
from stepmark.suite.spec import Spec
from stepmark.suite.spec.formula import summands
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.sources import Samples, StoredData


def output_formulas(spec: Spec, names: tuple[str, ...]) -> dict[str, Formula]:
    """Unknowns, derivatives such as u_xx, and residuals. "residual" stands for all of a system's."""
    if not (equation := spec.equation):
        raise InputError(f"--outputs: {spec.name} has no equation, so its only output is y")
    residuals = equation.residuals
    scope = Scope(equation.variables, equation.unknowns, differentiable=True)
    formulas: dict[str, Formula] = {}
    for name in names:
        with at(f"--outputs {name}"):
            if name == "residual" or name in residuals:
                formulas |= {name: residuals[name]} if name in residuals else residuals
            elif name == "x" or not name.isidentifier() or name in (*equation.variables, "pi"):
                raise InputError(
                    "an output is an unknown, a derivative such as u_xx, or residual, and x is the input"
                )
            else:
                formulas[name] = scope.parse(name)
                check_differentiable(spec.network, [formulas[name]], equation.unknowns)
    return formulas


def without_data(problem: Problem) -> Problem:
    """Exporting needs no rows, and a data set can be large."""
    none, spec = Samples(np.empty(0), np.empty(0)), problem.spec
    if isinstance(spec.data, StoredData):
        spec = replace(spec, data=replace(spec.data, train=none, test=None))
    return replace(problem, spec=spec, train=none, test=none)


def expected_outputs(
    pool: WorkerPool, backend: str, problem: Problem, formulas: dict[str, Formula] | None
) -> Expectation:
    """Derivatives are held against float64 autograd; everything else against the framework that exports."""
    x, framework, bare = sample_inputs(problem), pool.framework(backend), without_data(problem)
    if not formulas:
        return expectation(problem, x, framework.call(exporter.prediction, framework.setup, bare, x))
    terms = {
        (name, term): term for name in formulas for term in summands(formulas[name]) if term[0] != "number"
    }
    wanted: dict[object, Formula] = dict([*formulas.items(), *terms.items()])
    try:
        values = pool.reference().call(worker_only.trajectory.formulas, bare, wanted, x)
    except NotInstalled:
        values = framework.call(exporter.formula_outputs, framework.setup, bare, wanted, x)
    # A residual is a small difference of large terms, so its scale is that of the largest.
    scales = {name: max(np.abs(values[key]).max() for key in terms if key[0] == name) for name in formulas}
    return Expectation(x, {name: values[name] for name in formulas}, scales)


def _rounding(
    pool: WorkerPool,
    backend: str,
    problem: Problem,
    formulas: dict[str, Formula] | None,
    expected: Expectation,
) -> Arrays:
    """How far rounding can move each column of each output, in the user's units."""
    equation = problem.spec.equation
    framework = pool.framework(backend)
    arguments = (problem, formulas or (unknown_formulas(equation) if equation else None), expected.x)
    try:
        reference = pool.reference()
    except NotInstalled:
        columns = framework.call(float32_rounding.column_rounding, framework.setup, *arguments)
    else:
        columns = reference.call(worker_only.export_rounding.column_rounding, *arguments)
    if problem.spec.network.of_type(*LOGISTIC_OPS):
        logistic = framework.call(float32_rounding.logistic_rounding, framework.setup, *arguments)
        columns = np.maximum(columns, logistic)
    if formulas:
        return dict(zip(formulas, columns, strict=True))
    if scaling := problem.output_scaling:
        # Adding the mean rounds once more, in the file and in what it is held against.
        largest = np.abs(expected.outputs["y"]).max(0).astype(scaling.mean.dtype)
        columns = columns * scaling.deviation + 2 * np.spacing(largest)
    return {"y": columns}


def export(
    pool: WorkerPool,
    backend: str,
    runner: SharedWorker,
    problem: Problem,
    path: Path,
    expected: Expectation | None = None,
    formulas: dict[str, Formula] | None = None,
) -> Onnx:
    """Exports `problem.weights`. A file that fails is not kept; one that disagrees is, to be looked into."""
    framework = pool.framework(backend)
    try:
        expected = expected or expected_outputs(pool, backend, problem, formulas)
        problem = without_data(problem)
        with replacing(path.absolute()) as draft:
            draft.touch()
            stand_ins = framework.call(exporter.export, framework.setup, problem, formulas, expected.x, draft)
            expected = replace(expected, rounding=_rounding(pool, backend, problem, formulas, expected))
            record = runner.call(
                worker_only.running.finish, draft, stand_ins, expected, runner.setup, float64_ends(problem)
            )
            if record.status == "mismatch":
                x = expected.x[:7]
                layers = framework.call(exporter.layer_outputs, framework.setup, problem, x)
                name = runner.call(worker_only.running.first_missing_layer, draft, x, layers, runner.setup)
                record.reason = f"{record.reason}; {_where(problem.spec, name)}"
    except (WorkerError, Unsupported) as error:
        return Onnx("failed", reason=str(error), cause=cause_of(error))
    return record


def _where(spec: Spec, output: str | None) -> str:
    for layer in spec.network:
        if output == f"{layer.name}.output":
            return f"the first layer that differs is layer {layer.position} ({layer.type})"
    return "every layer agrees, so look at what follows the network"
