"""What each step is given: its rows, its learning rate, and Adam's terms."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from stepmark.suite.adapter import LONGEST_PLAN, Plan
from stepmark.suite.aliases import Array
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem, generator


def update_terms(stage: Stage, plan: Plan) -> Array:
    """For each update, the size, eps and shrink of `w = shrink * w - size * m / (sqrt(v) + eps)`.

    Bias correction is folded in, in float64, which leaves PyTorch's Adam. For SGD the size is the rate.
    """
    ones = np.ones(len(plan.rates))
    size, eps = plan.rates, ones * stage.eps
    if stage.kind.adaptive:
        count = plan.first_step + 1 + np.arange(len(ones))
        root = np.sqrt(1 - stage.betas[1] ** count)
        size, eps = size * root / (1 - stage.betas[0] ** count), eps * root
    shrink = 1 - plan.rates * stage.weight_decay if stage.kind.decoupled else ones
    return np.stack([size, eps, shrink], axis=1).astype(np.float32)


class Schedule:
    """One stage's steps. Each epoch is shuffled anew, and ends on a short batch where the rows leave one."""

    def __init__(self, problem: Problem, number: int) -> None:
        self.stage = problem.spec.stages[number]
        rows = len(problem.train.x)
        self.batch = self.stage.batch or rows
        self.full_batches, leftover = divmod(rows, self.batch)
        self.per_epoch = self.full_batches + bool(leftover)
        self._order = lru_cache(2)(
            lambda epoch: generator(problem.seed, "batches", number, epoch).permutation(rows)
        )

    @property
    def first_short_step(self) -> int | None:
        reached = self.full_batches < min(self.per_epoch, self.stage.steps)
        return self.full_batches if reached else None

    def rows(self, step: int) -> Array | None:
        if not self.stage.batch:
            return None
        epoch, number = divmod(step, self.per_epoch)
        return self._order(epoch)[number * self.batch : (number + 1) * self.batch]

    def plan(self, step: int, rows: Array | None) -> Plan:
        return Plan(step, self.stage.learning_rates(np.array([step])), None if rows is None else rows[None])

    def plans(self, start: int, count: int, full_only: bool = False) -> Iterator[Plan]:
        """`full_only` leaves the short batches out, so that every timed step does the same work."""
        end, per_epoch = start + count, self.full_batches if full_only else self.per_epoch
        while start < end:
            length = min(end - start, LONGEST_PLAN)
            if per_epoch > self.full_batches:
                length = min(length, max(self.full_batches - start % per_epoch, 1))
            rates = self.stage.learning_rates(np.arange(start, start + length))
            yield Plan(start, rates, self._block(start, length, per_epoch) if self.stage.batch else None)
            start += length

    def _block(self, start: int, length: int, per_epoch: int) -> Array:
        first, last = start // per_epoch, (start + length - 1) // per_epoch
        orders = [self._order(epoch)[: per_epoch * self.batch] for epoch in range(first, last + 1)]
        offset = start % per_epoch * self.batch
        order = orders[0] if first == last else np.concatenate(orders)
        return order[offset : offset + length * self.batch].reshape(length, -1)
