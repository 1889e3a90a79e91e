"""Makes a module's own dropout use given masks, wherever it draws: in attention and in an LSTM too."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from stepmark.suite.spec.captured import CapturedLayer
from stepmark.suite.spec.network import Network

aten = torch.ops.aten


class _Replay(TorchDispatchMode):
    """Each submodule's draws get its masks in turn. A draw that the output does not depend on has none."""

    def __init__(self, masks: Mapping[nn.Module, list[Tensor]], running: list[nn.Module]) -> None:
        super().__init__()
        self._masks, self._running = masks, running

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = op in (aten.bernoulli_.float, aten.bernoulli.p, aten.native_dropout.default)
        if not (draws and (waiting := self._masks[self._running[-1]])):
            return op(*args, **kwargs or {})
        x = args[0]
        kept = (waiting.pop(0).flatten()[: x.numel()] != 0).view(x.shape)
        if op == aten.native_dropout.default:
            return x * kept / (1 - args[1]), kept
        return x.copy_(kept) if op == aten.bernoulli_.float else kept.to(x.dtype)


@contextmanager
def using_masks(module: nn.Module, network: Network, masks: Mapping[str, Tensor]) -> Iterator[None]:
    """For one forward pass."""
    by_owner: dict[nn.Module, list[Tensor]] = defaultdict(list)
    for layer in network.of_type("dropout"):
        assert isinstance(layer, CapturedLayer)
        by_owner[module.get_submodule(layer.calls[-1][0] if layer.calls else "")].append(masks[layer.name])
    running = [module]

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as stack:
        for each in module.modules():
            stack.enter_context(each.register_forward_pre_hook(lambda called, _: running.append(called)))
            stack.enter_context(each.register_forward_hook(leave))
        if any(mask.is_cuda for mask in masks.values()):
            # A GPU's fused attention and cuDNN's recurrent layers draw inside their kernels.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(_Replay(by_owner, running))
        yield
