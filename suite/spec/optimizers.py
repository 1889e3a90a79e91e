"""The closed lists of optimizers and schedules, and a stage of training, which has one of each.

Each adapter and the reference have a table with a line for each optimizer that does not search a line.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepmark.suite.aliases import Array


@dataclass(frozen=True)
class Stage:
    optimizer: str
    steps: int
    batch: int | None = None  # None: every row or point in each step
    lr: float = 1e-3
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    schedule: str = "constant"
    gamma: float = 0.1
    step_size: int = 1
    min_lr: float = 0.0
    redraw_every: int | None = None

    @property
    def kind(self) -> OptimizerKind:
        return OPTIMIZERS[self.optimizer]

    @property
    def searches_line(self) -> bool:
        return self.kind.searches_line

    @property
    def slots(self) -> tuple[str, ...]:
        """The arrays that the optimizer keeps for each parameter, by PyTorch's names."""
        return self.kind.slots(self)

    def learning_rates(self, steps: Array) -> Array:
        return SCHEDULES[self.schedule].rates(self, steps)


@dataclass(frozen=True)
class OptimizerKind:
    keys: tuple[str, ...] = ()  # those of a [[train]] table that it takes
    slots: Callable[[Stage], tuple[str, ...]] = lambda _: ()
    searches_line: bool = False  # it runs in NumPy, over an adapter's loss and gradient
    adaptive: bool = False  # it divides by the root of a running mean square, with Adam's bias correction
    decoupled: bool = False  # its weight decay shrinks the weights, and is no part of the gradient
    weight_decay: float = 0.0  # by default, as in PyTorch


@dataclass(frozen=True)
class ScheduleKind:
    rates: Callable[[Stage, Array], Array]
    keys: tuple[str, ...] = ()
    needs: str | None = None


_FIRST_ORDER = ("lr", "batch", "weight_decay", "schedule")
_ADAM = ((*_FIRST_ORDER, "betas", "eps"), lambda _: ("exp_avg", "exp_avg_sq"))
OPTIMIZERS: dict[str, OptimizerKind] = {
    "sgd": OptimizerKind(
        (*_FIRST_ORDER, "momentum", "nesterov"), lambda stage: ("momentum_buffer",) if stage.momentum else ()
    ),
    "adam": OptimizerKind(*_ADAM, adaptive=True),
    "adamw": OptimizerKind(*_ADAM, adaptive=True, decoupled=True, weight_decay=0.01),
    "lbfgs": OptimizerKind(searches_line=True),
    "ssbfgs": OptimizerKind(searches_line=True),
}


def _stepwise(stage: Stage, steps: Array) -> Array:
    return stage.lr * stage.gamma ** (steps // stage.step_size)


def _cosine(stage: Stage, steps: Array) -> Array:
    return stage.min_lr + (stage.lr - stage.min_lr) * (1 + np.cos(np.pi * steps / stage.steps)) / 2


SCHEDULES: dict[str, ScheduleKind] = {
    "constant": ScheduleKind(lambda stage, steps: np.full(len(steps), stage.lr)),
    "step": ScheduleKind(_stepwise, ("gamma", "step_size"), needs="step_size"),
    "exponential": ScheduleKind(_stepwise, ("gamma",), needs="gamma"),
    "cosine": ScheduleKind(_cosine, ("min_lr",)),
}
