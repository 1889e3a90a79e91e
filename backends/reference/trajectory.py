"""The float64 reference: torch.nn, torch.optim and nested autograd, with no update code of stepmark's.

This file chooses the updates that are checked. A pass costs far more than an update, so many share one.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from stepmark.backends.process.serving import emit
from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.pytorch.layers import NetworkModule
from stepmark.backends.reference.optimizer import expect_update, gradients_in, updated
from stepmark.backends.reference.rounding import Passes, formula_values, threads_for
from stepmark.backends.reference.unbroken_run import expect_losses, next_state
from stepmark.suite.aliases import Array, Arrays, Formula
from stepmark.suite.measure.checked_steps import (
    FEWEST_UPDATES,
    MAGNIFYING_RATE,
    is_small,
    later_steps,
    steps_inside_call,
)
from stepmark.suite.measure.parity import (
    FIRST_LOSSES,
    ROUNDOFF,
    Expected,
    Reference,
    Update,
    latest,
    prediction_input,
)
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.training.schedules import Schedule
from stepmark.suite.training.stepping import fresh_state

LONGEST_RUN = 64
# A gradient that is allowed more than this share of its size could hide a fault of 0.1%.
SHARP = 2.5e-4


def _is_finite(update: Update) -> bool:
    arrays = (*update.after.values.values(), *update.after.rounding.values())
    return all(np.abs(array).max() < 1e30 for array in arrays)


@dataclass(frozen=True, eq=False)
class _Pass:
    """One forward and backward pass."""

    state: Arrays
    rows: Array | None
    exact: Expected
    widening: float  # by ties, as a multiple of the rounding's allowance


class _StageUpdates:
    """Chooses and computes the updates of one stage."""

    def __init__(self, problem: Problem, passes: Passes, number: int) -> None:
        self._problem, self._passes, self._number = problem, passes, number
        self._network, self._schedule = problem.spec.network, Schedule(problem, number)
        self._stage = self._schedule.stage
        self._small = is_small(problem.spec)

    def make_pass(self, state: Arrays, rows: Array | None, passes: Passes | None = None) -> _Pass:
        passes, count = passes or self._passes, len(self._problem.train.x if rows is None else rows)
        return _Pass(state, rows, *passes.expect(partial(passes.training, state, rows, False), count))

    def update(
        self, made: _Pass, step: int, note: str = "", rate: float | None = None, idle: int = 0
    ) -> Update:
        stage = replace(self._stage, lr=rate, schedule="constant") if rate else self._stage
        after = expect_update(self._network, stage, step, made.state, made.exact, idle)
        update = Update(self._number, step, made.rows, made.state, after, note, rate, idle)
        emit(update.label)
        return update

    def _in_turn(self, steps: list[int], state: Arrays) -> list[tuple[_Pass, Update]]:
        """Each update starts from the one before."""
        made = []
        for step in steps:
            rows = self._schedule.rows(step)
            short = rows is not None and len(rows) < self._schedule.batch
            own = self.make_pass(state, rows)
            update = self.update(own, step, "a short batch" if short else "")
            # Past this point the reference itself has diverged, and there is nothing to agree with.
            if not _is_finite(update):
                break
            made.append((own, update))
            state = next_state(state, state, update.after.values)
        return made

    def chosen(self, weights: Arrays) -> tuple[list[Update], Expected] | None:
        """The updates, and the losses of an unbroken run. None where not even the first is finite."""
        spec, stage = self._problem.spec, self._stage
        length = 1 if stage.searches_line else LONGEST_RUN if self._small else FEWEST_UPDATES
        run = self._in_turn(list(range(min(length, stage.steps))), fresh_state(spec, stage, weights))
        if not run:
            return None
        opening = run[: FEWEST_UPDATES if self._number else FIRST_LOSSES]
        passes, updates = [made for made, _ in opening], [update for _, update in opening]
        full = [made for made, update in opening if not update.note]
        sharpest, blurred = min(full, key=lambda made: made.widening), self._blurred(passes)
        if not stage.searches_line:
            updates += [self.update(full[-1], step) for step in later_steps(spec, stage, len(opening))]
            updates += self._short_batch(len(opening), full[-1].state)
        if stage.batch and (sharpest.widening > 1 or blurred):
            repeated, alone = self._few_rows(full[-1].state, sharpest.widening > 1, blurred)
            updates += [self.update(made, len(opening) - 1, "rows without ties") for made in repeated]
            updates += [self.update(made, len(opening) - 1, "a batch of few rows") for made in alone]
            sharpest = min([sharpest, *repeated], key=lambda made: made.widening)
        if not (stage.slots or stage.searches_line):
            updates.append(self.update(sharpest, stage.steps - 1, "at a magnified rate", MAGNIFYING_RATE))
        if stage.kind.adaptive:
            updates += self._update_that_shows_eps(*opening[0])
        if stage.schedule != "constant" and not stage.searches_line:
            updates += self._updates_at_given_rates(full[0], full[-1])
        if stage.redraw_every:
            updates.append(self._after_redraw(full[-1].state, len(opening) - 1))
        losses = expect_losses(self._problem, self._passes, [update for _, update in run])
        return [update for update in updates if _is_finite(update)], losses

    def _short_batch(self, start: int, state: Arrays) -> list[Update]:
        step = self._schedule.first_short_step
        if step is None or step < start or self._problem.spec.work_per_step >= 2e8:
            return []
        return [update for _, update in self._in_turn([step], state)]

    def _blurred(self, passes: list[_Pass]) -> set[str]:
        """The gradients that none of the passes holds sharply, other than those that are zero."""
        shares = {
            name: min(made.exact.rounding[name] / np.abs(made.exact.values[name]).max() for made in passes)
            for name in (f"{weight}.gradient" for weight in self._network.parameters)
        }
        return {name for name, share in shares.items() if SHARP < share < 1}

    def _few_rows(self, state: Arrays, tied: bool, blurred: set[str]) -> tuple[list[_Pass], list[_Pass]]:
        """A large batch holds near ties and long sums, and either can hide a fault. A few rows may not.

        Repeated, they go through the graph that is timed. Alone, they also keep the sums short.
        """
        random, batch = generator(self._problem.seed, "rows without ties"), self._schedule.batch
        flat = any(layer.in_shape[1:] in ((), (1, 1)) for layer in self._network.of_type("batch_norm"))
        distinct = min(batch, 4 if flat else 1)
        for _ in range(int(np.clip(1e9 // (distinct * self._network.multiplications), 8, 64))):
            rows = random.choice(len(self._problem.train.x), distinct, replace=False)
            emit("looking for rows without ties")
            if (alone := self.make_pass(state, rows)).widening <= 1:
                repeated = [self.make_pass(state, np.resize(rows, batch))] if tied else []
                left = blurred.intersection(*(self._blurred([made]) for made in repeated))
                return repeated, [alone] if left - self._blurred([alone]) else []
        return [], []

    def _update_that_shows_eps(self, made: _Pass, first: Update) -> list[Update]:
        """Beside large gradients eps is lost in rounding. Shrinking the last layer shrinks all before it."""
        stage, gradients = self._stage, gradients_in(made.exact.values, self._network)
        earliest, last = next(iter(gradients)), f"{self._network.layers[-1].name}.weight"
        if last not in gradients or last == earliest:
            return []
        other = updated(replace(stage, eps=4 * stage.eps), 0, made.state, gradients)
        if any((np.abs(other[n] - first.after.values[n]) > first.after.rounding[n]).any() for n in gradients):
            return []
        factor = np.clip(100 * stage.eps / np.abs(gradients[earliest]).max(), ROUNDOFF, 1)
        state = made.state | {last: (made.state[last] * factor).astype(np.float32)}
        return [self.update(self.make_pass(state, made.rows), 0, "gradients shrunk to near eps")]

    def _updates_at_given_rates(self, first: _Pass, last: _Pass) -> list[Update]:
        """A schedule may change too little to show within one call, and end at a rate too small to show."""
        stage = self._stage
        inside = [
            self.update(first, step, "inside a call of several", stage.lr, idle=step)
            for step in steps_inside_call(self._problem.spec, stage)
        ]
        return [*inside, self.update(last, stage.steps - 1, "at the first rate", stage.lr)]

    def _after_redraw(self, state: Arrays, step: int) -> Update:
        problem = self._problem
        assert problem.spec.equation
        count = problem.spec.equation.terms[0].points
        points = np.vstack([problem.fresh_points(count, "parity"), problem.train.x[count:]])
        redrawn = Passes(replace(problem, train=replace(problem.train, x=points)))
        update = self.update(self.make_pass(state, None, redrawn), step, "on redrawn points")
        return replace(update, points=points)


def reference(problem: Problem) -> Reference | None:
    """None where the first update of some stage is not finite."""
    with threads_for(problem.spec):
        return _reference(problem)


@np.errstate(all="ignore")
def _reference(problem: Problem) -> Reference | None:
    passes, weights = Passes(problem), problem.weights
    updates: list[Update] = []
    losses = []
    for number in range(len(problem.spec.stages)):
        if not (chosen := _StageUpdates(problem, passes, number).chosen(weights)):
            return None
        updates += chosen[0]
        losses.append(chosen[1])
        weights = latest(updates).before
    prediction, _ = passes.expect(partial(passes.evaluation, weights, prediction_input(problem)), 1)
    return Reference(updates, losses, prediction)


@np.errstate(all="ignore")
def single_update(problem: Problem, number: int, step: int, before: Arrays, rows: Array | None) -> Update:
    updates = _StageUpdates(problem, Passes(problem), number)
    return updates.update(updates.make_pass(before, rows), step)


def probes(problem: Problem, before: Arrays, rows: Array | None) -> Expected:
    passes = Passes(problem)
    return passes.expect(
        partial(passes.training, before, rows, True), len(problem.train.x if rows is None else rows)
    )[0]


def formulas(problem: Problem, named: dict[object, Formula], x: Array) -> dict[object, Array]:
    """Each of an equation's formulas at the points."""
    assert problem.spec.equation
    module = NetworkModule(problem.spec, "cpu", torch.float64)
    for name, tensor in module.tensors.items():
        fill(tensor, problem.weights[name])
    values = formula_values(problem.spec.equation, module, list(named.values()), torch.tensor(x).double())
    return dict(zip(named, map(to_numpy, values), strict=True))
