"""The reference's update, by torch.optim in float64, and how far float32 may stray from it."""

from collections.abc import Callable

import numpy as np
import torch
from torch.optim import lr_scheduler

from stepmark.suite.aliases import Arrays
from stepmark.suite.measure.parity import ROUNDOFF, Expected
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.optimizers import Stage

_ADAM = ("betas", "eps")
# Each with the settings that it takes besides the rate and the weight decay.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, ("momentum", "nesterov")),
    "adam": (torch.optim.Adam, _ADAM),
    "adamw": (torch.optim.AdamW, _ADAM),
}
SCHEDULERS: dict[str, Callable[[torch.optim.Optimizer, Stage], lr_scheduler.LRScheduler] | None] = {
    "constant": None,
    "step": lambda optimizer, stage: lr_scheduler.StepLR(optimizer, stage.step_size, stage.gamma),
    "exponential": lambda optimizer, stage: lr_scheduler.ExponentialLR(optimizer, stage.gamma),
    "cosine": lambda optimizer, stage: lr_scheduler.CosineAnnealingLR(optimizer, stage.steps, stage.min_lr),
}


def _optimizer(parameters: list[torch.Tensor], stage: Stage, step: int) -> torch.optim.Optimizer:
    kind, settings = OPTIMIZERS[stage.optimizer]
    optimizer = kind(parameters, **{name: getattr(stage, name) for name in ("lr", "weight_decay", *settings)})
    if schedule := SCHEDULERS[stage.schedule]:
        scheduler = schedule(optimizer, stage)
        scheduler.last_epoch = step
        (optimizer.param_groups[0]["lr"],) = scheduler._get_closed_form_lr()
    return optimizer


def gradients_in(found: Arrays, network: Network) -> Arrays:
    return {name: found[f"{name}.gradient"] for name in network.parameters}


def updated(stage: Stage, step: int, state: Arrays, gradients: Arrays, idle: int = 0) -> Arrays:
    """The weights and slots after update `step`. `state` is from before the `idle` updates at a rate of 0."""
    tensors = {name: torch.tensor(state[name], dtype=torch.float64) for name in gradients}
    optimizer = _optimizer(list(tensors.values()), stage, step)
    for name, tensor in tensors.items():
        tensor.grad = torch.tensor(gradients[name], dtype=torch.float64)
        slots = {slot: torch.tensor(state[f"{name}.{slot}"], dtype=torch.float64) for slot in stage.slots}
        optimizer.state[tensor] = slots | {"step": torch.tensor(float(step - idle), dtype=torch.float64)}
    (group,) = optimizer.param_groups
    for rate in [0.0] * idle + [group["lr"]]:
        group["lr"] = rate
        optimizer.step()
    slots = {
        f"{name}.{slot}": optimizer.state[tensors[name]][slot] for name in tensors for slot in stage.slots
    }
    return {name: tensor.numpy() for name, tensor in (tensors | slots).items()}


def expect_update(
    network: Network, stage: Stage, step: int, state: Arrays, exact: Expected, idle: int = 0
) -> Expected:
    """The allowance of the pass `exact` goes through the optimizer, so each weight gets what is due to it."""
    if stage.searches_line:
        kept = [name for name in exact.values if name not in network.statistics]
        return Expected({name: exact.values[name] for name in kept}, exact.rounding)
    gradients, slack = gradients_in(exact.values, network), gradients_in(exact.rounding, network)
    after = expect_weights(stage, step, state, gradients, slack, idle)
    values = {name: exact.values[name] for name in ("loss", *(() if idle else network.statistics))}
    return Expected(values | after.values, exact.rounding | after.rounding)


@np.errstate(all="ignore")
def expect_weights(
    stage: Stage, step: int, state: Arrays, gradients: Arrays, slack: Arrays, idle: int
) -> Expected:
    """The weights and slots after an update by gradients that may each be off by their `slack`."""
    slack = {name: slack[name] + 4 * ROUNDOFF * stage.weight_decay * np.abs(state[name]) for name in slack}
    after, *extremes = (
        updated(stage, step, state, {name: gradients[name] + sign * slack[name] for name in gradients}, idle)
        for sign in (0, 1, -1)
    )
    # Stored as float32, a beta near 1 leaves few digits in 1 - beta.
    coarseness = ROUNDOFF * (16 + (sum(1 / (1 - b) for b in stage.betas) if stage.kind.adaptive else 0))
    rounding = {}
    for name, value in after.items():
        change = np.abs(value - state[name] if name in gradients else value)
        spread = np.maximum(*(np.abs(extreme[name] - value) for extreme in extremes))
        stored = 4 * ROUNDOFF * np.maximum(np.abs(value), np.abs(state[name])) + 1e-37
        rounding[name] = (2 * spread + coarseness * change + stored).astype(np.float32)
    # More idle updates may follow in the same call, and those leave only the weights alone.
    return Expected(
        {name: after[name].astype(np.float32) for name in (gradients if idle else after)}, rounding
    )
