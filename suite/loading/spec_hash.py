"""A spec's hash. Stored results and baselines are matched by it, so the form that is hashed never changes."""

import hashlib
import json
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from stepmark.suite.spec import Spec
from stepmark.suite.spec.captured import CapturedNetwork
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import Network


def _settings(record: Any, *left_out: str) -> dict[str, Any]:
    """Defaults are left out, so that a new setting leaves the hashes as they are."""
    values = {field: getattr(record, field.name) for field in fields(record) if field.name not in left_out}
    return {
        f.name: value for f, value in values.items() if isinstance(value, np.ndarray) or value != f.default
    }


def _nested(network: Network) -> list[dict[str, Any]]:
    """The layers as a spec writes them: a residual block holds its own."""
    blocks: dict[str, list[dict[str, Any]]] = {}
    for layer in network:
        inner = {"layers": blocks.pop(layer.position)} if layer.position in blocks else {}
        blocks.setdefault(layer.position.rpartition(".")[0], []).append(_layer(layer) | inner)
    return blocks[""]


def _layer(layer: Layer) -> dict[str, Any]:
    shapes = {"in_shape": layer.in_shape, "out_shape": layer.out_shape}
    return {"type": layer.type, "position": layer.position, **shapes} | _settings(
        layer, "inputs", "in_shapes", "out"
    )


def _hashable(value: Any) -> Any:
    if isinstance(value, CapturedNetwork):
        return {"module": value.digest}
    if isinstance(value, Network):
        return _settings(value) | {"layers": _nested(value)}
    if is_dataclass(value):
        return _settings(value, "source")
    return [value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]


def spec_hash(spec: Spec) -> str:
    """Of everything that decides what is computed, the data included."""
    parts = [spec.network, spec.loss, spec.data, spec.stages, spec.standardize, spec.target]
    return hashlib.sha256(json.dumps(parts, default=_hashable).encode()).hexdigest()[:16]
