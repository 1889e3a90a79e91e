"""The cell's side of parity layer by layer. Only checks and samples of tensors leave its worker."""

from dataclasses import replace
from math import ceil, log, prod

import numpy as np

from stepmark.suite.adapter import Adapter, Plan
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure import parity
from stepmark.suite.measure.layer_cases import (
    GRADIENT,
    BatchCase,
    LayerCase,
    LayeredReference,
    checked_state,
    held,
)
from stepmark.suite.measure.parity import Expected, Update
from stepmark.suite.records.results import Check
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.weights import flatten, unflatten
from stepmark.suite.training.schedules import Schedule
from stepmark.suite.training.stepping import fresh_state

DROPOUT_VALUES = 2048
MOST_DRAWS = 64
FEWEST_REPEATS = 8  # losses that masks hardly sway may also round to one number by chance
# Draws count as frozen where they would all be the same by chance once in e to this power.
FROZEN_SURPRISE = 60
# Where kernels add in an order of their own choosing, two runs may tip a tie differently.
RUN_DRIFT = 0.02


class LayerExaminer:
    """Runs in the worker, on the adapter that is timed."""

    def __init__(self, problem: Problem, adapter: Adapter) -> None:
        self._problem, self._adapter, self._network = problem, adapter, problem.spec.network
        self._state = self._unshrunk = checked_state(problem)
        self._masks = parity.dropout_masks(problem)

    def _enter(self, stage: int, step: int = 0, slots: Arrays | None = None) -> None:
        spec = self._problem.spec
        self._adapter.begin(spec.stages[stage])
        self._adapter.set_state(fresh_state(spec, spec.stages[stage], self._state) | (slots or {}), step)
        self._adapter.set_masks(self._masks)

    def step_rounds_as_gradient(self) -> bool:
        return getattr(self._adapter, "step_rounds_as_gradient", False)

    def shrink_last_layer(self, factor: float) -> None:
        """That shrinks every gradient before it. A factor of 1 undoes it."""
        last = next(layer for layer in self._network.layers[::-1] if layer.parameters)
        shrunk = {name: np.asarray(self._unshrunk[name] * np.float32(factor)) for name in last.parameters}
        self._state = self._unshrunk | shrunk

    def layers(self, cases: list[LayerCase]) -> list[Check]:
        """None of them, for an adapter that can't compute a layer alone."""
        if not (compute := getattr(self._adapter, "layer", None)):
            return []
        checks = []
        for case in cases:
            call = case.call(self._network, self._state, self._masks)
            when = "layer by layer" if case.training else "layer by layer in evaluation mode"
            checks += held(compute(call), case.expected, self._network, when, call.layer)
        return checks

    def whole_model(self, stage: int, batch: BatchCase, when: str) -> tuple[list[Check], Arrays]:
        """Also returns the sampled entries of the adapter's own gradient."""
        self._enter(stage)
        shapes = self._network.parameters
        loss, flat = self._adapter.gradient(flatten(self._state, shapes), batch.rows)
        found = {"loss": np.array(loss)} | unflatten(flat, shapes, GRADIENT)
        expected = {name: value for name, value in batch.expected.items() if name in found}
        sampled = {name: found[name + GRADIENT].take(batch.entries[name]) for name in shapes}
        return held(found, expected, self._network, when), sampled

    def evaluation(self, reference: LayeredReference) -> list[Check]:
        self._enter(0)
        self._adapter.set_masks(None)
        y = self._adapter.predict(self._problem.training_rows(reference.prediction_rows).x)
        checks = held({"y": y}, reference.prediction, self._network, "evaluation mode")
        return [replace(c, quantity="prediction") if c.quantity == "output" else c for c in checks]

    def sampled_weights(self, batch: BatchCase) -> Arrays:
        return {name: self._state[name].take(entries) for name, entries in batch.entries.items()}

    def step(self, update: Update, batch: BatchCase) -> tuple[list[Check], Arrays]:
        """Checks the loss and the changed statistics, and returns the sampled entries of the new state.

        `update.before` has the slots at those entries. Everywhere else they are 0.
        """
        names = self._problem.spec.stages[update.stage].slots
        entries, slots = dict(batch.entries), {}
        for name, shape in self._network.parameters.items():
            for slot in (f"{name}.{each}" for each in names):
                entries[slot], slots[slot] = entries[name], np.zeros(shape, np.float32)
                slots[slot].put(entries[slot], update.before[slot])
        self._enter(update.stage, update.step - update.idle, slots)
        del slots
        losses = self._adapter.run(parity.plan_of(self._problem, update, self._adapter.steps_per_call))
        found = self._adapter.get_state() | {"loss": np.array(losses[update.idle])}
        kept = ("loss", *(() if update.idle else self._network.statistics))
        expected = {name: batch.expected[name] for name in kept if name in batch.expected}
        sampled = {name: found[name].take(indices) for name, indices in entries.items()}
        return held(found, expected, self._network, update.label), sampled

    def handing_on(self, stage: int, batch: BatchCase) -> list[Check]:
        """A call of several steps must give the losses of single steps whose state is handed on from outside.

        Two updates move the weights, a third step shows their effect, and the rest take other rows.
        """
        schedule, count = Schedule(self._problem, stage), max(4, self._adapter.steps_per_call)
        rates = np.zeros(count)
        rates[:2] = schedule.stage.learning_rates(np.arange(2))
        rows = None
        if batch.rows is not None:
            rows = np.stack([batch.rows] * 3 + [(batch.rows + 1) % len(self._problem.train.x)] * (count - 3))
        self._enter(stage)
        unbroken = self._adapter.run(Plan(0, rates, rows))[:4]
        self._enter(stage)
        single = np.zeros(4)
        for step in range(4):
            if step:
                self._adapter.set_state(self._adapter.get_state(), step)
            line = slice(step, step + 1)
            (single[step],) = self._adapter.run(Plan(step, rates[line], None if rows is None else rows[line]))
        moved = np.cumsum([0, *np.abs(np.diff(single[:3])), 0])
        growth = np.maximum(1, np.abs(single) / max(abs(single[0]), 1e-37))
        allowed = batch.expected["loss"].allowed[0] * growth + RUN_DRIFT * moved
        # Past a loss that is no number, there is nothing to agree with.
        finite = np.logical_and.accumulate(np.isfinite(single))
        expected = Expected({"loss": single[finite]}, {"loss": allowed[finite]})
        return parity.unbroken_checks(unbroken.tolist(), expected, stage)

    def native_dropout(self, reference: LayeredReference) -> list[Check]:
        """The framework's own masks can't match the reference's, so they are judged by what they do."""
        batch, stage = reference.stages[0].full, self._problem.spec.stages[0]
        if not (compute := getattr(self._adapter, "layer", None)):
            state = fresh_state(self._problem.spec, stage, self._state)
            update = Update(0, 0, batch.rows, state, Expected({}, {}))
            return parity.Examiner(self._problem, self._adapter).native_dropout(update)
        checks, surprise = [], 0.0
        for case in reference.layers:
            if not (
                case.training and (layer := self._network.layers[case.index]).type == "dropout" and layer.p
            ):
                continue
            call = case.call(self._network, self._state, self._masks)
            shape = case.expected["y"].load().shape
            given = {name: np.ones(value.shape, np.float32) for name, value in call.given.items()}
            given[f"{layer.name}.mask"] *= 0
            native = replace(call, given=given, upstream=None, wanted=())
            pairs = min(ceil(DROPOUT_VALUES / prod(shape)), MOST_DRAWS // 2)
            after = np.stack([compute(native)["y"] for _ in range(2 * pairs)]).reshape(2, -1)
            checks += parity.dropout_checks(layer, np.ones_like(after), after)
            surprise -= prod(shape) * log(max(layer.p, 1 - layer.p))
        return checks + self._renewal_in_step(batch, surprise)

    def _renewal_in_step(self, batch: BatchCase, surprise: float) -> list[Check]:
        """Where masks sway the loss, it must change from step to step. `surprise` is that of one repeat."""
        if surprise * MOST_DRAWS < FROZEN_SURPRISE:
            return []
        self._enter(0)
        self._adapter.set_masks(None)
        first, under_given_masks = self._loss(batch.rows), batch.expected["loss"]
        if abs(first - under_given_masks.load()) <= under_given_masks.allowed[0]:
            return []
        frozen = all(
            self._loss(batch.rows) == first for _ in range(FEWEST_REPEATS + int(FROZEN_SURPRISE / surprise))
        )
        return [parity.renewal_check(frozen)]

    def _loss(self, rows: Array | None) -> float:
        return float(self._adapter.run(Plan(0, np.zeros(1), None if rows is None else rows[None]))[0])
