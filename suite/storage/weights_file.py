"""Weights as safetensors, under names and in a layout that belong to no backend."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from stepmark.suite.aliases import Arrays
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.files import replacing
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.scaling import Scaling
from stepmark.suite.spec.sources import StoredData

SCALINGS = ("input_scaling", "output_scaling")


def _scalings(problem: Problem) -> dict[str, Scaling]:
    return {name: scaling for name in SCALINGS if (scaling := getattr(problem, name))}


def _stored(problem: Problem, weights: Arrays) -> Arrays:
    # The scaling comes from the training split, and the weights mean nothing without it.
    scalings = {
        f"{name}.{part}": values
        for name, scaling in _scalings(problem).items()
        for part, values in vars(scaling).items()
    }
    return {name: weights[name].astype(np.float32) for name in problem.weights} | scalings


def save_weights(problem: Problem, weights: Arrays, path: Path) -> None:
    spec = problem.spec
    metadata = {"format": "1", "model": spec.name, "spec_hash": spec.hash, "seed": str(problem.seed)}
    if isinstance(spec.data, StoredData):
        metadata |= {
            "inputs": json.dumps(spec.data.input_names),
            "outputs": json.dumps(spec.data.output_names),
        }
    arrays = {name: np.ascontiguousarray(array) for name, array in _stored(problem, weights).items()}
    with replacing(path) as draft:
        draft.write_bytes(save(arrays, metadata))


def is_from_run(path: Path) -> bool:
    """Any other file is for PyTorch to read, or to refuse."""
    try:
        with safe_open(path, "numpy") as file:
            return "spec_hash" in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def with_weights(problem: Problem, path: Path) -> Problem:
    """The problem, starting from the weights and the scaling in a file."""
    try:
        found = load_file(path)
    except (OSError, SafetensorError, TypeError) as error:
        raise InputError(f"{path}: can't be read as safetensors: {error}") from error
    expected = _stored(problem, problem.weights)
    for name, array in found.items():
        if name not in expected:
            raise InputError(f"{path}: {problem.spec.name} has no weight {name!r}; {nearest(name, expected)}")
        if array.shape != expected[name].shape:
            shapes = f"{list(array.shape)}, but {problem.spec.name} needs {list(expected[name].shape)}"
            raise InputError(f"{path}: {name} has the shape {shapes}")
        if not np.isfinite(array).all():
            raise InputError(f"{path}: {name} holds a value that is not finite")
    if missing := [name for name in expected if name not in found]:
        raise InputError(f"{path}: lacks {', '.join(missing[:5])}, which {problem.spec.name} needs")
    weights = {name: found[name].astype(np.float32) for name in problem.weights}
    scalings = {name: _scaling(found, name) for name in _scalings(problem)}
    return replace(problem, weights=weights, **scalings)  # type: ignore[arg-type]


def _scaling(found: Arrays, name: str) -> Scaling:
    """In the file's precision, whatever the data calls for: the weights were trained with that."""
    mean, deviation = found[f"{name}.mean"], found[f"{name}.deviation"]
    dtype = np.float64 if mean.dtype == np.float64 else np.float32
    return Scaling(mean.astype(dtype), deviation.astype(dtype))
