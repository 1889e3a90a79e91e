"""From trained weights to a verified ONNX file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from stepmark.backends import exporter, float32_rounding, worker_only
from stepmark.backends.process.worker import cause_of
from stepmark.backends.registry import REFERENCE_BACKEND
from stepmark.runs.pool import SharedWorker, WorkerPool
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.errors import InputError, NotInstalled, Unsupported, WorkerError, at
from stepmark.suite.files import replacing
from stepmark.suite.loading.equations import check_differentiable
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.measure.exports import (
    LOGISTIC_OPS,
    RULED_OUT,
    Expectation,
    channel_axes,
    expectation,
    float64_ends,
    sample_inputs,
    verified_batch_sizes,
)
from stepmark.suite.measure.parity import MARGIN
from stepmark.suite.programs import unknown_formulas
from stepmark.suite.records.results import Onnx
from stepmark.suite.spec import Spec
from stepmark.suite.spec.formula import summands
from stepmark.suite.spec.network import INPUT
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.sources import Samples, StoredData

# Where moved weights tip an argmax or a floor, what is measured is no rounding, and would let any file pass.
LARGEST_MODULE_ALLOWANCE = 1e-2
# A channel with fewer values than this has too few for an allowance of its own.
FEWEST_VALUES = 32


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
        strays = framework.call(float32_rounding.logistic_strays, framework.setup, *arguments)
        columns = np.maximum(columns, MARGIN * strays.max(0))
    if formulas:
        return dict(zip(formulas, columns, strict=True))
    return {"y": _in_users_units(problem, columns, expected.outputs["y"])}


def _in_users_units(problem: Problem, allowances: Array, y: Array) -> Array:
    if not (scaling := problem.output_scaling):
        return allowances
    # Adding the mean rounds once more, in the file and in what it is held against.
    largest = np.abs(y).max(channel_axes(y), keepdims=True).astype(scaling.mean.dtype)
    return allowances * scaling.deviation + 2 * np.spacing(largest)


def _pooled(spec: Spec, strays: Array, y: Array) -> Array:
    """One value's stray can be small by chance, so each gets the largest among those that are like it."""
    if spec.loss == "cross_entropy":
        ruled_out = y < RULED_OUT
        usual = strays.max(where=~ruled_out, initial=0)
        return np.where(ruled_out, np.maximum(strays, usual), usual) if ruled_out.any() else usual
    return strays.max(channel_axes(y) if y[:, 0].size >= FEWEST_VALUES else None, keepdims=True)


def module_expectation(pool: WorkerPool, problem: Problem, trained: Expectation | None) -> Expectation:
    """The user's module itself gives the allowance, and the outputs at the smaller batch sizes. The trained
    model gives those at the largest, if it is at hand."""
    x, bare = trained.x if trained else sample_inputs(problem), without_data(problem)
    reference, scaling = pool.reference(), problem.output_scaling
    exact, strays = reference.call(worker_only.export_rounding.module_outputs, bare, x)
    if problem.spec.network.in_mode(training=False).of_type(*LOGISTIC_OPS):
        setup = pool.framework(REFERENCE_BACKEND).setup
        strays = np.maximum(strays, reference.call(float32_rounding.logistic_strays, setup, bare, None, x))
    outputs = {size: {"y": scaling.undo(y) if scaling else y} for size, y in exact.items()}
    y = outputs.pop(len(x))["y"]
    expected = trained or expectation(problem, x, y)
    allowances = _in_users_units(problem, MARGIN * _pooled(problem.spec, strays, exact[len(x)]), y)
    allowances = np.minimum(allowances, LARGEST_MODULE_ALLOWANCE * expected.scales["y"])
    return replace(expected, rounding={"y": allowances}, smaller_batches=outputs)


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
        bare = without_data(problem)
        with replacing(path.absolute()) as draft:
            draft.touch()
            x = expected.x if expected else sample_inputs(problem)
            stand_ins = framework.call(exporter.export, framework.setup, bare, formulas, x, draft)
            if problem.spec.module:
                expected = module_expectation(pool, problem, expected)
            else:
                expected = expected or expected_outputs(pool, backend, problem, formulas)
                expected = replace(expected, rounding=_rounding(pool, backend, bare, formulas, expected))
            record = runner.call(
                worker_only.running.finish, draft, stand_ins, expected, runner.setup, float64_ends(problem)
            )
            if record.status == "mismatch":
                judge = pool.framework(REFERENCE_BACKEND) if problem.spec.module else framework
                x = x[: verified_batch_sizes(len(x))[1]]
                layers = judge.call(exporter.layer_digests, judge.setup, bare, x)
                found = runner.call(worker_only.running.layers_in_file, draft, x, layers, runner.setup)
                record.reason = f"{record.reason}; {_where(problem.spec, set(layers), found)}"
    except (WorkerError, Unsupported) as error:
        return Onnx("failed", reason=str(error), cause=cause_of(error))
    return record


def _where(spec: Spec, sought: set[str], found: set[str]) -> str:
    """A layer that the exporter merged into a later one is missing too, but then that one is found."""
    layers, right = spec.network.in_mode(training=False).layers, set(found)
    for layer in reversed(layers):
        # `expand` may read no more of an input than its batch size.
        if layer.name in right and layer.type != "expand":
            right.update(layer.inputs)
    computed_from_x = {INPUT}  # exporters fold the others into constants
    for layer in layers:
        if computed_from_x.intersection(layer.inputs):
            computed_from_x.add(layer.name)
            if layer.name in sought - right:
                return f"the first layer that differs is layer {layer.position} ({layer.type})"
    if spec.module:
        return "every layer agrees with the captured graph, so that graph may differ from the module"
    return "every layer agrees, so look at what follows the network"
