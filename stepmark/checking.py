"""Leads a cell's worker through the parity checks, and words the first thing that diverges."""

from collections.abc import Callable
from typing import Any

from stepmark.backends.worker import WorkerError, cause_of
from stepmark.services import Services
from stepmark.suite import parity
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import Unsupported
from stepmark.suite.problem import Problem
from stepmark.suite.results import Cause, Check, Parity
from stepmark.suite.spec import Network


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


class Judge:
    """Holds one problem's reference. `reference` is None where there is none, and `excuse` says why."""

    def __init__(self, services: Services, problem: Problem) -> None:
        self._services, self._problem = services, problem
        self.reference: parity.Reference | None = None
        self._probes: dict[parity.Update, parity.Expected] = {}
        self.excuse = "the float64 reference is not finite after one update"
        self.cause: Cause = "unsupported"
        try:
            self.reference = services.reference("reference", problem)
        except (Unsupported, WorkerError) as error:
            self.cause = cause_of(error)
            self.excuse = f"no float64 reference: {error}"

    def judge(
        self, call: Callable[..., Any], setup: Setup, first_losses: list[float], thorough: bool = False
    ) -> Parity:
        """`call` calls the cell's Session. The probes run after a mismatch, or if `thorough`."""
        if self.reference is None:
            return Parity("unchecked", self.excuse, cause=self.cause)
        if setup.tf32 and setup.device == "gpu":
            return Parity("unchecked", "TF32 rounds too coarsely for a fault to be told from rounding")
        checks, reason = self._updates(call, self.reference.updates, thorough)
        if not reason:
            rest, reason = self._rest(call, self.reference, first_losses)
            checks += rest
        return parity.verdict(checks, reason and f"{setup.backend} {setup.mode}, {reason}")

    def probes(self, update: parity.Update) -> parity.Expected:
        if update not in self._probes:
            self._probes[update] = self._services.reference(
                "probes", self._problem, update.before, update.rows
            )
        return self._probes[update]

    def _updates(
        self, call: Callable[..., Any], updates: list[parity.Update], thorough: bool
    ) -> tuple[list[Check], str | None]:
        checks: list[Check] = []
        for update in updates:
            own, probes = call("examine", "step", update), []
            failed = parity.failure(own)
            if failed or (thorough and update in (updates[0], parity.latest(updates))):
                probes = parity.compare(call("examine", "probed", update), self.probes(update), update.label)
            checks += probes + own
            if first := parity.failure(probes):
                return checks, f"{_describe(first)}; {_probe_hint(self._problem.spec.network, first)}"
            if failed:
                return checks, f"{_describe(failed)}; {self._step_hint(call, update, failed)}"
        return checks, None

    def _step_hint(self, call: Callable[..., Any], update: parity.Update, failed: Check) -> str:
        """For a step that diverges although its probes agree."""
        stage, agreed = self._problem.spec.stages[update.stage], "forward pass and gradients agree"
        if failed.quantity == "loss" or stage.searches_line:
            return "the forward pass alone agrees, so look at how the step takes its batch"
        if failed.quantity.startswith("running"):
            return f"{agreed}, so look at the running statistics"
        stride = call("examine", "stride", update) if failed.quantity in ("weight", "bias") else None
        suspect = (
            "how the step treats a short batch" if update.note == parity.SHORT_BATCH else "the optimizer"
        )
        if stride is None:
            return f"{agreed}, so look at {suspect}"
        if stride == 0:
            return f"{agreed} but no weight moves, so look at {suspect}"
        schedule = " and the schedule" if update.step and stage.schedule != "constant" else ""
        moves = f"every weight moves {stride:.5g} times as far as it should"
        return f"{agreed} but {moves}, so look at {suspect}{schedule}"

    def _rest(
        self, call: Callable[..., Any], reference: parity.Reference, first_losses: list[float]
    ) -> tuple[list[Check], str | None]:
        """What no single update under given masks can show."""
        predicted = call("examine", "predicted", parity.latest(reference.updates))
        evaluation = parity.compare(predicted, reference.prediction, "evaluation mode")
        dropout = call("examine", "native_dropout", reference.updates[0])
        unbroken = parity.first_loss_checks(first_losses, reference)
        reasons = (
            f"{_describe(failed)}; {hint}"
            for checks, hint in (
                (evaluation, _evaluation_hint(self._problem.spec.network)),
                (dropout, "everything agrees under given masks, so look at the native dropout"),
                (unbroken, "each single update agrees, so look at what one step hands to the next"),
            )
            if (failed := parity.failure(checks))
        )
        return evaluation + dropout + unbroken, next(reasons, None)
