"""Leads a cell's worker through the parity checks."""

from collections.abc import Callable
from typing import Any

from stepmark.backends.worker import WorkerError
from stepmark.services import Services
from stepmark.suite import parity
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import Unsupported
from stepmark.suite.problem import Problem
from stepmark.suite.results import Check, Parity


class Judge:
    """Holds one problem's reference. `reference` is None where there is none, and `excuse` says why."""

    def __init__(self, services: Services, problem: Problem) -> None:
        self._services, self._problem = services, problem
        self.reference: parity.Reference | None = None
        self.excuse = "the float64 reference is not finite after one update"
        try:
            self.reference = services.reference("reference", problem)
        except (Unsupported, WorkerError) as error:
            self.excuse = f"no float64 reference: {error}"

    def judge(
        self, call: Callable[..., Any], setup: Setup, first_losses: list[float], thorough: bool = False
    ) -> Parity:
        """`call` calls the cell's Session. The probes run after a mismatch, or if `thorough`."""
        if self.reference is None:
            return Parity("unchecked", self.excuse)
        if setup.tf32 and setup.device == "gpu":
            return Parity("unchecked", "TF32 rounds too coarsely for a fault to be told from rounding")
        checks: list[Check] = []
        reason, updates = None, self.reference.updates
        for update in updates:
            own = call("examine", "step", update)
            probes = []
            if (failed := parity.failure(own)) or (thorough and update in (updates[0], updates[-1])):
                expected = self._services.reference("probes", self._problem, update.before, update.rows)
                probes = call("examine", "probe", update, expected)
            checks += probes + own
            if failed := failed or parity.failure(probes):
                reason = parity.blame(failed, probes)
                break
        else:
            rest = {
                "training agrees, so look at what the layers do in evaluation mode": call(
                    "examine", "evaluation", updates[-1], self.reference.prediction
                ),
                "everything agrees under given masks, so look at the native dropout": call(
                    "examine", "native_dropout", updates[0]
                ),
                "each single update agrees, so look at what one step hands to the next": parity.first_loss_checks(
                    first_losses, self.reference
                ),
            }
            for hint, own in rest.items():
                checks += own
                if not reason and (failed := parity.failure(own)):
                    reason = f"{parity.describe(failed)}; {hint}"
        return parity.verdict(checks, reason and f"{setup.backend} {setup.mode}, {reason}")
