"""Writes a port's two files, and loads them as a user would."""

import importlib.util
import shutil
import sys
from functools import reduce
from pathlib import Path
from typing import Any
from uuid import uuid4

import mindspore as ms
import numpy as np
from mindspore import nn

from stepmark.backends.port.model_file import ModelFile
from stepmark.backends.port.places import Places
from stepmark.backends.port.text.identifiers import Place
from stepmark.suite.aliases import Array
from stepmark.suite.spec.problem import Problem


def part(model: nn.Cell, place: Place) -> Any:
    return reduce(lambda cell, key: cell[key] if isinstance(key, int) else getattr(cell, key), place, model)


def new_model(folder: Path) -> nn.Cell:
    spec = importlib.util.spec_from_file_location(f"port_{uuid4().hex}", folder / "model.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not the loader's own way, which would leave bytecode beside the file.
    exec(compile((folder / "model.py").read_text(), folder / "model.py", "exec"), vars(module))
    return module.Model()


def loaded_model(folder: Path) -> tuple[nn.Cell, list[str]]:
    """Also the names that only the model or only the checkpoint has."""
    model = new_model(folder)
    unfilled, unused = ms.load_param_into_net(model, ms.load_checkpoint(str(folder / "model.ckpt")))
    return model, [*unfilled, *unused]


def assign(parameter: ms.Parameter, values: Array) -> None:
    parameter.set_data(ms.Tensor(np.array(values).reshape(parameter.shape), parameter.dtype))


def write(problem: Problem, folder: Path) -> Places:
    file = ModelFile(problem)
    (folder / "model.py").write_text(file.source)
    model = new_model(folder)
    for name, place in file.places.weights.items():
        assign(part(model, place), problem.weights[name])
    for place, values in file.places.tables.items():
        assign(part(model, place), values)
    # MindSpore makes its file read-only, so a copy is kept.
    ms.save_checkpoint(model, "model.ckpt")
    shutil.copyfile("model.ckpt", folder / "model.ckpt")
    Path("model.ckpt").unlink()
    return file.places
