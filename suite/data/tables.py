"""Users' data files: the front door to tables and .npz archives."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stepmark.suite.aliases import Array
from stepmark.suite.data.array_files import load_arrays, load_reference_arrays
from stepmark.suite.data.class_labels import number_labels
from stepmark.suite.data.row_counters import counts_rows
from stepmark.suite.data.table_cells import DecimalMark
from stepmark.suite.data.table_rows import Rows, read_rows
from stepmark.suite.data.table_text import SAVE_AS_UTF8, Table, open_table, refuse_unnamed_measurements
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.spec.sources import Samples, StoredData

SUFFIXES = (".csv", ".tsv", ".txt", ".npz")


def load_file(
    path: Path,
    *,
    targets: Sequence[str] | None,
    inputs: Sequence[str] | None,
    classes: int | None,
    decimal: DecimalMark | None = None,
    exclude: Sequence[str] = (),
) -> StoredData:
    """`classes` is the network's number of outputs for classification, and None for regression."""
    with _reading(path) as suffix:
        if suffix == ".npz":
            if exclude:
                raise InputError(f"{path}: `exclude` is for tables; save x without those columns")
            return load_arrays(path, targets, inputs, classes)
        table = open_table(path, [*(targets or ()), *(inputs or ()), *exclude])
    if not targets:
        raise InputError(
            f"{path}: `targets` must name what to predict; {nearest('', filter(None, table.names))}"
        )
    if classes is not None and len(targets) > 1:
        raise InputError(
            f"{path}: classification takes one column of labels, but `targets` has {len(targets)}"
        )
    by_default = not inputs
    if not inputs:
        inputs = _other_columns(table, [*targets, *exclude])
        refuse_unnamed_measurements(table)
    columns = _columns(table, [*inputs, *targets])

    if classes is None:
        samples, names = _split(read_rows(table, columns, None, decimal), len(inputs)), tuple(targets)
    else:
        label = columns.pop()
        rows = read_rows(table, columns, label, decimal)
        y, names = number_labels(
            rows.labels,
            rows.label_codes,
            classes,
            lambda row, problem: table.error(rows.lines[row], problem, label),
            rows.mark,
        )
        samples = Samples(rows.numbers, y)
    if by_default and len(inputs) > 1:
        _refuse_row_counter(table, samples.x, inputs, exclude)
    return StoredData(path.name, samples, input_names=tuple(inputs), output_names=names)


def load_reference(
    path: Path, variables: Sequence[str], unknowns: Sequence[str], decimal: DecimalMark | None = None
) -> Samples:
    """An equation's known solution, as float64 x [N, variables] and y [N, unknowns]."""
    with _reading(path) as suffix:
        if suffix == ".npz":
            return load_reference_arrays(path, variables, unknowns)
        table = open_table(path, [*variables, *unknowns])
    return _split(read_rows(table, _columns(table, [*variables, *unknowns]), None, decimal), len(variables))


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    """Yields the file's kind, and turns the system's errors into messages."""
    try:
        if not path.exists():
            others = [other.name for other in path.parent.glob("*") if other.suffix.lower() in SUFFIXES]
            raise InputError(f"{path}: no such file" + (f"; {nearest(path.name, others)}" if others else ""))
        if not path.is_file():
            raise InputError(f"{path}: not a regular file")
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(
                f"{path}: data must be in one of {', '.join(SUFFIXES)}; {SAVE_AS_UTF8}, or with numpy.savez"
            )
        yield path.suffix.lower()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from error


def _other_columns(table: Table, named: Sequence[str]) -> list[str]:
    taken = set(_columns(table, named))
    names = [name for column, name in enumerate(table.names) if name and column not in taken]
    if not names:
        raise table.error(
            table.header_line, "every named column is a target or excluded, so no inputs are left"
        )
    return names


def _refuse_row_counter(table: Table, x: Array, inputs: Sequence[str], exclude: Sequence[str]) -> None:
    for name, values in zip(inputs, x.T, strict=True):
        if counts_rows(values):
            listed = json.dumps([*exclude, name], ensure_ascii=False)
            problem = (
                "counts the rows, so a model could learn the table's order from it; leave it out with "
                f"exclude = {listed}, or list the columns to use in `inputs`"
            )
            raise table.error(table.header_line, problem, table.column(name))


def _columns(table: Table, names: Sequence[str]) -> list[int]:
    chosen: dict[int, str] = {}
    for name in names:
        column = table.column(name)
        if column in chosen:
            twice = f"is asked for twice, as {chosen[column]!r} and {name!r}; use each column once"
            raise table.error(table.header_line, twice, column)
        chosen[column] = name
    return list(chosen)


def _split(rows: Rows, inputs: int) -> Samples:
    return Samples(
        np.ascontiguousarray(rows.numbers[:, :inputs]), np.ascontiguousarray(rows.numbers[:, inputs:])
    )
