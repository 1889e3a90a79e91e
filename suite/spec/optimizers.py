"""Optimizers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Stage:
    optimizer: Literal["sgd", "adam", "adamw", "lbfgs", "ssbfgs"]
    steps: int
    batch: int | None = None  # None: every row or point in each step
    lr: float = 1e-3
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    schedule: Literal["constant", "step", "exponential", "cosine"] = "constant"
    gamma: float = 0.1
    step_size: int = 1
    min_lr: float = 0.0
    redraw_every: int | None = None

    @property
    def searches_line(self) -> bool:
        return self.optimizer in ("lbfgs", "ssbfgs")

    @property
    def slots(self) -> tuple[str, ...]:
        """The arrays that the optimizer keeps for each parameter, by PyTorch's names."""
        if self.optimizer in ("adam", "adamw"):
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.momentum else ()
