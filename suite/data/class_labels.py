"""Class labels, numeric or text, as the numbers of a network's outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from stepmark.suite.aliases import Array
from stepmark.suite.data.table_cells import (
    OTHER_MARK,
    DecimalMark,
    missing_problem,
    parse_number,
    quoted,
    tidy,
)
from stepmark.suite.errors import InputError

SPELLINGS_PER_CLASS = 100  # far more than stray spaces explain


def number_labels(
    labels: Sequence[str],
    codes: Array,
    classes: int,
    error: Callable[[int, str], InputError],
    mark: DecimalMark = ".",
) -> tuple[Array, tuple[str, ...]]:
    """Each row's class number, and a name for each of the network's outputs.

    Row i's label is `labels[codes[i]]`, and `error(i, problem)` names that row's place in its file.
    """
    if len(labels) > SPELLINGS_PER_CLASS * classes:
        raise error(
            0,
            f"there are {len(labels):,} different labels but the network has {classes} outputs; "
            'to predict a quantity, use loss = "mse"',
        )
    names = [tidy(label) for label in labels]

    def refuse(places: Sequence[int], problem: Callable[[str], str | None]) -> None:
        if places:
            row = int(np.isin(codes, places).argmax())
            raise error(row, str(problem(names[codes[row]])))

    refuse([place for place, name in enumerate(names) if missing_problem(name)], missing_problem)
    values = [_label_value(name, mark) for name in names]
    numeric = [place for place, value in enumerate(values) if value is not None]
    if len(numeric) == len(names):
        refuse(
            [place for place, value in enumerate(values) if not _is_class(value, classes)],
            lambda name: (
                f"the label {quoted(name)} is not a whole number from 0 to {classes - 1}; the network has "
                f"{classes} outputs, and classes are counted from 0"
            ),
        )
        return np.array(values, np.int64)[codes], tuple(map(str, range(classes)))

    distinct = sorted(set(names))
    if len(distinct) != classes:  # then a slip of the keyboard is likelier than a class of its own
        if numeric:
            refuse(
                [place for place, value in enumerate(values) if value is None],
                lambda name: f"the label {quoted(name)} is text, but others are numbers; use one kind",
            )
        first: dict[str, str] = {}
        refuse(
            [place for place, name in enumerate(names) if first.setdefault(name.casefold(), name) != name],
            lambda name: (
                f"the labels {quoted(name)} and {quoted(first[name.casefold()])} differ only in case"
            ),
        )
    numbers = {name: number for number, name in enumerate(distinct)}
    y = np.array([numbers[name] for name in names], np.int64)[codes]
    if len(distinct) > classes:
        rarest = int(np.bincount(y).argmin())
        listed = ", ".join(map(quoted, distinct[:10])) + (", ..." if len(distinct) > 10 else "")
        raise error(
            int((y == rarest).argmax()),
            f"there are {len(distinct)} labels ({listed}) but the network has {classes} outputs; correct "
            f"{quoted(distinct[rarest])}, the rarest, or give the last layer {len(distinct)} outputs",
        )
    return y, (*distinct, *(f"(unused {number})" for number in range(len(distinct), classes)))


def _label_value(name: str, mark: DecimalMark) -> float | None:
    # The file's mark was judged by its inputs, which may all be whole numbers beside labels such as 1,0.
    value = parse_number(name, mark)
    return parse_number(name, OTHER_MARK[mark]) if value is None else value


def _is_class(value: float | None, classes: int) -> bool:
    return value is not None and 0 <= value < classes and value.is_integer()
