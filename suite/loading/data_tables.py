"""The [data] table as checked data, and holding that to a network's output."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np

from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.data.class_labels import Classes
from stepmark.suite.errors import InputError, at
from stepmark.suite.loading import equations, networks
from stepmark.suite.loading.parsing import Scope
from stepmark.suite.loading.schema import FormulaDataTable, RandomRows, SpecFile, StoredDataTable
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.scaling import float32_errors
from stepmark.suite.spec.sources import Data, Equation, FormulaData, RandomData, Samples, StoredData

# Without `standardize`, a column is refused if float32 moves it by more than this share of its deviation.
LOST_SHARE = 0.01
RANDOM_BATCHES, RANDOM_ROWS = 4, 32  # the second is for training that names no batch
MAX_RANDOM_VALUES = 2**29


def random_data(table: RandomRows, file: SpecFile) -> RandomData:
    if table.classes and file.loss != "cross_entropy":
        raise InputError(f"data.random.classes: goes with cross_entropy, and the loss is {file.loss}")
    if not table.classes and file.loss == "cross_entropy":
        raise InputError("data.random.classes: missing; cross_entropy needs class labels")
    if table.tokens and not file.model.pytorch:
        raise InputError("data.random.tokens: only a module takes tokens; name one with model.pytorch")
    if file.target:
        raise InputError("target: nothing can be learnt from random data; leave it out, or set target = {}")
    rows = table.rows or RANDOM_BATCHES * max(stage.batch or 0 for stage in file.train) or RANDOM_ROWS
    return _modest(RandomData(tuple(table.x), rows, table.tokens, table.classes))


def _modest(data: RandomData) -> RandomData:
    if (values := data.rows * (prod(data.x_shape) + prod(data.y_shape))) > MAX_RANDOM_VALUES:
        raise InputError(
            f"data.random: {data.rows:,} rows hold {values:,} values; the limit is {MAX_RANDOM_VALUES:,}"
        )
    return data


def formula_data(table: FormulaDataTable) -> FormulaData:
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


def stored_data(
    table: StoredDataTable,
    loss: str,
    classes: Classes | None,
    for_module: bool,
    data_dir: Path | None,
    arrays: Arrays | None,
) -> StoredData:
    """`arrays` stand in for an .npz file."""
    if [table.file, table.dataset, arrays].count(None) != 2:
        raise InputError("data: give one of file, dataset, random, or inputs with outputs and samples")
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
    elif arrays:
        from stepmark.suite.data.array_files import load_arrays

        for key in sorted({"exclude", "decimal"} & table.model_fields_set):
            raise InputError(f"data.{key}: has no meaning for arrays")
        data = load_arrays(Path("arrays"), table.targets, table.inputs, classes, for_module, arrays)
    else:
        from stepmark.suite.data.tables import load_file

        if table.inputs and table.exclude:
            raise InputError(
                "data.exclude: `inputs` already leaves the other columns out; give one of the two"
            )
        with at("data.file"):
            data = load_file(
                Path(table.file or ""),
                targets=table.targets,
                inputs=table.inputs,
                classes=classes,
                decimal=table.decimal,
                exclude=table.exclude or (),
                for_module=for_module,
            )
    if data.test and "test_fraction" in table.model_fields_set:
        raise InputError("data.test_fraction: the file has test arrays of its own")
    data = with_settings(data, table)
    if data.training_rows < 2:
        raise InputError(f"data: {len(data.train.x)} rows leave too few to train on after the test split")
    if not table.standardize:
        if data.train.x.dtype != np.int64:
            _refuse_lost_columns(data.train.x, data.input_names)
        if loss != "cross_entropy":
            _refuse_lost_columns(data.train.y, data.output_names)
    return data


def with_settings(data: StoredData, table: StoredDataTable) -> StoredData:
    x = data.train.x
    if table.standardize and x.dtype == np.int64:
        raise InputError(
            "data.standardize: x holds whole numbers, which a module takes as tokens; "
            "if they are measurements, save x.astype(float)"
        )
    if x.ndim != 4 or x.dtype == np.int64:
        for key in sorted({"pad", "channels"} & table.model_fields_set):
            raise InputError(f"data.{key}: only images have it")
    elif table.channels not in (None, x.shape[1]) and x.shape[1] != 1:
        raise InputError(f"data.channels: only one grey channel can be repeated, and these have {x.shape[1]}")
    return replace(data, test_fraction=table.test_fraction, pad=table.pad, channels=table.channels)


def _refuse_lost_columns(values: Array, names: Sequence[str]) -> None:
    errors = float32_errors(values)
    if errors[worst := int(errors.argmax())] > LOST_SHARE:
        column = f"the column {names[worst]!r}" if names else f"channel {worst + 1}"
        raise InputError(
            f"data: float32 can't hold {column}, whose values it would move by up to {errors[worst]:.0%} of "
            "their deviation; set standardize = true, which scales it in float64 first"
        )


def class_axis(network: Network, label_shape: Shape) -> int:
    """Where the classes are in the output. Axes of size 1 don't count in a label's position."""
    shape = network.layers[-1].out_shape
    for axis in _class_axes(network):
        if _squeezed(_without(shape, axis)) == _squeezed(label_shape):
            return axis
    given = (
        f"a row of y has labels of the shape {list(label_shape)}" if label_shape else "a row has one label"
    )
    if label_shape == shape:
        advice = "for one-hot rows, save y.argmax(1)"
    else:
        advice = f"it should be {['classes', *label_shape]}".replace("'", "")
        advice += f" or {[*label_shape, 'classes']}".replace("'", "") if label_shape else ""
    raise InputError(f"model: a row of its output has the shape {list(shape)}, but {given}; {advice}")


def _class_axes(network: Network) -> list[int]:
    """The likelier first: PyTorch's losses have classes after the batch, and language models last."""
    last = len(network.layers[-1].out_shape)
    return [last, 1] if network.takes_tokens else [1, last]


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[: axis - 1], *shape[axis:])


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def fit_outputs(network: Network, data: Data, loss: str, is_module: bool) -> tuple[Data, int]:
    """The data with targets in the shape that the loss takes, and the output's class axis."""
    shape, axis = network.layers[-1].out_shape, 1
    if len(shape) > 1 and not is_module:
        raise InputError(f"model: ends with the shape {list(shape)}; end it with flatten and a linear layer")
    if isinstance(data, RandomData):
        if data.classes:
            axis = _random_class_axis(network, data.classes)
        return _modest(replace(data, y_shape=_without(shape, axis) if data.classes else shape)), axis
    if isinstance(data, Equation):
        wanted, what = (len(data.unknowns),), "unknowns"
    elif isinstance(data, FormulaData):
        wanted, what = (len(data.outputs),), "outputs"
    elif loss == "cross_entropy":
        axis = class_axis(network, data.train.y.shape[1:])
        _require_classes(shape[axis - 1], max(len(data.output_names), 2))
        return _with_rows_of(data, _without(shape, axis)), axis
    elif _squeezed(data.train.y.shape[1:]) == _squeezed(shape):
        return _with_rows_of(data, shape), axis
    else:
        wanted, what = data.train.y.shape[1:], "targets"
    if shape == wanted:
        return data, axis
    if len(shape) == len(wanted) == 1:
        raise InputError(f"model: has {shape[0]} outputs, but the number of {what} is {wanted[0]}")
    raise InputError(
        f"model: a row of its output has the shape {list(shape)}, but the {what} have {list(wanted)}"
    )


def _require_classes(outputs: int, classes: int) -> None:
    if outputs < classes:
        raise InputError(f"model: has {outputs} outputs, but the number of classes is {classes}")


def _random_class_axis(network: Network, classes: int) -> int:
    shape = network.layers[-1].out_shape
    if len(shape) == 1:
        _require_classes(shape[0], classes)
        return 1
    for axis in _class_axes(network):
        if shape[axis - 1] == classes:
            return axis
    raise InputError(
        f"model: a row of its output has the shape {list(shape)}, which neither starts nor ends with the "
        f"{classes} classes"
    )


def _with_rows_of(data: StoredData, y_shape: Shape) -> StoredData:
    def reshaped(part: Samples) -> Samples:
        return Samples(part.x, part.y.reshape(len(part.y), *y_shape))

    return replace(data, train=reshaped(data.train), test=data.test and reshaped(data.test))
