"""From a spec file to a checked, frozen Spec. Every error names the file, the key and the cause."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.data.class_labels import Classes
from stepmark.suite.errors import InputError, at, nearest
from stepmark.suite.loading import data_tables, equations, networks, sampling, spec_files, stages
from stepmark.suite.loading.networks import Capture
from stepmark.suite.loading.schema import FormulaDataTable, RandomDataTable, SpecFile, StoredDataTable
from stepmark.suite.loading.spec_hash import spec_hash
from stepmark.suite.spec import Spec
from stepmark.suite.spec.layers import LAYERS
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.sources import Data, Equation, Samples, StoredData


def load_specs(
    sources: Sequence[str | Path],
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variants: Sequence[Mapping[str, Any]] = ({},),
    capture: Capture | None = None,
) -> list[Spec]:
    """With no source, the default suite."""
    paths = [spec_files.find(source) for source in sources or spec_files.default_suite()]
    seen: dict[str, Path] = {}
    for path in paths:
        if (name := path.stem.casefold()) in seen:
            raise InputError(f"{seen[name]} and {path} are both named {path.stem!r}; rename or drop one")
        seen[name] = path
    capture = capture and networks.remembering(capture)
    return [
        load_spec(path, full=full, data_dir=data_dir, variant=one, capture=capture)
        for path in paths
        for one in variants
    ]


def load_spec(
    source: str | Path,
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variant: Mapping[str, Any] | None = None,
    capture: Capture | None = None,
) -> Spec:
    """Loads a reference model by name, or a .toml file. `variant` sets dotted keys, as `--set` does."""
    path = spec_files.find(source)
    tables = spec_files.read(path)
    with at(path.stem if path.parent == spec_files.MODELS else path):
        anchored = spec_files.anchor_variant(variant or {}, path.parent)
        spec = build_spec(path.stem, tables, full=full, data_dir=data_dir, variant=anchored, capture=capture)
    return replace(spec, variant=dict(variant or {}))


def build_spec(
    name: str,
    tables: Mapping[str, Any],
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variant: Mapping[str, Any] | None = None,
    capture: Capture | None = None,
    pickled: bytes | None = None,
    arrays: Arrays | None = None,
) -> Spec:
    """Builds a spec from the tables that a file would hold. One that names a module needs `capture`.

    `pickled` is a module in place of what model.pytorch names, and `arrays` are in place of data.file.
    """
    tables = dict(tables)
    file = _validated(tables)
    if file.full:
        # Checked even when it is not used, so that a mistake doesn't wait for the long run.
        with at("[full]"):
            longer = spec_files.merge(tables, file.full)
            _validated(longer)
        tables = longer if full else tables
    file = _validated(spec_files.override(tables, variant or {}))

    loss, standardize, is_module = _loss(file), _standardizes(file), file.model.pytorch is not None
    networks.check_keys(file.model)
    capture = capture and networks.remembering(capture)

    def network_for(data: Data) -> Network:
        if isinstance(data, Equation):
            return networks.network(file.model, (len(data.variables),))
        example = sampling.example(data, standardize and is_module)
        if not is_module:
            return networks.network(file.model, example.shape[1:])
        assert capture
        return networks.module(file.model, example, capture, pickled)

    data = _data(file, network_for, data_dir, arrays)
    network = network_for(data)
    data, class_axis = data_tables.fit_outputs(network, data, loss, is_module)
    if isinstance(data, Equation):
        residuals = [formula for term in data.terms for formula in term.residuals]
        equations.check_differentiable(network, residuals, data.unknowns)
    built = tuple(
        stages.stage(table, f"train[{number}]", network, data.training_rows, isinstance(data, Equation))
        for number, table in enumerate(file.train, 1)
    )
    spec = Spec(name, file.description, network, loss, data, built, file.target, standardize, full)
    _check_target(spec)
    return replace(spec, hash=spec_hash(spec), variant=dict(variant or {}), class_axis=class_axis)


def _validated(tables: dict[str, Any]) -> SpecFile:
    try:
        return SpecFile.model_validate(tables)
    except ValidationError as errors:
        error = errors.errors()[0]
    steps = error["loc"]
    key = "".join(
        f"[{step + 1}]" if isinstance(step, int) else f".{step}"
        for before, step in zip((None, *steps), steps, strict=False)
        if step != "[key]" and not (isinstance(before, int) and step in LAYERS)
    ).lstrip(".")
    match error["type"]:
        case "value_error":
            cause = str(error["ctx"]["error"])
        case "missing":
            cause = "missing"
        case "union_tag_not_found":
            cause = "needs a type, such as { type = 'relu' }"
        case "union_tag_invalid":
            cause = f"unknown type {error['ctx']['tag']!r}; {nearest(error['ctx']['tag'], LAYERS)}"
        case "list_type" if key in ("train", "equation.conditions"):
            cause = f"write each as [[{key}]], with double brackets"
        case "model_type" | "model_attributes_type" | "dict_type":
            cause = f"should be a table, not {repr(error['input'])[:80]}"
        case "too_long" | "too_short":
            cause = error["msg"].replace(" after validation", "").lower()
        case _:
            cause = f"{error['msg'].removeprefix('Input ')}, not {repr(error['input'])[:80]}"
    raise InputError(f"{key}: {cause}" if key else cause)


def _loss(file: SpecFile) -> str:
    if (file.data is None) == (file.equation is None):
        raise InputError("give either [data] or [equation]")
    if file.equation:
        if file.model.pytorch is not None:
            raise InputError("model.pytorch: a module can't solve an [equation]; give mlp or layers")
        if file.loss not in (None, "mse"):
            raise InputError("loss: an equation's loss is the mean square of its residuals; leave it out")
        return "mse"
    if file.loss is None:
        raise InputError("loss: missing; give 'mse', 'mae' or 'cross_entropy', above the first table")
    if isinstance(file.data, FormulaDataTable) and file.loss == "cross_entropy":
        raise InputError("loss: cross_entropy needs class labels, and formulas give numbers")
    return file.loss


def _standardizes(file: SpecFile) -> bool:
    return isinstance(file.data, FormulaDataTable | StoredDataTable) and file.data.standardize


def _data(
    file: SpecFile, network_for: Callable[[Data], Network], data_dir: Path | None, arrays: Arrays | None
) -> Data:
    table, model = file.data, file.model
    if file.equation:
        return equations.equation(file.equation)
    if isinstance(table, FormulaDataTable):
        return data_tables.formula_data(table)
    if isinstance(table, RandomDataTable):
        return data_tables.random_data(table.random, file)
    assert table and file.loss

    def module_classes(x: Array, label_shape: Shape) -> int:
        try:
            network = network_for(data_tables.with_settings(StoredData("", Samples(x, x)), table))
            return network.layers[-1].out_shape[data_tables.class_axis(network, label_shape) - 1]
        except InputError as error:
            raise _NotTheFilesFault(error) from None

    widths = model.mlp or [layer.out for layer in model.layers or () if hasattr(layer, "out")]
    classes: Classes | None = None
    if file.loss == "cross_entropy":
        classes = module_classes if model.pytorch is not None else widths[-1] if widths else None
    try:
        return data_tables.stored_data(table, file.loss, classes, model.pytorch is not None, data_dir, arrays)
    except _NotTheFilesFault as carrier:
        raise carrier.args[0] from None


class _NotTheFilesFault(Exception):
    """Carries an error in the model out of the data's reader, which would put its own place in front."""


def _check_target(spec: Spec) -> None:
    if spec.loss == "cross_entropy":
        measured = ["accuracy", "cross_entropy"]
    elif equation := spec.equation:
        measured = [
            "residual",
            *(["mse", "mae", "relative_l2"] if equation.exact or equation.reference else []),
        ]
    else:
        measured = ["mse", "mae", "relative_l2"]
    for name in spec.target:
        if name not in measured:
            raise InputError(
                f"target.{name}: can't be measured for this spec; choose from {', '.join(measured)}"
            )
    if spec.target.get("accuracy", 0) > 1:
        raise InputError("target.accuracy: is a fraction, so at most 1")
