"""Users' data files: the front door to tables and .npz archives."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stepmark.suite.data.array_files import load_arrays, load_reference_arrays
from stepmark.suite.data.class_labels import Classes, count_classes, number_labels
from stepmark.suite.data.row_counters import counts_rows
from stepmark.suite.data.table_cells import readings
from stepmark.suite.data.table_text import SAVE_AS_UTF8, TOP_LINES, Table, open_table
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.spec.sources import Samples, StoredData

SUFFIXES = (".csv", ".tsv", ".txt", ".npz")


def load_file(
    path: Path,
    *,
    targets: Sequence[str] | None,
    inputs: Sequence[str] | None,
    classes: Classes | None,
    decimal: str | None = None,
    exclude: Sequence[str] = (),
    for_module: bool = False,
) -> StoredData:
    """`classes` is the network's number of outputs for classification, and None for regression."""
    with _reading(path) as suffix:
        if suffix == ".npz":
            if exclude:
                raise InputError(f"{path}: `exclude` is for tables; save x without those columns")
            return load_arrays(path, targets, inputs, classes, for_module)
        table = open_table(path, [*(targets or ()), *(inputs or ()), *exclude])
    if not targets:
        raise InputError(
            f"{path}: `targets` must name what to predict; {nearest('', filter(None, table.names))}"
        )
    if classes is not None and len(targets) > 1:
        raise InputError(f"{path}: classification takes one column of labels, but `targets` has more")
    chosen = inputs or _other_columns(table, [*targets, *exclude])
    samples, output_names = _samples(table, chosen, targets, classes, decimal)
    for column, name in enumerate(chosen) if not inputs and len(chosen) > 1 else ():
        if counts_rows(samples.x[:, column]):
            listed = json.dumps([*exclude, name], ensure_ascii=False)
            problem = "counts the rows, so a model could learn the table's order from it; leave it out with "
            problem += f"exclude = {listed}, or list the columns to use in `inputs`"
            raise table.error(table.header_line, problem, *table.columns([name]))
    return StoredData(path.name, samples, input_names=tuple(chosen), output_names=output_names)


def load_reference(
    path: Path, variables: Sequence[str], unknowns: Sequence[str], decimal: str | None = None
) -> Samples:
    """An equation's known solution, as float64 x [N, variables] and y [N, unknowns]."""
    with _reading(path) as suffix:
        if suffix == ".npz":
            return load_reference_arrays(path, variables, unknowns)
        return _samples(open_table(path, [*variables, *unknowns]), variables, unknowns, None, decimal)[0]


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
            raise InputError(f"{path}: data must be in one of {', '.join(SUFFIXES)}; {SAVE_AS_UTF8}")
        yield path.suffix.lower()
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror or error}") from error


def _other_columns(table: Table, named: Sequence[str]) -> list[str]:
    """Columns before the first name are skipped as an index, unless fractions show that they are data."""
    taken = set(table.columns(named))
    if not (names := [name for column, name in enumerate(table.names) if name and column not in taken]):
        raise table.error(table.header_line, "every column is a target or excluded, so no inputs are left")
    for line, cells in table.rows(table.header_line, table.header_line + TOP_LINES):
        for column, cell in enumerate(cells[: table.index_columns]):
            if next(iter(readings(cell).values()), 0) % 1:
                raise table.error(
                    line, f"{cell!r} is in a column with no name; name it or list `inputs`", column
                )
    return names


def _samples(
    table: Table, inputs: Sequence[str], targets: Sequence[str], classes: Classes | None, decimal: str | None
) -> tuple[Samples, tuple[str, ...]]:
    from stepmark.suite.data.table_rows import read_rows  # pandas is slow to import

    used = table.columns([*inputs, *targets])
    frame, mark = read_rows(table, used if classes is None else used[:-1], used, decimal)
    x = np.column_stack([frame[column] for column in used[: len(inputs)]])
    if classes is None:
        return Samples(x, np.column_stack([frame[column] for column in used[len(inputs) :]])), tuple(targets)
    codes, labels = frame[used[-1]].fillna("").factorize()
    count = count_classes(classes, x)
    y, names = number_labels(
        list(labels), codes, count, lambda row, why: table.error(frame.index[row], why, used[-1]), mark
    )
    return Samples(x, y), names
