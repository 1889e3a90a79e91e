"""Parity: holds an adapter's own step against the float64 reference, and names what diverges first.

Each checked update starts from the reference's state, so that rounding can't grow from one to the next.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

import numpy as np

from stepmark.suite.adapter import Adapter
from stepmark.suite.problem import Problem, generator
from stepmark.suite.results import Check, Parity
from stepmark.suite.schedules import Schedule
from stepmark.suite.spec import Array, Arrays, Layer
from stepmark.suite.weights import flatten, unflatten

FIRST_LOSSES = 10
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

    @property
    def label(self) -> str:
        return f"{f'stage {self.stage + 1}, ' if self.stage else ''}update {self.step + 1}"


@dataclass(frozen=True, eq=False)
class Reference:
    updates: list[Update]
    first_losses: Expected  # of a run that is left to itself, as "loss"
    prediction: Expected  # in evaluation mode, from the state before the last update, as "prediction"


def dropout_masks(problem: Problem) -> Arrays:
    """Scaled masks for the largest batch. Parity's steps all use the same ones."""
    spec, random = problem.spec, generator(problem.seed, "masks")
    rows = max(map(spec.rows_per_step, range(len(spec.stages))))
    return {
        layer.name: ((random.random((rows, *layer.in_shape)) >= layer.p) / (1 - layer.p)).astype(np.float32)
        for layer in spec.network.of_type("dropout")
    }


def prediction_input(problem: Problem) -> Array:
    return problem.training_rows(slice(16)).x


def _check(name: str, found: Array, expected: Expected, when: str) -> Check:
    value, found = expected.values[name], np.asarray(found, np.float64)
    layer, quantity, what = None, name, name
    if name.startswith("layer") and " " not in name:
        position = name.removeprefix("layer").rstrip("abcdefghijklmnopqrstuvwxyz_.")
        words = name[len(f"layer{position}.") :].split(".")
        layer, quantity, what = position, words[-1], f"layer {position} {' '.join(words)}"
    if found.shape != value.shape:
        return Check(
            quantity, layer, f"{when}, {what} (shape {list(found.shape)}, not {list(value.shape)})", None, 0
        )
    error = np.abs(found - value).ravel()
    rounding = np.broadcast_to(expected.rounding[name], value.shape).ravel()
    worst = np.argmax(error / np.maximum(rounding, 1e-200))
    size = float(error[worst]) if np.isfinite(error[worst]) else None
    return Check(quantity, layer, f"{when}, {what}", size, float(rounding[worst]))


def compare(found: Arrays, expected: Expected, when: str) -> list[Check]:
    return [_check(name, found[name], expected, when) for name in expected.values]


def failure(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if not check.passed), None)


def describe(check: Check) -> str:
    if check.error is None:
        return f"{check.where}: not a finite number"
    return f"{check.where}: off by {check.error:.1e}, rounding explains {check.rounding:.1e}".replace(
        "e-0", "e-"
    )


def verdict(checks: list[Check], reason: str | None) -> Parity:
    """Keeps the worst check of each quantity in each layer."""

    def badness(check: Check) -> float:
        return np.inf if check.error is None else check.error / max(check.rounding, 1e-200)

    worst: dict[tuple[str | None, str], Check] = {}
    for check in checks:
        key = (check.layer, check.quantity)
        worst[key] = max(worst.get(key, check), check, key=badness)
    return Parity("mismatch" if reason else "ok", reason, list(worst.values()))


class Examiner:
    """Runs in the worker, on the adapter that is timed."""

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        self._problem, self._adapter = problem, adapter
        self._shapes = problem.spec.network.parameters

    def _enter(self, update: Update) -> None:
        self._adapter.begin(self._problem.spec.stages[update.stage])
        self._adapter.set_state(update.before, update.step)
        self._adapter.set_masks(dropout_masks(self._problem))

    def _gradient(self, update: Update) -> Arrays:
        loss, gradient = self._adapter.gradient(flatten(update.before, self._shapes), update.rows)
        return {"loss": np.array(loss)} | unflatten(gradient, self._shapes, ".gradient")

    def step(self, update: Update) -> list[Check]:
        self._enter(update)
        schedule = Schedule(self._problem, update.stage)
        if schedule.stage.searches_line:
            found = self._gradient(update)
        else:
            (loss,) = self._adapter.run(schedule.plan(update.step, update.rows))
            found = {"loss": np.array(loss)} | self._adapter.get_state()
        return compare(found, update.after, update.label)

    def probe(self, update: Update, expected: Expected) -> list[Check]:
        """Outputs, derivatives, residuals, the loss and gradients, in the order in which they are computed."""
        self._enter(update)
        return compare(self._adapter.probe(update.rows) | self._gradient(update), expected, update.label)

    def evaluation(self, update: Update, expected: Expected) -> list[Check]:
        self._enter(update)
        self._adapter.set_masks(None)
        found = {"prediction": self._adapter.predict(prediction_input(self._problem))}
        return compare(found, expected, "evaluation mode")

    def native_dropout(self, update: Update) -> list[Check]:
        """The framework's own masks can't match the reference's, so they are judged by what they do."""
        layers = [layer for layer in self._problem.spec.network.of_type("dropout") if layer.p]
        if not layers:
            return []
        self._enter(update)
        self._adapter.set_masks(None)
        self._adapter.reseed(self._problem.seed + 1)
        x = self._problem.training_rows(slice(None) if update.rows is None else update.rows).x
        draws = [self._adapter.probe(update.rows) | {"x": x} for _ in range(4)]
        sources = dict(_inputs(self._problem.spec.network.layers, "x"))
        checks = []
        for layer in layers:
            before, after = (
                np.stack([d[name] for d in draws]) for name in (sources[layer.name], f"{layer.name}.output")
            )
            checks += _dropout_checks(layer, before, after)
        return checks


def _inputs(layers: tuple[Layer, ...], source: str) -> Iterable[tuple[str, str]]:
    """Each layer's name, with the name of what it reads."""
    for layer in layers:
        yield layer.name, source
        yield from _inputs(layer.layers, source)
        source = f"{layer.name}.output"


def _dropout_checks(layer: Layer, before: Array, after: Array) -> list[Check]:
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


def first_loss_checks(losses: list[float], reference: Reference) -> list[Check]:
    expected = reference.first_losses
    values, rounding = expected.values["loss"], expected.rounding["loss"]
    return [
        _check(
            "loss",
            np.array(loss),
            Expected({"loss": value}, {"loss": bound}),
            f"update {step} of an unbroken run",
        )
        for step, (loss, value, bound) in enumerate(zip(losses, values, rounding, strict=False), 1)
    ]


def blame(step_failure: Check, probes: list[Check]) -> str:
    """The first thing that diverges, and where to look."""
    if (first := failure(probes)) is None:
        if step_failure.quantity == "loss":
            return f"{describe(step_failure)}; the forward pass alone agrees, so look at how the step takes its batch"
        part = "running statistics" if step_failure.quantity.startswith("running") else "optimizer"
        return f"{describe(step_failure)}; forward pass and gradients agree, so look at the {part}"
    hint = {
        "output": "its input agrees, so look at this layer",
        "loss": "everything before it agrees, so look at the loss",
        "gradient": "the forward pass agrees, so look at the backward pass, from this layer up to the next with weights",
    }.get(first.quantity, "every layer's output agrees, so look at the derivatives and the formula")
    return f"{describe(first)}; {hint}"
