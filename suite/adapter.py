"""What a backend implements. Everything that is measured sees a framework only through these."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import Program
from stepmark.suite.records.results import Choices
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem

MODES = ("eager", "compiled")
DEVICES = ("cpu", "gpu")
LONGEST_PLAN = 1024


@dataclass(frozen=True)
class Setup:
    backend: str
    mode: str
    device: str
    threads: int
    tf32: bool = False
    stock: bool = False  # leave out the environment settings that are there for speed


@dataclass(frozen=True, eq=False)
class Plan:
    """Up to LONGEST_PLAN updates in a row, on batches of one size."""

    first_step: int  # how many updates of this stage came before
    rates: Array  # the learning rate of each
    rows: Array | None  # [updates, batch] row numbers; None: all rows each time


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One layer on its own. Dropout is `native(x) * native_dropout + x * mask`, as in a program."""

    layer: Layer
    training: bool
    given: Arrays  # "<input>.output", its weights, and for dropout "<layer>.mask" and "native_dropout"
    upstream: Array | None  # the gradient of the loss by its output; None: the forward pass alone
    wanted: tuple[str, ...]  # what of `given` to differentiate by


class Adapter(Protocol):
    """One model under one framework. Every method returns only when the device has finished.

    The state holds the weights and running statistics by name, and "<weight>.<slot>" for each of the
    current stage's optimizer slots. Arrays that are returned are copies.
    """

    choices: Choices
    steps_per_call: int  # above 1 where several updates are unrolled into one graph

    def begin(self, stage: Stage) -> None:
        """Switches to the stage's optimizer. `set_state` follows."""

    def run(self, plan: Plan) -> Array:
        """Makes the updates, and returns the loss before each."""

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        """Takes on the flat parameters, and returns the loss there with its flat gradient."""

    def get_state(self) -> Arrays: ...

    def set_state(self, state: Arrays, step: int) -> None:
        """`step` updates of this stage have been made."""

    def set_points(self, points: Array) -> None:
        """Replaces an equation's points by as many others."""

    def set_masks(self, masks: Arrays | None) -> None:
        """Scaled dropout masks by layer name, in place of the framework's own; None brings those back."""

    def reseed(self, seed: int) -> None:
        """Restarts the generator that dropout draws from."""

    def predict(self, x: Array) -> Array:
        """The bare network in evaluation mode."""

    def probe(self, rows: Array | None) -> Arrays:
        """The outputs of `programs.probe_program`, computed the way that this adapter trains."""


class LayerAdapter(Adapter, Protocol):
    """What an adapter may add, each on its own, to make parity sharper for modules and large specs."""

    step_rounds_as_gradient: bool  # `run` and `gradient` use the same kernels, so they agree at every tie

    def layer(self, call: LayerCall) -> Arrays:
        """The output "y", each wanted "<name>.gradient", and the layer's statistics. `set_state` follows."""


class Runtime(Protocol):
    """A framework, started once in a worker with a Setup. Raises Unsupported where it can't serve it."""

    versions: dict[str, str]
    device_name: str | None

    def adapter(self, problem: Problem) -> Adapter: ...

    def evaluator(self, program: Program, weights: Arrays) -> Callable[[Array], Arrays]:
        """The program as a function of "x"."""

    def export(self, program: Program, weights: Arrays, x: Array, path: Path) -> dict[str, str]:
        """Writes ONNX with the framework's own exporter. Returns any op types in the file that stand in
        for others, each with the one that is meant."""

    def profile(self, run: Callable[[], None]) -> dict[str, float]:
        """Seconds by operator."""

    def reset_peak_device_memory(self) -> None: ...

    def peak_device_memory(self) -> int | None: ...
