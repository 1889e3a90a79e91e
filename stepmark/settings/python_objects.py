"""Modules, tensors and arrays that are given to the Python API. PyTorch is used only if the caller has it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import InputError

ARRAY_KEYS = ("x", "y", "x_test", "y_test")


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _local_code() -> Iterator[ModuleType]:
    """What a worker could not import: the files beside a script, and those in folders added to the path."""
    script = "import json, sys; print(); print(json.dumps(sys.path))"
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], text=True)
    usual = {entry for entry in json.loads(printed.splitlines()[-1]) if os.path.isabs(entry)}
    added = {os.path.abspath(entry) for entry in sys.path} - usual
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "stepmark" and type(module) is ModuleType and module.__name__ == name:
            places = vars(module).get("__path__") or [vars(module).get("__file__") or ""]
            place = Path(next(iter(places)))
            is_source = place.suffix in ("", ".py") and "site-packages" not in place.parts
            if place.name and is_source and os.path.abspath(place.parent) in added:
                yield module


def pickled(module: object) -> bytes:
    """With the code of its classes, unless they are installed."""
    with ExitStack() as registered:
        for code in _local_code():
            if code.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(code)
                registered.callback(cloudpickle.unregister_pickle_by_value, code)
        try:
            return cloudpickle.dumps(module)
        except Exception as error:
            raise InputError(
                f"model.pytorch: the module can't be copied to a worker ({type(error).__name__}: {error}); "
                "put its class in a file, and name that as FILE.py:NAME"
            ) from None


def _array(name: str, value: Any) -> Array:
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
        array = np.array(value)
        # pandas keeps text as objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"data: {name} can't be read as an array: {error}") from None


def split_data(data: Any) -> tuple[Any, Arrays | None]:
    """A [data] table without its arrays, and copies of those."""
    if isinstance(data, tuple | list) and len(data) == 2:
        data = dict(zip("xy", data, strict=True))
    if not isinstance(data, Mapping):
        raise InputError(f"data: give a pair (x, y) or a dict like [data], not a {type(data).__name__}")
    arrays = {name: _array(name, data[name]) for name in ARRAY_KEYS if name in data}
    if arrays and not {"x", "y"} <= set(arrays):
        raise InputError("data: give both x and y")
    return {key: value for key, value in data.items() if key not in arrays}, arrays or None


def copy_weights(weights: Arrays, module: Any) -> None:
    """Changes nothing unless all of them fit. Tied weights are stored under the first of their names."""
    if not is_module(module):
        raise InputError(f"weights go into a torch.nn.Module, not a {type(module).__name__}")
    given = {name.removeprefix("self."): array for name, array in weights.items()}
    first: dict[int, tuple[str, Any]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if hasattr(tensor, "is_floating_point") and tensor.is_floating_point():
            first.setdefault(id(tensor), (name, tensor.detach()))
    own = dict(first.values())
    shapes = [{(name, tuple(each.shape)) for name, each in side.items()} for side in (given, own)]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise InputError(
            f"the module is not the one that was trained: they differ in {', '.join(differing[:20])}"
        )
    for name, tensor in own.items():
        tensor.copy_(tensor.new_tensor(given[name]))
