"""Runs code that was written for float32 in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_finfo = torch.finfo


def widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


def _rms_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return torch.rms_norm(x, normalized_shape, weight, _finfo(torch.float32).eps if eps is None else eps)


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = {Tensor.float: Tensor.double, functional.rms_norm: _rms_norm}.get(function, function)
        args, kwargs = tree_map(widened, (args, kwargs or {}))
        return widened(function(*args, **kwargs))


@contextmanager
def in_float64() -> Iterator[None]:
    """Limits such as `finfo(x.dtype).eps` stay float32's, since they are part of the model."""
    torch.set_default_dtype(torch.float64)
    try:
        with patch("torch.finfo", _narrow_limits), _Widening():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def _narrow_limits(dtype: torch.dtype = torch.float32) -> Any:
    return _finfo(torch.float32 if dtype == torch.float64 else dtype)
