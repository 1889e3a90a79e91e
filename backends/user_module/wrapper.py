"""A user's module itself, in the form that eager mode and the reference run a spec's network in."""

from collections.abc import Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from stepmark.backends.user_module.building import build, output_of, weight_tensors
from stepmark.backends.user_module.float64 import in_float64
from stepmark.backends.user_module.given_masks import using_masks
from stepmark.suite.spec import Spec


class UserModule(nn.Module):
    """It is built as it was for the capture, so that whatever it holds beside its weights is the same."""

    def __init__(self, spec: Spec, device: torch.device | str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        assert spec.module
        self.network, self.module = spec.module, build(spec.module.source).to(device, dtype)
        self.tensors = weight_tensors(self.module)
        self.weights = {name: self.tensors[name] for name in self.network.parameters}
        self._masks: Mapping[str, Tensor] | None = None
        self._precision = in_float64 if dtype == torch.float64 else nullcontext
        self._rebinds_buffers = bool(self.network.of_type("store"))

    def set_masks(self, masks: Mapping[str, Tensor] | None) -> None:
        self._masks = masks

    def forward(self, x: Tensor) -> Tensor:
        masked = (
            using_masks(self.module, self.network, self._masks) if self._masks and self.training else None
        )
        with self._precision(), masked or nullcontext():
            y = output_of(self.module, x.clone())  # it may change its input in place
        if self._rebinds_buffers:
            self.tensors = weight_tensors(self.module)
        return y
