"""The checked, frozen description of a model and its training, which every path reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stepmark.suite.spec.captured import CapturedNetwork
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.sources import Data, Equation


@dataclass(frozen=True)
class Spec:
    name: str
    description: str
    network: Network
    loss: str
    data: Data
    stages: tuple[Stage, ...]
    target: Mapping[str, float]
    standardize: bool = False
    full: bool = False
    hash: str = ""  # of everything that decides what is computed, the data included
    variant: Mapping[str, Any] = field(default_factory=dict)
    class_axis: int = 1  # of the output, with the batch axis; for labels at each position it may be the last

    @property
    def module(self) -> CapturedNetwork | None:
        return self.network if isinstance(self.network, CapturedNetwork) else None

    @property
    def equation(self) -> Equation | None:
        return self.data if isinstance(self.data, Equation) else None

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def rows_per_step(self, stage: int = 0) -> int:
        return self.stages[stage].batch or self.data.training_rows

    @property
    def largest_batch(self) -> int:
        return max(map(self.rows_per_step, range(len(self.stages))))

    @property
    def work_per_step(self) -> int:
        """Multiplications in a step's forward pass: a model's size, for choices that must be repeatable."""
        return self.rows_per_step() * self.network.multiplications

    @property
    def metric(self) -> str:
        """The metric that progress is shown in: the target's, or else the usual one."""
        if self.target:
            return next(iter(self.target))
        if self.equation:
            return "relative_l2" if self.equation.exact or self.equation.reference else "residual"
        return "accuracy" if self.loss == "cross_entropy" else "mse"

    def meets_target(self, metrics: Mapping[str, float]) -> bool:
        return all(
            name in metrics and (metrics[name] >= bound if name == "accuracy" else metrics[name] <= bound)
            for name, bound in self.target.items()
        )
