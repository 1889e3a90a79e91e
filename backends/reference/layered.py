"""The float64 reference of a user's module or a large spec: one state and batch, checked layer by layer."""

import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from stepmark.backends.process.serving import emit
from stepmark.backends.process.wire import SCRATCH
from stepmark.backends.reference.layer_sweep import LayerSweep, ValueFolder
from stepmark.backends.reference.rounding import TIE_MARGIN, threads_for
from stepmark.backends.reference.whole_passes import MeasuredPass, WholePasses, strays
from stepmark.backends.user_module.wrapper import UserModule
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.layer_cases import (
    GRADIENT,
    BatchCase,
    LayeredReference,
    StageCase,
    StoredValue,
    held,
    magnitude,
)
from stepmark.suite.records.machine import give_memory_back
from stepmark.suite.records.results import Check
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.training.schedules import Schedule

PREDICTION_ROWS = 3
BATCHES_TRIED = 4
CHEAP_WORK = 2e7
# A tensor's updates are checked at both its ends, at its largest gradients, and at random entries.
END_ENTRIES, LARGEST_ENTRIES, RANDOM_ENTRIES = 128, 256, 1536
# Two gradients from the same kernels are held this close, as a share of their size, where rounding allows.
SAME_KERNELS = 1e-4
SAME_KERNELS_MARGIN = 4


def _entries(size: int, gradient: Array | None, random: np.random.Generator) -> Array:
    if size <= 2 * END_ENTRIES + LARGEST_ENTRIES + RANDOM_ENTRIES:
        return np.arange(size)
    chosen = [np.arange(-END_ENTRIES, END_ENTRIES) % size, random.integers(size, size=RANDOM_ENTRIES)]
    if gradient is not None:
        chosen.append(torch.from_numpy(gradient).flatten().abs().topk(LARGEST_ENTRIES).indices.numpy())
    return np.unique(np.concatenate(chosen))


def _sharp(measured: MeasuredPass, name: str) -> float:
    size, stray, rounding = (
        float(each[1])
        for each in (magnitude(measured.exact[name]), measured.stray[name], measured.rounding[name])
    )
    # A gradient that cancels to nothing is all rounding, and no small fault could show in it.
    if stray > 10 * SAME_KERNELS * size:
        return rounding
    return min(max(SAME_KERNELS * size, SAME_KERNELS_MARGIN * stray), rounding)


@dataclass(eq=False)
class _WholeModel:
    """One pass, on its way to a BatchCase. `values` have the allowance for rounding alone."""

    training: bool
    rows: Array | None
    values: dict[str, StoredValue]
    ties: Arrays
    entries: Arrays
    sharp: dict[str, float]

    def case(self) -> BatchCase:
        expected = {n: replace(each, allowed=each.allowed + self.ties[n]) for n, each in self.values.items()}
        return BatchCase(self.rows, expected, self.entries, self.sharp)


class _NotFinite(Exception):
    pass


class _LayeredBuilder:
    def __init__(self, problem: Problem, path: Path) -> None:
        self._problem, self._network = problem, problem.spec.network
        self._passes, self._folder = WholePasses(problem), ValueFolder(path)
        self._by_size: dict[int | None, _WholeModel] = {}

    def _whole_model(self, training: bool, batches: list[Array | None]) -> _WholeModel:
        """On the first batch that has no near ties, or else on the one where they matter least."""
        tried = []
        for rows in batches:
            tried.append((rows, measured := self._passes.measure(training, rows)))
            tried = [min(tried, key=lambda each: each[1].widening)]
            if measured.widening <= 1:
                break
        ((rows, measured),) = tried
        exact, random = measured.exact, generator(self._problem.seed, "sampled entries")
        if training and not all(np.isfinite(exact[n]).all() for n in exact if n.endswith(("loss", GRADIENT))):
            raise _NotFinite
        values = {n: replace(self._folder.store(exact[n]), allowed=measured.rounding[n]) for n in exact}
        state = self._passes.state if training else {}
        entries = {n: _entries(each.size, exact.get(n + GRADIENT), random) for n, each in state.items()}
        sharp = {name: _sharp(measured, name + GRADIENT) for name in self._network.parameters if training}
        return _WholeModel(training, rows, values, measured.ties, entries, sharp)

    def _batch(self, schedule: Schedule, steps: range) -> _WholeModel:
        """Stages whose batches have one size share a pass."""
        batches = [schedule.rows(step) for step in steps]
        if (size := None if batches[0] is None else len(batches[0])) not in self._by_size:
            emit(f"a batch of {size or len(self._problem.train.x):,}")
            self._by_size[size] = self._whole_model(True, batches)
        return self._by_size[size]

    def _stage(self, number: int) -> tuple[_WholeModel, _WholeModel | None]:
        schedule = Schedule(self._problem, number)
        cheap = schedule.batch * self._network.multiplications < CHEAP_WORK
        full = self._batch(schedule, range(min(BATCHES_TRIED if cheap else 1, schedule.full_batches) or 1))
        short = schedule.first_short_step
        return full, None if short is None else self._batch(schedule, range(short, short + 1))

    def _adopt_module(self, wholes: list[_WholeModel]) -> list[Check]:
        """Holds the captured network's values to the module's own, which then take their place."""
        emit("the module itself")
        checks, passes = [], self._passes
        module = UserModule(self._problem.spec, "cpu", torch.float64)
        for whole in wholes:
            found = passes.module_pass(module, whole.training, whole.rows, torch.float64)
            # A statistic that the captured layers leave alone must be left alone by the module.
            unchanged = [name for name in passes.changed(found) if name not in whole.values]
            expected = whole.values | {name: self._folder.store(passes.state[name]) for name in unchanged}
            for name, sharp in whole.sharp.items():
                expected[name + GRADIENT] = replace(expected[name + GRADIENT], allowed=np.full(2, sharp))
            mode = "training mode" if whole.training else "evaluation mode"
            for check in held(found, expected, self._network, mode):
                checks.append(replace(check, where=f"{check.where.removeprefix(f'{mode}, ')} in {mode}"))
            for name, value in whole.values.items():
                np.save(value.path, np.asarray(found.pop(name), order="C"))
        del module
        if all(check.passed for check in checks):
            module = UserModule(self._problem.spec, "cpu")
            for whole in wholes:
                found = passes.module_pass(module, whole.training, whole.rows, torch.float32)
                for name, value in whole.values.items():
                    whole.ties[name] += TIE_MARGIN * strays(found, {name: value.load()})[name]
        return checks

    def build(self) -> LayeredReference:
        stages = [self._stage(number) for number in range(len(self._problem.spec.stages))]
        rows = np.arange(min(PREDICTION_ROWS, len(self._problem.train.x)))
        emit("evaluation mode")
        prediction = self._whole_model(False, [rows])
        wholes = [*self._by_size.values(), prediction]
        capture = self._adopt_module(wholes) if self._problem.spec.module else []
        emit("layer by layer")
        sweep = LayerSweep(self._passes, self._folder)
        layers = sweep.cases(True, stages[0][0].rows) + sweep.cases(False, rows)
        cases = [StageCase(full.case(), short.case() if short else None) for full, short in stages]
        return LayeredReference(self._folder.path, capture, layers, cases, rows, prediction.case().expected)


def reference(problem: Problem) -> LayeredReference | None:
    """None where the loss or a gradient is not finite. The folder goes with this worker at the latest."""
    path, built = Path(tempfile.mkdtemp(prefix="parity-", dir=os.environ.get(SCRATCH))), None
    try:
        with threads_for(problem.spec):
            built = _LayeredBuilder(problem, path).build()
    except _NotFinite:
        pass
    finally:
        if built is None:
            shutil.rmtree(path)
    give_memory_back()  # this worker lives on beside the cells
    return built
