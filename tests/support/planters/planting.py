"""Runs in a worker: plants one fault at a time, and holds those that need no framework.

A fault is a function that is given the cell's Setup and returns the patch that plants it.
"""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np

from stepmark.backends.session import runtime
from stepmark.suite.graph.ops import OPS
from stepmark.suite.training import schedules

_planted = ExitStack()


def plant(name, setup):
    runtime(setup)
    _planted.enter_context(resolve_name(name)(setup))


def undo():
    _planted.close()


class Wrapper:
    """An adapter, but for the methods that a subclass overrides. As a class, it is a fault."""

    def __init__(self, problem, adapter):
        self.problem, self.adapter = problem, adapter

    def __getattr__(self, name):
        return getattr(self.adapter, name)

    def begin(self, stage):
        self.stage = stage
        self.adapter.begin(stage)

    @classmethod
    def plant(cls, setup):
        build = runtime(setup).adapter
        return patch.object(runtime(setup), "adapter", lambda problem: cls(problem, build(problem)))


class LateSchedule(Wrapper):
    def run(self, plan):
        steps = np.maximum(plan.first_step + np.arange(len(plan.rates)) - 1, 0)
        return self.adapter.run(replace(plan, rates=self.stage.learning_rates(steps)))


class DroppedShortBatch(Wrapper):
    def run(self, plan):
        state = self.get_state()
        losses = self.adapter.run(plan)
        if plan.rows.shape[1] < self.stage.batch:
            self.set_state(state, plan.first_step)
        return losses


class ShiftedRows(Wrapper):
    def run(self, plan):
        return self.adapter.run(replace(plan, rows=np.maximum(plan.rows - 1, 0)))


class FirstBatchOfEachCall(Wrapper):
    def run(self, plan):
        return self.adapter.run(replace(plan, rows=plan.rows[[0] * len(plan.rows)]))


class RateCut(Wrapper):
    first, end = 50, np.inf

    def steps(self, plan):
        return plan.first_step + np.arange(len(plan.rates))

    def run(self, plan):
        steps = self.steps(plan)
        cut = (self.first <= steps) & (steps < self.end)
        return self.adapter.run(replace(plan, rates=np.where(cut, 0.01, 1) * plan.rates))


class LateRateCut(RateCut):
    first = 8765


class BriefRateCut(RateCut):
    first, end = 20, 23


class RateCutByOwnCount(RateCut):
    """Counts the steps since the state was last set, so that no single update shows it."""

    def set_state(self, state, step):
        self.count = 0
        self.adapter.set_state(state, step)

    def steps(self, plan):
        self.count += len(plan.rates)
        return np.arange(self.count - len(plan.rates), self.count)


class RateSlightlyHigh(Wrapper):
    def run(self, plan):
        return self.adapter.run(replace(plan, rates=plan.rates * 1.001))


class FirstRateOfEachCall(Wrapper):
    def run(self, plan):
        firsts = np.arange(len(plan.rates)) // self.steps_per_call * self.steps_per_call
        whole = firsts + self.steps_per_call <= len(firsts)
        return self.adapter.run(replace(plan, rates=np.where(whole, plan.rates[firsts], plan.rates)))


class MeanRateOfEachPlan(Wrapper):
    def run(self, plan):
        return self.adapter.run(replace(plan, rates=np.full_like(plan.rates, plan.rates.mean())))


class PointsIgnored(Wrapper):
    def set_points(self, points):
        pass


class PointsTakenOnce(Wrapper):
    taken = False

    def set_points(self, points):
        if not self.taken:
            self.adapter.set_points(points)
        self.taken = True


class ReseededEachStep(Wrapper):
    def run(self, plan):
        self.reseed(1)
        return self.adapter.run(plan)


class NotANumber(Wrapper):
    def get_state(self):
        state = self.adapter.get_state()
        state["layer3.bias"][0] = np.nan
        return state


@contextmanager
def _update_terms(changed):
    """Patches the function under every name that it was imported by."""
    original = schedules.update_terms
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("stepmark.") and getattr(module, "update_terms", None) is original:
                patches.enter_context(patch.object(module, "update_terms", lambda *a: changed(original, *a)))
        yield


def bias_correction_stuck(setup):
    return _update_terms(lambda terms, stage, plan: terms(stage, replace(plan, first_step=0)))


def tanh_slope(setup):
    return patch.dict(OPS, tanh=replace(OPS["tanh"], derivative=lambda z, y: 1.0 - y * y * 1.001))
