"""Class labels of a table or an array, numeric or text, as the numbers of a network's outputs."""

from collections.abc import Callable, Sequence

import numpy as np

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.data.table_cells import MISSING, readings, tidy

# The network's number of classes. A module's is known only from x and the shape of one row's labels.
Classes = int | Callable[[Array, Shape], int]


def count_classes(classes: Classes, x: Array, label_shape: Shape = ()) -> int:
    return classes(x, label_shape) if callable(classes) else classes


def number_labels(
    labels: Sequence[str], codes: Array, classes: int, error: Callable[[int, str], Exception], mark: str = "."
) -> tuple[Array, tuple[str, ...]]:
    """Each row's class, and each output's name. Row i has the label `labels[codes[i]]`."""

    def refuse(wrong: Sequence[object] | Array, problem: str) -> None:
        for row in np.flatnonzero(np.array(wrong, bool)[codes])[:1]:
            raise error(int(row), problem.format(repr(names[codes[row]][:40])))

    if len(labels) > 100 * classes:  # far more than stray spaces explain
        raise error(0, f'{len(labels):,} different labels for {classes} outputs; try loss = "mse"')
    names = [tidy(label) for label in labels]
    refuse([name.lower() in MISSING for name in names], "the label {} is empty or missing; fill it in")
    # The file's mark was judged by its inputs, which may all be whole numbers beside labels such as 1,0.
    values = np.array([read.get(mark, max(read.values(), default=np.nan)) for read in map(readings, names)])
    if not np.isnan(values).any():
        refuse(
            ~np.isin(values, range(classes)), f"the label {{}} is not a whole number from 0 to {classes - 1}"
        )
        return values.astype(np.int64)[codes], tuple(map(str, range(classes)))
    distinct, numbers = np.unique(np.array(names, object), return_inverse=True)
    if len(distinct) != classes:  # then a slip of the keyboard is likelier than a class of its own
        refuse(np.isnan(values) & ~np.isnan(values).all(), "the label {} is text, but others are numbers")
        first = {name.casefold(): name for name in reversed(names)}
        refuse([first[name.casefold()] != name for name in names], "{} and a label above differ only in case")
    if len(distinct) > classes:
        problem = f"there are {len(distinct)} labels but only {classes} outputs; {{}} is the rarest"
        refuse(numbers == np.bincount(numbers[codes]).argmin(), problem)
    return numbers[codes], (*distinct, *(f"(unused {number})" for number in range(len(distinct), classes)))
