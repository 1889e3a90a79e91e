"""Compiled mode's optimizers, on flat buffers. Each takes one line of `schedules.update_terms`."""

from collections.abc import Callable

from torch import Tensor

from stepmark.backends.pytorch.graphs import Tensors
from stepmark.suite.spec.optimizers import Stage


def _decayed(stage: Stage, t: Tensors, gradient: Tensor, shrink: Tensor) -> Tensor:
    if not stage.weight_decay:
        return gradient
    if stage.kind.decoupled:
        t["parameters"].mul_(shrink)
        return gradient
    return gradient + stage.weight_decay * t["parameters"]


def _sgd(stage: Stage, t: Tensors, gradient: Tensor, size: Tensor, eps: Tensor, shrink: Tensor) -> None:
    gradient = _decayed(stage, t, gradient, shrink)
    if stage.momentum:
        velocity = t["momentum_buffer"].mul_(stage.momentum).add_(gradient)
        gradient = gradient + stage.momentum * velocity if stage.nesterov else velocity
    t["parameters"].sub_(size * gradient)


def _adam(stage: Stage, t: Tensors, gradient: Tensor, size: Tensor, eps: Tensor, shrink: Tensor) -> None:
    gradient, (first, second) = _decayed(stage, t, gradient, shrink), stage.betas
    t["exp_avg"].mul_(first).add_(gradient, alpha=1 - first)
    t["exp_avg_sq"].mul_(second).add_(gradient * gradient, alpha=1 - second)
    t["parameters"].sub_(size * (t["exp_avg"] / (t["exp_avg_sq"].sqrt() + eps)))


UPDATES: dict[str, Callable[..., None]] = {"sgd": _sgd, "adam": _adam, "adamw": _adam}
