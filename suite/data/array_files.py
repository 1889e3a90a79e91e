"""Training data and reference solutions from .npz files."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.data.class_labels import Classes, count_classes, number_labels
from stepmark.suite.data.table_cells import FLOAT32_MAX, places_of
from stepmark.suite.data.table_text import MAX_VALUES
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.spec.scaling import input_type
from stepmark.suite.spec.sources import Samples, StoredData

MAX_UNPACKED_BYTES = 2 * 2**30
# zipfile raises RuntimeError for a password, and NumPy MemoryError for a header with an absurd shape.
DAMAGED = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, TokenError, MemoryError),
)


def load_arrays(
    path: Path,
    targets: Sequence[str] | None,
    inputs: Sequence[str] | None,
    classes: Classes | None,
    for_module: bool = False,
    arrays: Arrays | None = None,
) -> StoredData:
    """`targets` and `inputs` select nothing here: where given, they name the columns of y and x.

    A module takes x and y with the axes that they have. Given `arrays`, `path` only names them.
    """
    arrays = arrays or _read(path, required=("x", "y"), optional=("x_test", "y_test"))
    for name, array in arrays.items():
        _check_rows(path, name, array)
    if ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(f"{path}: has only one of x_test and y_test; give both or neither")
    parts = ("", "_test") if "x_test" in arrays else ("",)
    xs = [(_module_inputs if for_module else _inputs)(path, f"x{part}", arrays[f"x{part}"]) for part in parts]
    if xs[0].ndim > 2:
        # Images are large, so they stay float64 only where float32 would lose a channel.
        dtype = input_type(xs[0])
        xs = [x if x.dtype.kind in "iu" else x.astype(dtype, copy=False) for x in xs]
    given = {f"y{part}": arrays[f"y{part}"] for part in parts}
    if classes is None:
        ys = [_targets(path, name, y, for_module) for name, y in given.items()]
        if ys[0].ndim > 2 and targets:
            raise InputError(f"{path}: y has more axes than rows and columns; leave out `targets`")
        output_names = _column_names(path, "targets", targets, "y", ys[0].shape[1]) if ys[0].ndim == 2 else ()
    else:
        given = {name: _label_rows(path, name, y, for_module) for name, y in given.items()}
        ys, output_names = _labels(path, given, count_classes(classes, xs[0], given["y"].shape[1:]))
    for part, x, y in zip(parts, xs, ys, strict=True):
        if len(x) != len(y):
            raise InputError(f"{path}: x{part} has {len(x):,} rows but y{part} has {len(y):,}")
    for name, (train, test) in {"x": (xs[0], xs[-1]), "y": (ys[0], ys[-1])}.items():
        if (train.shape[1:], train.dtype) != (test.shape[1:], test.dtype):
            raise InputError(
                f"{path}: a row of {name} is {arrays[name].dtype} {list(train.shape[1:])} but a row of "
                f"{name}_test is {arrays[f'{name}_test'].dtype} {list(test.shape[1:])}; save them alike"
            )
    if xs[0].ndim > 2 and inputs:
        raise InputError(f"{path}: x holds images or sequences, which have no columns; leave out `inputs`")
    return StoredData(
        path.name,
        Samples(xs[0], ys[0]),
        Samples(xs[1], ys[1]) if len(parts) > 1 else None,
        _column_names(path, "inputs", inputs, "x", xs[0].shape[1]) if xs[0].ndim == 2 else (),
        output_names,
    )


def load_reference_arrays(path: Path, variables: Sequence[str], unknowns: Sequence[str]) -> Samples:
    """Arrays of one shape give a point for each element; otherwise the variables are a grid's axes."""
    saved = _read(path, required=(*variables, *unknowns))
    arrays = {name: _numbers(path, name, array).squeeze() for name, array in saved.items()}
    points = [arrays[name] for name in variables]
    if len({array.shape for array in arrays.values()}) > 1:
        grid = tuple(axis.size for axis in points if axis.size > 1)
        if any(axis.ndim > 1 for axis in points) or any(arrays[name].shape != grid for name in unknowns):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in saved.items())
            raise InputError(
                f"{path}: the shapes don't fit ({shapes}); give every array one shape, or give a 1-D axis "
                f"for each variable and index the unknowns [{', '.join(variables)}]"
            )
        points = list(np.meshgrid(*points, indexing="ij"))
    return Samples(
        np.column_stack([values.ravel() for values in points]),
        np.column_stack([arrays[name].ravel() for name in unknowns]),
    )


def _read(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{path}: unpacks to more than the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB"
                )
            names = [member.filename.removesuffix(".npy") for member in members]
            wanted = [*required, *optional]
            places: dict[str, int] = {}
            for name, found in zip(wanted, places_of(wanted, names), strict=True):
                if len(found) > 1 or set(found) & set(places.values()):
                    raise InputError(
                        f"{path}: it is unclear which array is {name!r}; spell the names exactly"
                    )
                if found:
                    places[name] = found[0]
                elif name in required:
                    raise InputError(f"{path}: has no array {name!r}; {nearest(name, names)}")
            return {name: _read_member(path, archive, members[place]) for name, place in places.items()}
    except DAMAGED as error:
        raise InputError(f"{path}: damaged, or not written by numpy.savez ({error})") from error


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    name = member.filename.removesuffix(".npy")
    try:
        with archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{path}: {name} holds pickled Python objects, which are never loaded; "
            f"save {name}.astype(float), or {name}.astype(str) for labels"
        ) from None
    _check_rows(path, name, array)
    if array.size > MAX_VALUES and not _is_byte_images(array):
        raise InputError(f"{path}: {name} has more than the limit of {MAX_VALUES:,} values")
    return array


def _check_rows(path: Path, name: str, array: Array) -> None:
    if not array.ndim or not array.nbytes:
        raise InputError(f"{path}: {name} has no rows of values: its shape is {list(array.shape)}")


def _is_byte_images(array: Array) -> bool:
    return array.dtype == np.uint8 and array.ndim >= 3


def _numbers(path: Path, name: str, array: Array, dtype: type = np.float64) -> Array:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path}: {name} holds {array.dtype.name} values, but must hold real numbers")
    if (
        array.dtype.kind == "f"
        and not -FLOAT32_MAX <= float(array.min()) <= float(array.max()) <= FLOAT32_MAX
    ):
        index = np.unravel_index((np.abs(array) <= np.float32(FLOAT32_MAX)).argmin(), array.shape)
        cause = "does not fit in float32; rescale it" if np.isfinite(array[index]) else "is not finite"
        raise InputError(f"{path}, {name}[{', '.join(map(str, index))}]: {array[index]} {cause}")
    return np.ascontiguousarray(array, dtype)


def _columns(path: Path, name: str, array: Array) -> Array:
    if array.ndim > 2:
        raise InputError(
            f"{path}: {name} has shape {list(array.shape)}, but must be [rows] or [rows, columns]"
        )
    return _numbers(path, name, array).reshape(len(array), -1)


def _targets(path: Path, name: str, array: Array, for_module: bool) -> Array:
    return (_numbers if for_module and array.ndim > 2 else _columns)(path, name, array)


def _module_inputs(path: Path, name: str, array: Array) -> Array:
    if array.dtype.kind in "iu" and not _is_byte_images(array):
        if array.max() > np.iinfo(np.int64).max:
            raise InputError(f"{path}: {name} holds {array.max()}, which does not fit in int64")
        return _numbers(path, name, array[:, None] if array.ndim == 1 else array, np.int64)
    if array.ndim <= 2:
        return _columns(path, name, array)
    x = _images(path, name, array)
    return x[:, None] if x.ndim == 3 and _is_byte_images(x) else x


def _inputs(path: Path, name: str, array: Array) -> Array:
    if array.ndim <= 2:
        return _columns(path, name, array)
    shape = f"{path}: {name} has shape {list(array.shape)}"
    if array.ndim > 4:
        raise InputError(f"{shape}, but images must be [N, H, W] or [N, C, H, W]")
    if array.ndim == 4:
        height, width, colours = array.shape[1:]
        if min(height, width) > 4 and (colours == 3 or (colours == 1 and height == width)):
            raise InputError(f"{shape}, with the channels last; save {name}.transpose(0, 3, 1, 2)")
    images = _images(path, name, array)
    return images[:, None] if images.ndim == 3 else images


def _images(path: Path, name: str, array: Array) -> Array:
    floats = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return _numbers(path, name, array, np.uint8 if _is_byte_images(array) else floats)


def _label_rows(path: Path, name: str, array: Array, for_module: bool) -> Array:
    if array.size != len(array) and not for_module:
        raise InputError(
            f"{path}: {name} has shape {list(array.shape)}, but must hold one label a row; "
            f"for one-hot rows, save {name}.argmax(1)"
        )
    if array.dtype.kind not in "US":
        _numbers(path, name, array)
    return array.ravel() if array.size == len(array) else array


def _labels(path: Path, arrays: Arrays, classes: int) -> tuple[list[Array], tuple[str, ...]]:
    """Training and test labels are numbered together, so that a class has one number in both."""
    if len({array.dtype.kind in "US" for array in arrays.values()}) > 1:
        raise InputError(f"{path}: one of y and y_test holds text and the other numbers; save them alike")
    flat = [array.ravel() for array in arrays.values()]
    distinct, codes = np.unique(np.concatenate(flat), return_inverse=True)
    labels = [
        label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        for label in distinct.tolist()
    ]
    if distinct.dtype == bool:
        labels = [str(int(label)) for label in distinct]
    count = len(flat[0])

    def error(place: int, problem: str) -> InputError:
        name, place = ("y", place) if place < count else ("y_test", place - count)
        index = np.unravel_index(place, arrays[name].shape)
        return InputError(f"{path}, {name}[{', '.join(map(str, index))}]: {problem}")

    y, names = number_labels(labels, codes, classes, error)
    parts = zip(np.split(y, [count]), arrays.values(), strict=False)
    return [part.reshape(array.shape) for part, array in parts], names


def _column_names(
    path: Path, key: str, given: Sequence[str] | None, array: str, count: int
) -> tuple[str, ...]:
    if not given:
        return (array,) if count == 1 else tuple(f"{array}{number + 1}" for number in range(count))
    if len(given) != count:
        raise InputError(
            f"{path}: `{key}` has {len(given)} names but {array} has {count} columns; "
            "for an .npz file it only names the columns, and may be left out"
        )
    return tuple(given)
