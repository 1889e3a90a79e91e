"""Parity: holds an adapter's own step against the float64 reference.

Each checked update starts from the reference's state, so that rounding can't grow from one to the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil, sqrt

import numpy as np

from stepmark.suite.adapter import Adapter, Plan
from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.records.results import Check, Parity
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import INPUT
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.spec.weights import flatten, unflatten
from stepmark.suite.training.schedules import Schedule
from stepmark.suite.training.stepping import Stepper

FIRST_LOSSES = 10
ROUNDOFF = 2.0**-24
# Other kernels add in other orders, and their exp and tanh are off by more than one rounding.
MARGIN = 32
DROPOUT_SIGMAS = 6


@dataclass(frozen=True, eq=False)
class Expected:
    """Values, and for each the most by which float32 rounding can move it."""

    values: Arrays
    rounding: Arrays


@dataclass(frozen=True, eq=False)
class Update:
    """One step. `after` has the loss and the new state or, in a line-search stage, the gradient."""

    stage: int
    step: int
    rows: Array | None
    before: Arrays
    after: Expected
    note: str = ""  # what sets it apart from the run's other updates
    rate: float | None = None  # in place of the schedule's
    idle: int = 0  # how many updates at a rate of 0 come before it in the same call, on the same rows
    points: Array | None = None  # in place of the equation's first ones

    @property
    def label(self) -> str:
        return f"{_when(self.stage, self.step)}{self.note and f' ({self.note})'}"


def _when(stage: int, step: int) -> str:
    return f"stage {stage + 1}, update {step + 1}" if stage else f"update {step + 1}"


def latest(updates: list[Update]) -> Update:
    return max(updates, key=lambda update: (update.stage, update.step))


@dataclass(frozen=True, eq=False)
class Reference:
    updates: list[Update]
    losses: list[Expected]  # for each stage, of a run that is left to itself, as "loss"
    prediction: Expected  # in evaluation mode, from the state before the latest update, as "prediction"

    @property
    def first_losses(self) -> Expected:
        return self.losses[0]


def dropout_masks(problem: Problem) -> Arrays:
    """Scaled masks for the largest batch. Parity's steps all use the same ones."""
    spec, random = problem.spec, generator(problem.seed, "masks")
    return {
        layer.name: (
            (random.random((spec.largest_batch, *layer.out_shape)) >= layer.p) / (1 - layer.p)
        ).astype(np.float32)
        for layer in spec.network.of_type("dropout")
    }


def prediction_input(problem: Problem) -> Array:
    return problem.training_rows(slice(16)).x


def _check(name: str, found: Array, expected: Expected, when: str) -> Check:
    layer, quantity, what = None, name, name
    if name.startswith("layer") and " " not in name:
        position = name.removeprefix("layer").rstrip("abcdefghijklmnopqrstuvwxyz_.")
        words = name[len(f"layer{position}.") :].split(".")
        layer, quantity, what = position, words[-1], f"layer {position} {' '.join(words)}"
    return measured(quantity, layer, f"{when}, {what}", found, expected, name)


def measured(
    quantity: str, layer: str | None, where: str, found: Array, expected: Expected, name: str
) -> Check:
    value, found = expected.values[name], np.asarray(found, np.float64)
    if found.shape != value.shape:
        shapes = f"has the shape {list(found.shape)}, not {list(value.shape)}"
        return Check("shape", layer, f"{where}: {shapes}", None, 0)
    error = np.abs(found - value).ravel()
    rounding = np.broadcast_to(expected.rounding[name], value.shape).ravel()
    worst = np.argmax(error / np.maximum(rounding, 1e-200))
    size = float(error[worst]) if np.isfinite(error[worst]) else None
    return Check(quantity, layer, where, size, float(rounding[worst]))


def compare(found: Arrays, expected: Expected, when: str) -> list[Check]:
    return [_check(name, found[name], expected, when) for name in expected.values]


def failure(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if not check.passed), None)


def closeness(check: Check) -> float:
    """The error as a multiple of what rounding explains."""
    return np.inf if check.error is None else check.error / max(check.rounding, 1e-200)


def verdict(checks: list[Check], reason: str | None) -> Parity:
    """Keeps the worst check of each quantity in each layer."""
    worst: dict[tuple[str | None, str], Check] = {}
    for check in checks:
        key = (check.layer, check.quantity)
        worst[key] = max(worst.get(key, check), check, key=closeness)
    return Parity("mismatch" if reason else "ok", reason, list(worst.values()))


def plan_of(problem: Problem, update: Update, steps_per_call: int) -> Plan:
    if update.rate is None:
        return Schedule(problem, update.stage).plan(update.step, update.rows)
    # Idle updates fill the call, so that it goes through the graph that holds several.
    per_call = steps_per_call if update.idle else 1
    rates = np.zeros(per_call * ceil((update.idle + 1) / per_call))
    rates[update.idle] = update.rate
    rows = None if update.rows is None else np.tile(update.rows, (len(rates), 1))
    return Plan(update.step - update.idle, rates, rows)


def stride_of(update: Update, stepped: Arrays, shapes: Mapping[str, Shape]) -> float | None:
    """How far the weights move, as a multiple of how far they should, if that explains the mismatch."""
    before, found, wanted, rounding = (
        flatten(arrays, shapes).astype(np.float64)
        for arrays in (update.before, stepped, update.after.values, update.after.rounding)
    )
    moved, due = (found - before) / rounding, (wanted - before) / rounding
    factor = float(moved @ due) / max(float(due @ due), 1e-200)
    fits = np.abs(moved - factor * due).max() <= max(1, abs(factor))
    # A factor whose own effect is hardly more than rounding would fit any small fault.
    return factor if fits and abs(factor - 1) * np.abs(due).max() > 2 else None


class Examiner:
    """Runs in the worker, on the adapter that is timed."""

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        self._problem, self._adapter = problem, adapter
        self._shapes = problem.spec.network.parameters

    def _enter(self, update: Update) -> None:
        self._adapter.begin(self._problem.spec.stages[update.stage])
        self._adapter.set_state(update.before, update.step - update.idle)
        self._adapter.set_masks(dropout_masks(self._problem))

    def _gradient(self, update: Update) -> Arrays:
        loss, gradient = self._adapter.gradient(flatten(update.before, self._shapes), update.rows)
        return {"loss": np.array(loss)} | unflatten(gradient, self._shapes, ".gradient")

    def _stepped(self, update: Update, native_dropout: bool = False) -> Arrays:
        self._enter(update)
        if native_dropout:
            self._adapter.set_masks(None)
        if update.points is None:
            return self._made(update)
        # As in training, the points that a stage starts with are set before any others.
        self._adapter.set_points(self._problem.train.x)
        self._adapter.set_points(update.points)
        found = self._made(update)
        self._adapter.set_points(self._problem.train.x)
        return found

    def _made(self, update: Update) -> Arrays:
        if self._problem.spec.stages[update.stage].searches_line:
            return self._gradient(update)
        losses = self._adapter.run(plan_of(self._problem, update, self._adapter.steps_per_call))
        return {"loss": np.array(losses[update.idle])} | self._adapter.get_state()

    def unbroken(self, stage: int, weights: Arrays, count: int) -> list[float]:
        """The first losses of a stage, in the calls that training makes."""
        stepper = Stepper(self._adapter, self._problem, stage, weights)
        self._adapter.set_masks(dropout_masks(self._problem))
        return stepper.advance(count).tolist()

    def step(self, update: Update) -> list[Check]:
        return compare(self._stepped(update), update.after, update.label)

    def stride(self, update: Update) -> float | None:
        return stride_of(update, self._stepped(update), self._shapes)

    def probed(self, update: Update) -> Arrays:
        """Outputs, derivatives, residuals, the loss and gradients."""
        self._enter(update)
        return self._adapter.probe(update.rows) | self._gradient(update)

    def predicted(self, update: Update) -> Arrays:
        self._enter(update)
        self._adapter.set_masks(None)
        return {"prediction": self._adapter.predict(prediction_input(self._problem))}

    def native_dropout(self, update: Update) -> list[Check]:
        """The framework's own masks can't match the reference's, so they are judged by what they do."""
        layers = [layer for layer in self._problem.spec.network.of_type("dropout") if layer.p]
        if not layers:
            return []
        self._enter(update)
        self._adapter.set_masks(None)
        self._adapter.reseed(self._problem.seed + 1)
        x = self._problem.training_rows(slice(None) if update.rows is None else update.rows).x
        draws = [self._adapter.probe(update.rows) | {f"{INPUT}.output": x} for _ in range(4)]
        checks = []
        for layer in layers:
            before, after = (
                np.stack([draw[f"{name}.output"] for draw in draws]) for name in (*layer.inputs, layer.name)
            )
            checks += dropout_checks(layer, before, after)
        return checks + self._renewal_in_step(update, layers, draws)

    def _renewal_in_step(self, update: Update, layers: list[Layer], draws: list[Arrays]) -> list[Check]:
        """The probes have a graph of their own. Where masks sway their output, they must sway the step's."""
        one, other = draws[:2]
        names = [f"{layer.name}.output" for layer in layers]
        redrawn = sum(int(((one[name] == 0) != (other[name] == 0)).sum()) for name in names)
        last = f"{self._problem.spec.network.layers[-1].name}.output"
        if redrawn < 30 or np.abs(one[last] - other[last]).max() <= 1e-2 * np.abs(one[last]).max():
            return []
        first = self._stepped(update, native_dropout=True)
        repeats = (self._stepped(update, native_dropout=True) for _ in range(2))
        frozen = all(np.array_equal(again[name], first[name]) for again in repeats for name in first)
        return [renewal_check(frozen)]


def renewal_check(frozen: bool) -> Check:
    return Check("mask renewal", None, "dropout mask renewal between steps", float(frozen), 0.5)


def dropout_checks(layer: Layer, before: Array, after: Array) -> list[Check]:
    live, keep = np.abs(before) > 1e-30, 1 - layer.p
    kept = live & (after != 0)

    def rate(quantity: str, hits: Array, chance: float) -> Check:
        # Bernstein's bound, which also holds for a rare outcome among few values.
        allowed = DROPOUT_SIGMAS * sqrt(chance * (1 - chance) * hits.size) + DROPOUT_SIGMAS**2 / 3
        error, count = abs(float(hits.sum()) - chance * hits.size), max(hits.size, 1)
        return Check(
            quantity,
            layer.position,
            f"layer {layer.position} dropout {quantity}",
            error / count,
            allowed / count,
        )

    scale = float(np.abs(after[kept] / before[kept] * keep - 1).max(initial=0))
    twice = live[0] & live[1]
    return [
        rate("keep rate", kept[live], keep),
        Check("scaling", layer.position, f"layer {layer.position} dropout scaling", scale, 2**-20 / keep),
        rate("mask renewal", (kept[0] == kept[1])[twice], keep**2 + layer.p**2),
    ]


def unbroken_checks(losses: list[float], expected: Expected, stage: int) -> list[Check]:
    values, rounding = expected.values["loss"], expected.rounding["loss"]
    return [
        _check(
            "loss",
            np.array(loss),
            Expected({"loss": value}, {"loss": bound}),
            f"{_when(stage, step)} of an unbroken run",
        )
        for step, (loss, value, bound) in enumerate(zip(losses, values, rounding, strict=False))
    ]
