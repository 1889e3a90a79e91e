"""Leads a cell's worker through the parity checks, and words the first thing that diverges."""

import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate

from stepmark.backends import worker_only
from stepmark.backends.process.calls import Caller, P, R, Remote
from stepmark.backends.session import Session
from stepmark.runs.layer_judge import LayeredCellCheck, shortlist
from stepmark.runs.pool import WorkerPool
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Arrays
from stepmark.suite.errors import Diverged, InputError, NotInstalled, Unsupported, WorkerError
from stepmark.suite.measure import parity, parity_words
from stepmark.suite.measure.layer_cases import LayeredReference, is_layered
from stepmark.suite.measure.parity import Examiner
from stepmark.suite.measure.parity_words import describe
from stepmark.suite.records.results import Cause, Check, Parity
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem

Tell = Callable[[str], None]


def _probe_hint(network: Network, first: Check) -> str:
    """Probes come in the order in which they are computed, so everything before `first` agrees."""
    layers = list(network)
    if first.layer is None:
        if first.quantity == "loss":
            return "everything before it agrees, so look at the loss"
        return "every layer's output agrees, so look at the derivatives and the formula"
    index = [layer.position for layer in layers].index(first.layer)
    if first.quantity != "gradient":
        return f"its input agrees, so look at this {layers[index].type} layer"
    start = next((f"layer {layer.position}" for layer in layers[index + 1 :] if layer.parameters), "the loss")
    return f"the forward pass agrees, so look at the backward pass from {start} to layer {first.layer}"


def _evaluation_hint(network: Network) -> str:
    layers = [f"layer {layer.position} ({layer.type})" for layer in network.of_type("batch_norm", "dropout")]
    return f"training agrees, so look at {' or '.join(layers) or 'the network'} in evaluation mode"


class _NoReference(Exception):
    """Sets the reference's failures apart from those of the cell's own worker."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


class Judge:
    """Holds one problem's reference: `layered` for a module or a large spec, and `reference` for any other.

    Both are None where there is none, and `why_unchecked` says why. The files of `layered` go with the judge.
    Each `tell` is given short phrases that say how far the work has come.
    """

    def __init__(self, pool: WorkerPool, problem: Problem, tell: Tell | None = None) -> None:
        self._pool, self.problem = pool, problem
        self.reference: parity.Reference | None = None
        self.layered: LayeredReference | None = None
        self._probes: dict[parity.Update, parity.Expected] = {}
        self.why_unchecked = "the float64 reference is not finite after one update"
        self.cause: Cause = "unsupported"
        if tell:
            tell("starting")
        self._compute(tell)

    def _compute(self, tell: Tell | None) -> None:
        self.layered = None
        try:
            with self._reference_worker() as worker:
                if not is_layered(self.problem.spec):
                    self.reference = worker.reporting(tell).call(
                        worker_only.trajectory.reference, self.problem
                    )
                elif layered := worker.reporting(tell).call(worker_only.layered.reference, self.problem):
                    weakref.finalize(self, shutil.rmtree, layered.folder, ignore_errors=True)
                    self.layered = layered
        except _NoReference as error:
            self.cause, self.why_unchecked = error.cause, str(error)

    @contextmanager
    def _reference_worker(self) -> Iterator[Caller]:
        try:
            yield self._pool.reference()
        except NotInstalled as error:
            raise _NoReference("not_installed", f"no float64 reference: {error}") from error
        except Unsupported as error:
            raise _NoReference("unsupported", f"no float64 reference: {error}") from error
        except (WorkerError, InputError, Diverged) as error:
            raise _NoReference("broke", f"the float64 reference broke: {error}") from error

    def probes(self, update: parity.Update) -> parity.Expected:
        if update not in self._probes:
            with self._reference_worker() as worker:
                self._probes[update] = worker.call(
                    worker_only.trajectory.probes, self.problem, update.before, update.rows
                )
        return self._probes[update]

    def moved(self, update: parity.Update, step: int) -> parity.Update:
        """The update from the same state and rows, at another step of its stage."""
        with self._reference_worker() as worker:
            return worker.call(
                worker_only.trajectory.single_update,
                self.problem,
                update.stage,
                step,
                update.before,
                update.rows,
            )

    def _expect_weights(
        self, stage: Stage, step: int, state: Arrays, gradients: Arrays, slack: Arrays, idle: int
    ) -> parity.Expected:
        with self._reference_worker() as worker:
            return worker.call(
                worker_only.optimizer.expect_weights, stage, step, state, gradients, slack, idle
            )

    def judge(
        self,
        session: Remote[Session],
        setup: Setup,
        first_losses: list[float],
        thorough: bool = False,
        tell: Tell | None = None,
    ) -> Parity:
        """The probes run after a mismatch, or if `thorough`."""
        if self.layered and not self.layered.folder.exists():
            self._compute(tell)  # the reference's worker has died since, and its files went with it
        if not (reference := self.layered or self.reference):
            return Parity("unchecked", self.why_unchecked, cause=self.cause)
        if setup.tf32 and setup.device == "gpu":
            coarse = "TF32 rounds too coarsely for a fault to be told from rounding"
            return Parity("unchecked", coarse, cause="unsupported")
        name, tell = f"{setup.backend} {setup.mode}", tell or (lambda _: None)
        cell: LayeredCellCheck | _CellCheck
        try:
            if isinstance(reference, LayeredReference):
                cell = LayeredCellCheck(self.problem, reference, session, self._expect_weights, tell)
                reason = cell.reason()
                cell.checks = shortlist(cell.checks)
            else:
                cell = _CellCheck(self, reference, session, tell)
                reason = cell.updates(thorough) or cell.rest(first_losses)
        except _NoReference as error:
            # A mismatch that was found stands, although it can't be placed.
            if failed := parity.failure(cell.checks):
                found = parity.verdict(cell.checks, f"{name}, {describe(failed)}; {error}")
                return replace(found, cause=error.cause)
            return Parity("unchecked", str(error), cause=error.cause)
        return parity.verdict(cell.checks, reason and f"{name}, {reason}")


class _CellCheck:
    """Collects one cell's checks. `updates` and `rest` return the reason for a mismatch, if there is one."""

    def __init__(
        self, judge: Judge, reference: parity.Reference, session: Remote[Session], tell: Tell
    ) -> None:
        self._judge, self._reference, self._session, self._tell = judge, reference, session, tell
        self._spec = judge.problem.spec
        self.checks: list[Check] = []

    def _examine(
        self, method: Callable[Concatenate[Examiner, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        return self._session.call(Session.examine, method, *arguments, **keywords)

    def updates(self, thorough: bool) -> str | None:
        updates = self._reference.updates
        for index, update in enumerate(updates):
            self._tell(f"update {index + 1} of {len(updates)}")
            start, own = len(self.checks), self._examine(Examiner.step, update)
            self.checks += own
            failed = parity.failure(own)
            if failed or (thorough and update in (updates[0], parity.latest(updates))):
                self._tell(f"probing update {index + 1} of {len(updates)}")
                expected = self._judge.probes(update)
                probes = parity.compare(self._examine(Examiner.probed, update), expected, update.label)
                self.checks[start:start] = probes
                if first := parity.failure(probes):
                    return f"{describe(first)}; {_probe_hint(self._spec.network, first)}"
            if failed:
                if index and not update.note:
                    update, failed = self._onset(updates[index - 1], update, failed)
                return f"{describe(failed)}; {self._step_hint(update, failed)}"
        return None

    def _onset(self, good: parity.Update, bad: parity.Update, failed: Check) -> tuple[parity.Update, Check]:
        """Bisects the steps between two checked updates for the first that is wrong."""
        agreed = good.step if good.stage == bad.stage else -1
        while bad.step - agreed > 1:
            self._tell(f"looking for the first wrong update, from {agreed + 2} to {bad.step + 1}")
            middle = self._judge.moved(bad, (agreed + bad.step) // 2)
            if found := parity.failure(self._examine(Examiner.step, middle)):
                bad, failed = middle, found
            else:
                agreed = middle.step
        return bad, failed

    def _step_hint(self, update: parity.Update, failed: Check) -> str:
        """For a step that diverges although its probes agree."""
        stage = self._spec.stages[update.stage]
        if update.points is not None:
            return "everything agrees on the first points, so look at how set_points replaces them"
        if update.idle:
            return parity_words.OWN_RATE_HINT
        if failed.quantity == "loss" or stage.searches_line:
            return parity_words.BATCH_HINT
        if failed.quantity.startswith("running"):
            return parity_words.STATISTICS_HINT
        stride = self._examine(Examiner.stride, update) if failed.quantity in ("weight", "bias") else None
        rows = None if update.rows is None else len(update.rows)
        return parity_words.optimizer_hint(stage, update.step, rows, stride)

    def _unbroken(self, first_losses: list[float]) -> list[Check]:
        checks = []
        for number, expected in enumerate(self._reference.losses):
            losses, count = [] if number else first_losses, len(expected.values["loss"])
            # A single loss would only repeat the stage's first update.
            if count > max(len(losses), 1):
                self._tell(f"an unbroken run of {count} updates")
                first = next(update for update in self._reference.updates if update.stage == number)
                losses = self._examine(Examiner.unbroken, number, first.before, count)
            checks += parity.unbroken_checks(losses, expected, number)
        return checks

    def rest(self, first_losses: list[float]) -> str | None:
        """What no single update under given masks can show."""
        reference = self._reference
        self._tell("evaluation mode")
        predicted = self._examine(Examiner.predicted, parity.latest(reference.updates))
        evaluation = parity.compare(predicted, reference.prediction, "evaluation mode")
        unbroken = self._unbroken(first_losses)
        dropout = self._examine(Examiner.native_dropout, reference.updates[0])
        self.checks += evaluation + dropout + unbroken
        reasons = (
            f"{describe(failed)}; {hint}"
            for checks, hint in (
                (evaluation, _evaluation_hint(self._spec.network)),
                (dropout, parity_words.DROPOUT_HINT),
                (unbroken, parity_words.HANDING_ON_HINT),
            )
            if (failed := parity.failure(checks))
        )
        return next(reasons, None)
