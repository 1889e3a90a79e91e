"""From a spec file to a checked, frozen Spec. Every error names the file, the key and the cause."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.errors import InputError, at, nearest
from stepmark.suite.loading import equations, networks, spec_files, stages
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.schema import FormulaDataTable, ModelTable, SpecFile, StoredDataTable
from stepmark.suite.loading.spec_hash import spec_hash
from stepmark.suite.spec import Spec
from stepmark.suite.spec.layers import LAYERS
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.scaling import float32_errors
from stepmark.suite.spec.sources import Equation, FormulaData, StoredData

Data = FormulaData | StoredData | Equation
# Without `standardize`, a column is refused if float32 moves it by more than this share of its deviation.
LOST_SHARE = 0.01


def load_specs(
    sources: Sequence[str | Path],
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> list[Spec]:
    """With no source, the default suite."""
    paths = [spec_files.find(source) for source in sources or spec_files.default_suite()]
    seen: dict[str, Path] = {}
    for path in paths:
        if (name := path.stem.casefold()) in seen:
            raise InputError(f"{seen[name]} and {path} are both named {path.stem!r}; rename or drop one")
        seen[name] = path
    return [load_spec(path, full=full, data_dir=data_dir, variant=one) for path in paths for one in variants]


def load_spec(
    source: str | Path,
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variant: Mapping[str, Any] | None = None,
) -> Spec:
    """Loads a reference model by name, or a .toml file. `variant` sets dotted keys, as `--set` does."""
    path = spec_files.find(source)
    tables = spec_files.read(path)
    with at(path.stem if path.parent == spec_files.MODELS else path):
        return build_spec(path.stem, tables, full=full, data_dir=data_dir, variant=variant)


def build_spec(
    name: str,
    tables: Mapping[str, Any],
    *,
    full: bool = False,
    data_dir: Path | None = None,
    variant: Mapping[str, Any] | None = None,
) -> Spec:
    """Builds a spec from the tables that a file would hold."""
    tables = dict(tables)
    file = _validated(tables)
    if file.full:
        # Checked even when it is not used, so that a mistake doesn't wait for the long run.
        with at("[full]"):
            longer = spec_files.merge(tables, file.full)
            _validated(longer)
        tables = longer if full else tables
    file = _validated(spec_files.override(tables, variant or {}))

    data, in_shape = _data(file, data_dir)
    network = networks.network(file.model, in_shape)
    loss = file.loss or "mse"
    _check_outputs(network, data, loss)
    if isinstance(data, Equation):
        residuals = [formula for term in data.terms for formula in term.residuals]
        equations.check_differentiable(network, residuals, data.unknowns)
    built = tuple(
        stages.stage(table, f"train[{number}]", network, data.training_rows, isinstance(data, Equation))
        for number, table in enumerate(file.train, 1)
    )
    standardize = bool(file.data and file.data.standardize)
    spec = Spec(name, file.description, network, loss, data, built, file.target, standardize, full)
    _check_target(spec)
    return replace(spec, hash=spec_hash(spec), variant=dict(variant or {}))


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


def _data(file: SpecFile, data_dir: Path | None) -> tuple[Data, Shape]:
    if (file.data is None) == (file.equation is None):
        raise InputError("give either [data] or [equation]")
    if file.equation:
        if file.loss not in (None, "mse"):
            raise InputError("loss: an equation's loss is the mean square of its residuals; leave it out")
        return equations.equation(file.equation), (len(file.equation.domain),)
    if file.loss is None:
        raise InputError("loss: missing; give 'mse', 'mae' or 'cross_entropy', above the first table")
    if isinstance(file.data, FormulaDataTable):
        if file.loss == "cross_entropy":
            raise InputError("loss: cross_entropy needs class labels, and formulas give numbers")
        return _formula_data(file.data), (len(file.data.inputs),)
    assert file.data
    data = _stored_data(file.data, file.model, file.loss, data_dir)
    shape = data.train.x.shape[1:]
    if len(shape) == 1:
        for key in sorted({"pad", "channels"} & file.data.model_fields_set):
            raise InputError(f"data.{key}: only images have it")
        return data, shape
    if data.channels not in (None, shape[0]) and shape[0] != 1:
        raise InputError(f"data.channels: only one grey channel can be repeated, and these have {shape[0]}")
    return data, (data.channels or shape[0], shape[1] + 2 * data.pad, shape[2] + 2 * data.pad)


def _formula_data(table: FormulaDataTable) -> FormulaData:
    inputs, outputs = {}, {}
    with at("data.inputs"):
        equations.check_names(table.inputs)
    for name, choice in table.inputs.items():
        with at(f"data.inputs.{name}"):
            inputs[name] = networks.distribution(choice)
    box = tuple((-5 * d.scale, 5 * d.scale) if d.kind == "normal" else d.bounds for d in inputs.values())
    if not table.standardize:
        _refuse_lost_columns(equations.probe_points(box), tuple(inputs))
    for name, text in table.outputs.items():
        with at(f"data.outputs.{name}"):
            outputs[name] = Scope(tuple(inputs)).parse(text)
            equations.check_finite(outputs[name], tuple(inputs), equations.probe_points(box))
    with at("data.noise"):
        noise = networks.distribution(table.noise) if table.noise else None
    return FormulaData(inputs, outputs, table.samples, noise)


def _stored_data(table: StoredDataTable, model: ModelTable, loss: str, data_dir: Path | None) -> StoredData:
    if (table.file is None) == (table.dataset is None):
        raise InputError("data: give one of file, dataset, or inputs with outputs and samples")
    if table.dataset is not None:
        from stepmark.suite.data.datasets import load_dataset

        for key in sorted(
            {"inputs", "exclude", "targets", "decimal", "test_fraction"} & table.model_fields_set
        ):
            raise InputError(f"data.{key}: has no meaning for a named data set")
        if loss != "cross_entropy":
            raise InputError(f"loss: {table.dataset} has class labels, so use 'cross_entropy'")
        with at("data.dataset"):
            data = load_dataset(table.dataset, data_dir)
    else:
        from stepmark.suite.data.tables import load_file

        if table.inputs and table.exclude:
            raise InputError(
                "data.exclude: `inputs` already leaves the other columns out; give one of the two"
            )
        widths = model.mlp or [layer.out for layer in model.layers or () if hasattr(layer, "out")]
        classes = widths[-1] if loss == "cross_entropy" and widths else None
        with at("data.file"):
            data = load_file(
                Path(table.file or ""),
                targets=table.targets,
                inputs=table.inputs,
                classes=classes,
                decimal=table.decimal,
                exclude=table.exclude or (),
            )
        if data.test and "test_fraction" in table.model_fields_set:
            raise InputError("data.test_fraction: the file has test arrays of its own")
    data = replace(data, test_fraction=table.test_fraction, pad=table.pad, channels=table.channels)
    if data.training_rows < 2:
        raise InputError(f"data: {len(data.train.x)} rows leave too few to train on after the test split")
    if not table.standardize:
        _refuse_lost_columns(data.train.x, data.input_names)
        if loss != "cross_entropy":
            _refuse_lost_columns(data.train.y, data.output_names)
    return data


def _refuse_lost_columns(values: Array, names: Sequence[str]) -> None:
    errors = float32_errors(values)
    if errors[worst := int(errors.argmax())] > LOST_SHARE:
        column = f"the column {names[worst]!r}" if names else f"channel {worst + 1}"
        raise InputError(
            f"data: float32 can't hold {column}, whose values it would move by up to {errors[worst]:.0%} of "
            "their deviation; set standardize = true, which scales it in float64 first"
        )


def _check_outputs(network: Network, data: Data, loss: str) -> None:
    shape = network.layers[-1].out_shape
    if len(shape) > 1:
        raise InputError(f"model: ends with the shape {list(shape)}; end it with flatten and a linear layer")
    if isinstance(data, Equation):
        count, what = len(data.unknowns), "unknowns"
    elif isinstance(data, FormulaData):
        count, what = len(data.outputs), "outputs"
    elif loss == "cross_entropy":
        count, what = max(len(data.output_names), 2), "classes"
        count = max(count, shape[0])
    else:
        count, what = data.train.y.shape[1], "targets"
    if shape[0] != count:
        raise InputError(f"model: has {shape[0]} outputs, but the number of {what} is {count}")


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
