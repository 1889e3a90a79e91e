"""One cell, inside its worker. The parent calls these methods in turn."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Concatenate

import numpy as np

from stepmark.backends.process.calls import P, R
from stepmark.backends.process.serving import emit
from stepmark.backends.registry import backend
from stepmark.suite import timing
from stepmark.suite.adapter import Runtime, Setup
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import NotInstalled
from stepmark.suite.measure import parity
from stepmark.suite.measure.inference import time_forward_pass
from stepmark.suite.measure.layer_examiner import LayerExaminer
from stepmark.suite.measure.plot_data import picture
from stepmark.suite.records import machine
from stepmark.suite.records.results import Choices, Inference, Progress
from stepmark.suite.spec.problem import Problem
from stepmark.suite.training.loop import Trained, Training, check_finite
from stepmark.suite.training.scoring import Scorer
from stepmark.suite.training.stepping import Stepper

# Variables that change what a library does, so a cell records them.
_TUNING_VARIABLES = (
    "ONEDNN_MAX_CPU_ISA",
    "MS_DEV_HOST_BLOCKING_RUN",
    "ATEN_CPU_CAPABILITY",
    "NVIDIA_TF32_OVERRIDE",
    "MALLOC_MMAP_MAX_",
    "MALLOC_TRIM_THRESHOLD_",
)


@cache
def runtime(setup: Setup) -> Runtime:
    chosen = backend(setup.backend)
    if find_spec(chosen.package) is None:
        raise NotInstalled(f"{chosen.package} is not installed; {chosen.install}")
    return resolve_name(chosen.runtime)(setup)


def start(setup: Setup) -> tuple[dict[str, str], str | None]:
    """Imports the framework. Returns the versions and the device's name."""
    versions = {"python": platform.python_version(), "numpy": np.__version__}
    return runtime(setup).versions | versions, runtime(setup).device_name


@dataclass(frozen=True)
class Facts:
    versions: dict[str, str]
    choices: Choices
    compile_seconds: float
    device_name: str | None


class Session:
    def __init__(self, problem: Problem, setup: Setup) -> None:
        self._problem, self._setup, self._runtime = problem, setup, runtime(setup)
        self._adapter = self._runtime.adapter(problem)
        self._scorer = Scorer(problem, self._runtime, self._adapter)
        self._examiner = parity.Examiner(problem, self._adapter)
        self._layer_examiner: LayerExaminer | None = None
        self._timed: Stepper | None = None

    def _first_stage(self) -> Stepper:
        return Stepper(self._adapter, self._problem, 0, self._problem.weights)

    def _timed_stepper(self) -> Stepper:
        if self._timed is None:
            self._adapter.set_masks(None)
            self._timed = self._first_stage()
        return self._timed

    def warm_up(self) -> Facts:
        """Compiles the first stage."""
        first = timing.timed(lambda: self._timed_stepper().warm_up())
        versions, device_name = start(self._setup)
        variables = {name: os.environ[name] for name in _TUNING_VARIABLES if name in os.environ}
        return Facts(versions, self._adapter.choices | variables, first, device_name)

    def time_steps(self, count: int) -> float:
        return self._timed_stepper().time(count)

    def size_block(self) -> tuple[int, float]:
        return timing.size_block(self.time_steps, self._adapter.steps_per_call)

    def step_times(self) -> tuple[list[float], int]:
        return timing.step_times(self.time_steps, self._adapter.steps_per_call)

    def profile(self, count: int) -> dict[str, float]:
        def run() -> None:
            self.time_steps(count)

        return self._runtime.profile(run)

    def reset_peak_memory(self) -> None:
        machine.reset_peak_memory()
        self._runtime.reset_peak_device_memory()

    def peak_memory(self) -> int:
        return machine.peak_memory()

    def peak_device_memory(self) -> int | None:
        return self._runtime.peak_device_memory()

    def first_losses(self) -> list[float]:
        self._timed = None
        stepper = self._first_stage()
        self._adapter.set_masks(parity.dropout_masks(self._problem))
        losses = stepper.advance(min(parity.FIRST_LOSSES, stepper.stage.steps))
        check_finite(losses, 0)
        return [float(loss) for loss in losses]

    def examine(
        self,
        method: Callable[Concatenate[parity.Examiner, P], R],
        /,
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> R:
        self._timed = None
        return method(self._examiner, *arguments, **keywords)

    def examine_layers(
        self, method: Callable[Concatenate[LayerExaminer, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        self._timed = None
        self._layer_examiner = self._layer_examiner or LayerExaminer(self._problem, self._adapter)
        return method(self._layer_examiner, *arguments, **keywords)

    def end_layers(self) -> None:
        """Frees what the checks held, before the next cell needs as much."""
        self._layer_examiner = None
        machine.give_memory_back()

    def train(self, checkpoint: Path | None = None, checkpoint_every: int | None = None) -> Trained:
        def report(point: Progress | None) -> None:
            if point:
                metric = "" if point.metric is None else f"  {self._problem.spec.metric} {point.metric:.6g}"
                print(f"step {point.step}  {point.seconds:.3f} s  loss {point.loss:.6g}{metric}")
            emit(point)

        self._timed = None
        self._adapter.set_masks(None)
        return Training(
            self._problem, self._adapter, self._scorer, checkpoint, checkpoint_every, report
        ).run()

    def load(self, weights: Arrays) -> None:
        self._timed = None
        Stepper(self._adapter, self._problem, 0, weights)

    def predict(self, x: Array) -> Array:
        return self._scorer.predict(x)

    def picture(self, weights: Arrays) -> dict[str, Any]:
        return picture(self._problem, self._scorer.predict, weights)

    def time_inference(self, weights: Arrays, batches: list[Array]) -> list[Inference]:
        return time_forward_pass(self._runtime, self._setup, self._problem, weights, batches)
