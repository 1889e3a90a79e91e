"""The float64 reference: torch.nn, torch.optim and nested autograd, with no update code of stepmark's."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.optim import lr_scheduler

from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.pytorch.layers import Modules
from stepmark.backends.pytorch.rounding import ROUNDOFF, Passes, formula_values
from stepmark.suite.parity import (
    FIRST_LOSSES,
    SHORT_BATCH,
    Expected,
    Reference,
    Update,
    latest,
    prediction_input,
)
from stepmark.suite.problem import Problem, generator
from stepmark.suite.schedules import Schedule
from stepmark.suite.spec import Array, Arrays, Formula, Stage
from stepmark.suite.stepping import fresh_state

# Four updates show eps, bias correction, momentum and decay. Models that are cheap to check get more.
FEWEST_UPDATES = 4
DRIFT_MARGIN = 4
MAGNIFYING_RATE = 1024.0


def _optimizer(parameters: list[torch.Tensor], stage: Stage, step: int) -> torch.optim.Optimizer:
    own = {"betas": stage.betas, "eps": stage.eps}
    if stage.optimizer == "sgd":
        own = {"momentum": stage.momentum, "nesterov": stage.nesterov}
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[stage.optimizer]
    optimizer = kind(parameters, lr=stage.lr, weight_decay=stage.weight_decay, **own)
    if stage.schedule != "constant":
        scheduler = {
            "step": lambda: lr_scheduler.StepLR(optimizer, stage.step_size, stage.gamma),
            "exponential": lambda: lr_scheduler.ExponentialLR(optimizer, stage.gamma),
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, stage.steps, stage.min_lr),
        }[stage.schedule]()
        scheduler.last_epoch = step
        (optimizer.param_groups[0]["lr"],) = scheduler._get_closed_form_lr()
    return optimizer


def _updated(stage: Stage, step: int, state: Arrays, gradients: Arrays) -> Arrays:
    tensors = {name: torch.tensor(state[name], dtype=torch.float64) for name in gradients}
    optimizer = _optimizer(list(tensors.values()), stage, step)
    for name, tensor in tensors.items():
        tensor.grad = torch.tensor(gradients[name], dtype=torch.float64)
        slots = {slot: torch.tensor(state[f"{name}.{slot}"], dtype=torch.float64) for slot in stage.slots}
        optimizer.state[tensor] = slots | {"step": torch.tensor(float(step), dtype=torch.float64)}
    optimizer.step()
    slots = {
        f"{name}.{slot}": optimizer.state[tensors[name]][slot] for name in tensors for slot in stage.slots
    }
    return {name: tensor.numpy() for name, tensor in (tensors | slots).items()}


def _is_finite(update: Update) -> bool:
    arrays = (*update.after.values.values(), *update.after.rounding.values())
    return all(np.abs(array).max() < 1e30 for array in arrays)


class _Trajectory:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._spec, self._passes = problem, problem.spec, Passes(problem)
        self._names = list(self._spec.network.parameters)
        # The stage's update that ties blur least: by how much they do, the update, and its pass.
        self._sharpest: tuple[float, Update, Expected] | None = None

    def _gradients(self, found: Arrays) -> Arrays:
        return {name: found[f"{name}.gradient"] for name in self._names}

    def _next_state(self, state: Arrays, *changes: Arrays) -> Arrays:
        merged = {name: value for change in changes for name, value in change.items()}
        return {name: merged[name].astype(np.float32) for name in state}

    def _pass(self, state: Arrays, rows: Array | None) -> tuple[Expected, float]:
        count = len(self._problem.train.x if rows is None else rows)
        return self._passes.expect(partial(self._passes.training, state, rows, False), count)

    def update(self, number: int, step: int, state: Arrays, rows: Array | None, note: str = "") -> Update:
        exact, widening = self._pass(state, rows)
        after = self._after(self._spec.stages[number], step, state, exact)
        update = Update(number, step, rows, state, after, note)
        if _is_finite(update) and (not self._sharpest or widening < self._sharpest[0]):
            self._sharpest = widening, update, exact
        return update

    def _after(self, stage: Stage, step: int, state: Arrays, exact: Expected) -> Expected:
        """The gradient's allowance goes through the optimizer, so each weight gets what is due to it."""
        if stage.searches_line:
            kept = [name for name in exact.values if name not in self._spec.network.statistics]
            return Expected({name: exact.values[name] for name in kept}, exact.rounding)
        gradients, slack = self._gradients(exact.values), self._gradients(exact.rounding)
        slack = {
            name: slack[name] + 4 * ROUNDOFF * stage.weight_decay * np.abs(state[name]) for name in slack
        }
        after, *extremes = (
            _updated(stage, step, state, {name: gradients[name] + sign * slack[name] for name in gradients})
            for sign in (0, 1, -1)
        )
        # Stored as float32, a beta near 1 leaves few digits in 1 - beta.
        coarseness = ROUNDOFF * (
            16 + (0 if stage.optimizer == "sgd" else sum(1 / (1 - b) for b in stage.betas))
        )
        rounding = {}
        for name, value in after.items():
            change = np.abs(value - state[name] if name in gradients else value)
            spread = np.maximum(*(np.abs(extreme[name] - value) for extreme in extremes))
            stored = 4 * ROUNDOFF * np.maximum(np.abs(value), np.abs(state[name])) + 1e-37
            rounding[name] = (2 * spread + coarseness * change + stored).astype(np.float32)
        values = {name: exact.values[name] for name in ("loss", *self._spec.network.statistics)}
        values |= {name: value.astype(np.float32) for name, value in after.items()}
        return Expected(values, exact.rounding | rounding)

    def stage_updates(self, number: int, weights: Arrays) -> list[Update]:
        schedule = Schedule(self._problem, number)
        stage, network = schedule.stage, self._spec.network
        cheap = self._spec.work_per_step < 1e6 and network.size < 1e5 and number == 0
        steps = list(range(min(FIRST_LOSSES if cheap else FEWEST_UPDATES, stage.steps)))
        if stage.schedule != "constant":
            steps += [stage.step_size - 1, stage.step_size, stage.steps // 2, stage.steps - 1]
        if schedule.first_short_step is not None and self._spec.work_per_step < 2e8:
            steps.append(schedule.first_short_step)
        state, updates = fresh_state(self._spec, stage, weights), []
        self._sharpest = None
        extra: list[Update] = []
        for step in [0] if stage.searches_line else sorted({step for step in steps if step < stage.steps}):
            rows = schedule.rows(step)
            short = rows is not None and len(rows) < schedule.batch
            update = self.update(number, step, state, rows, SHORT_BATCH if short else "")
            # Past this point the reference itself has diverged, and there is nothing to agree with.
            if not _is_finite(update):
                break
            updates.append(update)
            if not step and self._sharpest and stage.optimizer in ("adam", "adamw"):
                extra = self._update_that_shows_eps(*self._sharpest[1:])
            state = self._next_state(state, state, update.after.values)
        if self._sharpest and stage.batch and self._sharpest[0] > 1:
            updates += self._update_without_ties(number, updates[-1], stage.batch)
        if self._sharpest and stage.optimizer == "sgd" and not stage.slots:
            updates.append(self._magnified(stage, *self._sharpest[1:]))
        return [update for update in updates + extra if _is_finite(update)]

    def _update_that_shows_eps(self, first: Update, exact: Expected) -> list[Update]:
        """Beside large gradients eps is lost in rounding. Shrinking the last layer shrinks all before it."""
        stage, network = self._spec.stages[first.stage], self._spec.network
        last, gradients = f"{network.layers[-1].name}.weight", self._gradients(exact.values)
        if last not in gradients or last == self._names[0]:
            return []
        other = _updated(replace(stage, eps=4 * stage.eps), 0, first.before, gradients)
        if any((np.abs(other[n] - first.after.values[n]) > first.after.rounding[n]).any() for n in gradients):
            return []
        factor = np.clip(100 * stage.eps / np.abs(gradients[self._names[0]]).max(), ROUNDOFF, 1)
        state = first.before | {last: (first.before[last] * factor).astype(np.float32)}
        after = self._after(stage, 0, state, self._pass(state, first.rows)[0])
        return [replace(first, before=state, after=after, note="gradients shrunk to near eps")]

    def _magnified(self, stage: Stage, update: Update, exact: Expected) -> Update:
        """Plain SGD shows its gradient only in the weights, whose rounding can swallow a small step."""
        stage = replace(stage, lr=MAGNIFYING_RATE, schedule="constant")
        after = self._after(stage, update.step, update.before, exact)
        note = ", ".join(filter(None, (update.note, "at a magnified rate")))
        return replace(update, after=after, note=note, rate=stage.lr)

    def _update_without_ties(self, number: int, last: Update, batch: int) -> list[Update]:
        """A large batch always holds a near tie, which could hide a fault. Few rows, repeated, may not."""
        random = generator(self._problem.seed, "rows without ties")
        network = self._spec.network
        distinct = min(
            batch,
            4 if any(layer.in_shape[1:] in ((), (1, 1)) for layer in network.of_type("batch_norm")) else 1,
        )
        for _ in range(8):
            rows = random.choice(len(self._problem.train.x), distinct, replace=False)
            if self._pass(last.before, rows)[1] <= 1:
                return [
                    self.update(number, last.step, last.before, np.resize(rows, batch), "rows without ties")
                ]
        return []

    def first_losses(self, updates: list[Update]) -> Expected:
        """A run left to itself drifts. One in float32, pushed by each update's allowance, shows how far."""
        schedule = Schedule(self._problem, 0)
        stage, random = schedule.stage, generator(self._problem.seed, "drift")
        own = [update for index, update in enumerate(updates) if (update.stage, update.step) == (0, index)]
        losses, rounding, drift = [], [], 0.0
        state = own[0].before
        reach = dict.fromkeys(self._names, np.zeros(()))
        for update in own:
            found = self._passes.training(state, update.rows, False, torch.float32)
            gradients, allowed = self._gradients(found), update.after.rounding
            losses.append(update.after.values["loss"])
            drift = max(drift, float(abs(found["loss"] - losses[-1])))
            direct = sum(float((np.abs(gradients[name]) * reach[name]).sum()) for name in self._names)
            rounding.append(np.nan_to_num(allowed["loss"] + direct + DRIFT_MARGIN * drift, nan=1e300))
            if not stage.searches_line:
                after = _updated(stage, update.step, state, gradients)
                for name in self._names:
                    after[name] += allowed[name] * random.choice([-1, 1], after[name].shape)
                    reach[name] = reach[name] + allowed[name]
                state = self._next_state(state, found, after)
        return Expected({"loss": np.array(losses)}, {"loss": np.array(rounding)})

    def reference(self) -> Reference | None:
        updates: list[Update] = []
        for number in range(len(self._spec.stages)):
            updates += self.stage_updates(
                number, latest(updates).before if updates else self._problem.weights
            )
            if not updates:
                return None
        x = prediction_input(self._problem)
        prediction, _ = self._passes.expect(partial(self._passes.evaluation, latest(updates).before, x), 1)
        return Reference(updates, self.first_losses(updates), prediction)


def reference(problem: Problem) -> Reference | None:
    """None where not even the first update is finite."""
    with np.errstate(all="ignore"):
        return _Trajectory(problem).reference()


def probes(problem: Problem, before: Arrays, rows: Array | None) -> Expected:
    passes = Passes(problem)
    return passes.expect(
        partial(passes.training, before, rows, True), len(problem.train.x if rows is None else rows)
    )[0]


def formulas(problem: Problem, named: dict[object, Formula], x: Array) -> dict[object, Array]:
    """Each of an equation's formulas at the points."""
    assert problem.spec.equation
    modules = Modules(problem.spec, "cpu", torch.float64)
    for name, tensor in modules.tensors.items():
        fill(tensor, problem.weights[name])
    values = formula_values(
        problem.spec.equation, modules.network, list(named.values()), torch.tensor(x).double()
    )
    return dict(zip(named, map(to_numpy, values), strict=True))
