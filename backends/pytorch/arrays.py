"""Between NumPy and torch. Both directions copy, so that neither side sees the other's later writes."""

import torch
from torch import Tensor

from stepmark.suite.aliases import Array


def to_numpy(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def fill(tensor: Tensor, array: Array) -> None:
    tensor.detach().copy_(torch.from_numpy(array))
