"""Leads a cell's worker through parity layer by layer, and words the first thing that diverges."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate

import numpy as np

from stepmark.backends.process.calls import P, R, Remote
from stepmark.backends.session import Session
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure import parity, parity_words
from stepmark.suite.measure.checked_steps import UpdateChoice, sampled_updates
from stepmark.suite.measure.layer_cases import GRADIENT, BatchCase, LayeredReference, owners, weight_words
from stepmark.suite.measure.layer_examiner import LayerExaminer
from stepmark.suite.measure.parity import Expected, Update, failure
from stepmark.suite.measure.parity_words import describe
from stepmark.suite.records.results import Check
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem, generator

LISTED_CHECKS = 20
# Adam's first update hardly depends on a gradient's size, so eps shows even if that is known this loosely.
SHRUNK_SLACK = 0.05
# `expect_weights` of backends/reference/optimizer.py, in the reference's worker
ExpectWeights = Callable[[Stage, int, Arrays, Arrays, Arrays, int], Expected]


def shortlist(checks: list[Check]) -> list[Check]:
    """The failures, the worst of each quantity, and the closest calls."""
    ranked = sorted(checks, key=parity.closeness, reverse=True)
    worst = {check.quantity: check for check in reversed(ranked)}
    kept = {id(check) for check in (*worst.values(), *ranked[:LISTED_CHECKS])}
    return [check for check in checks if id(check) in kept or not check.passed]


def _size(gradient: Array) -> float:
    return float(np.abs(gradient).max(initial=0))


@dataclass(frozen=True, eq=False)
class _OwnPass:
    """The sampled entries of the weights and of the cell's own gradient, and how far its step may differ."""

    batch: BatchCase
    weights: Arrays
    gradients: Arrays
    slack: Arrays


class LayeredCellCheck:
    """Collects one cell's checks. Each part returns the reason for a mismatch, if there is one."""

    def __init__(
        self,
        problem: Problem,
        reference: LayeredReference,
        session: Remote[Session],
        expect_weights: ExpectWeights,
        tell: Callable[[str], None],
    ) -> None:
        self._problem, self._spec, self._reference = problem, problem.spec, reference
        self._session, self._expect_weights, self._tell = session, expect_weights, tell
        self._owners = owners(self._spec.network)
        self._agreed = ""  # what a hint can say of single layers
        self.checks: list[Check] = []

    def _examine(
        self, method: Callable[Concatenate[LayerExaminer, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        return self._session.call(Session.examine_layers, method, *arguments, **keywords)

    def _failure(self, checks: list[Check]) -> Check | None:
        """One fault in the whole model shows in many tensors, so only its first few failures are kept."""
        failed = [check for check in checks if not check.passed]
        self.checks += [check for check in checks if check.passed] + failed[:LISTED_CHECKS]
        return next(iter(failed), None)

    def _reason(self, checks: list[Check], hint: str) -> str | None:
        return f"{describe(failed)}; {hint}" if (failed := self._failure(checks)) else None

    def reason(self) -> str | None:
        if failed := self._failure([check for check in self._reference.capture if not check.passed]):
            return parity_words.capture_reason(failed)
        reasons = (self._stage(number) for number in range(len(self._spec.stages)))
        reason = self._layers() or next(filter(None, reasons), None) or self._rest()
        self._session.call(Session.end_layers)
        return reason

    def _layers(self) -> str | None:
        self._tell("layer by layer")
        checks = self._examine(LayerExaminer.layers, self._reference.layers)
        self.checks += checks
        self._agreed = "each layer agrees alone, so " if checks else ""
        if not (first := failure(checks)):
            return None
        modes = (self._spec.network.in_mode(training) for training in (False, True))
        kind = {layer.position: layer.type for network in modes for layer in network}[str(first.layer)]
        others = len({check.layer for check in checks if not check.passed}) - 1
        more = f"; {others} more {'layers differ' if others > 1 else 'layer differs'}" if others else ""
        return f"{describe(first)}; its inputs are the reference's, so look at this {kind} layer{more}"

    def _stage(self, number: int) -> str | None:
        case, stage = self._reference.stages[number], self._spec.stages[number]
        for batch in filter(None, (case.full, case.short)):
            when = f"{f'stage {number + 1}, ' if number else ''}the whole model"
            when += " on a short batch" if batch is case.short else ""
            self._tell(when)
            checks, gradients = self._examine(LayerExaminer.whole_model, number, batch, when)
            if failed := self._failure(checks):
                suspect = "the loss and the forward pass" if failed.layer is None else "the backward pass"
                return f"{describe(failed)}; {self._agreed}look at {suspect} as a whole"
            if stage.searches_line:
                continue
            own, short = self._own_pass(batch, gradients), batch is case.short
            if reason := self._updates(number, own, sampled_updates(self._problem, number, short)):
                return reason
            if stage.kind.adaptive and not short and (reason := self._update_that_shows_eps(number, own)):
                return reason
        if stage.searches_line:
            return None
        self._tell("an unbroken run")
        return self._reason(
            self._examine(LayerExaminer.handing_on, number, case.full), parity_words.HANDING_ON_HINT
        )

    def _own_pass(self, batch: BatchCase, gradients: Arrays) -> _OwnPass:
        sharp = self._examine(LayerExaminer.step_rounds_as_gradient)
        slack = {
            n: np.array(batch.sharp[n] if sharp else batch.expected[n + GRADIENT].allowed[1])
            for n in gradients
        }
        return _OwnPass(batch, self._examine(LayerExaminer.sampled_weights, batch), gradients, slack)

    def _update(
        self, number: int, own: _OwnPass, step: int, note: str = "", rate: float | None = None, idle: int = 0
    ) -> Update:
        """After the first step, the optimizer's slots are drawn at about the size of the gradients."""
        stage, random = self._spec.stages[number], generator(self._problem.seed, "slots", step)
        before = dict(own.weights)
        for name, gradient in own.gradients.items():
            size = _size(gradient) / 4 if step else 0
            for slot in stage.slots:
                drawn = size * random.normal(size=gradient.shape)
                before[f"{name}.{slot}"] = (
                    drawn**2 + size**2 / 16 if slot == "exp_avg_sq" else drawn
                ).astype(np.float32)
        at_rate = replace(stage, lr=rate, schedule="constant") if rate else stage
        after = self._expect_weights(at_rate, step, before, own.gradients, own.slack, idle)
        return Update(number, step, own.batch.rows, before, after, note, rate, idle)

    def _step_checks(self, update: Update, own: _OwnPass) -> tuple[list[Check], Arrays]:
        checks, found = self._examine(LayerExaminer.step, update, own.batch)
        # What is neither trained nor a statistic that layers change must stay exactly as it is.
        changed = self._reference.stages[update.stage].full.expected
        still = [name for name in self._owners if name not in own.gradients and name not in changed]
        values = update.after.values | {name: update.before[name] for name in still}
        expected = Expected(values, dict.fromkeys(still, np.zeros(())) | update.after.rounding)
        for name in values:
            weight, slot = (name, "") if name in own.weights else name.rsplit(".", 1)
            owner = self._owners.get(weight)
            where = f"{update.label}, {weight_words(weight, owner)} {slot}".rstrip()
            quantity = slot or ("weight" if weight in own.gradients else "frozen weight")
            checks.append(
                parity.measured(
                    quantity, owner.position if owner else None, where, found[name], expected, name
                )
            )
        return checks, found

    def _update_that_shows_eps(self, number: int, own: _OwnPass) -> str | None:
        """Beside large gradients eps is lost in rounding, so they are shrunk."""
        stage, first = self._spec.stages[number], self._update(number, own, 0)
        other = self._expect_weights(
            replace(stage, eps=4 * stage.eps), 0, first.before, own.gradients, own.slack, 0
        )
        if failure(parity.compare(other.values, first.after, "")):
            return None
        size = max(_size(next(iter(own.gradients.values()))), stage.eps, 1e-37)
        self._examine(
            LayerExaminer.shrink_last_layer, float(np.clip(100 * stage.eps / size, parity.ROUNDOFF, 1))
        )
        batch = replace(own.batch, expected={})
        _, gradients = self._examine(LayerExaminer.whole_model, number, batch, "")
        slack = {
            name: np.array(
                _size(each) * (SHRUNK_SLACK + own.slack[name] / max(_size(own.gradients[name]), 1e-37))
            )
            for name, each in gradients.items()
        }
        shrunk = replace(self._own_pass(own.batch, gradients), batch=batch, slack=slack)
        finite = all(map(np.isfinite, slack.values()))
        reason = self._updates(number, shrunk, [UpdateChoice(0, "gradients shrunk to near eps")] * finite)
        self._examine(LayerExaminer.shrink_last_layer, 1)
        return reason

    def _updates(self, number: int, own: _OwnPass, chosen: list[UpdateChoice]) -> str | None:
        agreed = -1
        for index, choice in enumerate(chosen):
            self._tell(f"update {index + 1} of {len(chosen)}")
            update = self._update(number, own, *choice)
            checks, found = self._step_checks(update, own)
            if not failure(checks):
                self.checks = shortlist(self.checks + checks)
                agreed = update.step
                continue
            while not update.note and update.step - agreed > 1:
                self._tell(f"looking for the first wrong update, from {agreed + 2} to {update.step + 1}")
                middle = self._update(number, own, (agreed + update.step) // 2)
                if failure((result := self._step_checks(middle, own))[0]):
                    update, (checks, found) = middle, result
                else:
                    agreed = middle.step
            failed = self._failure(checks)
            assert failed
            return f"{describe(failed)}; {self._step_hint(update, own, failed, found)}"
        return None

    def _step_hint(self, update: Update, own: _OwnPass, failed: Check, found: Arrays) -> str:
        stage = self._spec.stages[update.stage]
        if update.idle:
            return parity_words.OWN_RATE_HINT
        if failed.quantity == "loss":
            return parity_words.BATCH_HINT
        if failed.quantity == "frozen weight":
            return f"{parity_words.AGREED}, so look at what the step does to weights that are not trained"
        if failed.quantity not in ("weight", *stage.slots):
            return parity_words.STATISTICS_HINT
        shapes = {name: gradient.shape for name, gradient in own.gradients.items()}
        stride = parity.stride_of(update, found, shapes) if failed.quantity == "weight" else None
        hint = parity_words.optimizer_hint(
            stage, update.step, None if update.rows is None else len(update.rows), stride
        )
        return hint if stride is not None else f"{hint}, and at the gradient inside the step"

    def _rest(self) -> str | None:
        self._tell("evaluation mode")
        evaluation = self._examine(LayerExaminer.evaluation, self._reference)
        return self._reason(
            evaluation, f"{self._agreed}look at the network in evaluation mode"
        ) or self._reason(
            self._examine(LayerExaminer.native_dropout, self._reference), parity_words.DROPOUT_HINT
        )
