"""Leads a cell's worker through the parity checks, and words the first thing that diverges."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate

import numpy as np

from stepmark.backends import worker_only
from stepmark.backends.process.calls import Caller, P, R, Remote
from stepmark.backends.process.worker import WorkerError
from stepmark.backends.session import Session
from stepmark.runs.pool import WorkerPool
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import Diverged, InputError, NotInstalled, Unsupported
from stepmark.suite.measure import parity
from stepmark.suite.measure.parity import Examiner
from stepmark.suite.records.results import Cause, Check, Parity
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.problem import Problem

Tell = Callable[[str], None]


def _describe(check: Check) -> str:
    if check.error is None:
        return check.where if check.quantity == "shape" else f"{check.where}: not a finite number"
    sizes = f"off by {check.error:.1e}, rounding explains {check.rounding:.1e}"
    return f"{check.where}: {sizes.replace('e-0', 'e-')}"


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


def _stride_words(stride: float) -> str:
    if stride == 0:
        return "no weight moves"
    if abs(stride - 1) >= 0.01:
        return f"every weight moves {stride:.5g} times as far as it should"
    percent = np.format_float_positional(100 * abs(stride - 1), 2, fractional=False, trim="-")
    return f"every weight moves {percent}% {'further' if stride > 1 else 'less far'} than it should"


class _NoReference(Exception):
    """Sets the reference's failures apart from those of the cell's own worker."""

    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


class Judge:
    """Holds one problem's reference. `reference` is None where there is none, and `why_unchecked` says why.

    Each `tell` is given short phrases that say how far the work has come.
    """

    def __init__(self, pool: WorkerPool, problem: Problem, tell: Tell | None = None) -> None:
        self._pool, self.problem = pool, problem
        self.reference: parity.Reference | None = None
        self._probes: dict[parity.Update, parity.Expected] = {}
        self.why_unchecked = "the float64 reference is not finite after one update"
        self.cause: Cause = "unsupported"
        if tell:
            tell("starting")
        try:
            with self._reference_worker() as worker:
                self.reference = worker.reporting(tell).call(worker_only.trajectory.reference, problem)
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

    def judge(
        self,
        session: Remote[Session],
        setup: Setup,
        first_losses: list[float],
        thorough: bool = False,
        tell: Tell | None = None,
    ) -> Parity:
        """The probes run after a mismatch, or if `thorough`."""
        if self.reference is None:
            return Parity("unchecked", self.why_unchecked, cause=self.cause)
        if setup.tf32 and setup.device == "gpu":
            coarse = "TF32 rounds too coarsely for a fault to be told from rounding"
            return Parity("unchecked", coarse, cause="unsupported")
        cell = _CellCheck(self, self.reference, session, tell or (lambda _: None))
        name = f"{setup.backend} {setup.mode}"
        try:
            reason = cell.updates(thorough) or cell.rest(first_losses)
        except _NoReference as error:
            # A mismatch that was found stands, although it can't be placed.
            if failed := parity.failure(cell.checks):
                found = parity.verdict(cell.checks, f"{name}, {_describe(failed)}; {error}")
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
                    return f"{_describe(first)}; {_probe_hint(self._spec.network, first)}"
            if failed:
                if index and not update.note:
                    update, failed = self._onset(updates[index - 1], update, failed)
                return f"{_describe(failed)}; {self._step_hint(update, failed)}"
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
        stage, agreed = self._spec.stages[update.stage], "forward pass and gradients agree"
        if update.points is not None:
            return "everything agrees on the first points, so look at how set_points replaces them"
        if update.idle:
            return "each single update agrees, so look at how a call gives each of its steps its own rate"
        if failed.quantity == "loss" or stage.searches_line:
            return "the forward pass alone agrees, so look at how the step takes its batch"
        if failed.quantity.startswith("running"):
            return f"{agreed}, so look at the running statistics"
        stride = self._examine(Examiner.stride, update) if failed.quantity in ("weight", "bias") else None
        short = update.rows is not None and len(update.rows) < (stage.batch or 0)
        suspect = "how the step treats a short batch" if short else "the optimizer"
        if stride is None:
            return f"{agreed}, so look at {suspect}"
        schedule = " and the schedule" if stride and update.step and stage.schedule != "constant" else ""
        return f"{agreed} but {_stride_words(stride)}, so look at {suspect}{schedule}"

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
            f"{_describe(failed)}; {hint}"
            for checks, hint in (
                (evaluation, _evaluation_hint(self._spec.network)),
                (dropout, "everything agrees under given masks, so look at the native dropout"),
                (unbroken, "each single update agrees, so look at what one step hands to the next"),
            )
            if (failed := parity.failure(checks))
        )
        return next(reasons, None)
