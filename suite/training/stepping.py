"""Takes an adapter through one stage's steps, whichever kind of optimizer the stage has."""

import numpy as np

from stepmark.suite.adapter import Adapter
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.spec import Spec
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.weights import flatten, unflatten
from stepmark.suite.timing import timed
from stepmark.suite.training.quasi_newton import QuasiNewton
from stepmark.suite.training.schedules import Schedule

_SEARCH = "search."


def fresh_state(spec: Spec, stage: Stage, weights: Arrays) -> Arrays:
    """The weights, with an optimizer that has not yet made a step."""
    network = spec.network
    shapes = {f"{name}.{slot}": shape for name, shape in network.parameters.items() for slot in stage.slots}
    slots = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    return {name: weights[name] for name in network.parameters | network.statistics} | slots


class Stepper:
    def __init__(self, adapter: Adapter, problem: Problem, number: int, weights: Arrays) -> None:
        self.adapter, self.schedule = adapter, Schedule(problem, number)
        self.stage = self.schedule.stage
        self._shapes = problem.spec.network.parameters
        self._start = fresh_state(problem.spec, self.stage, weights)
        self._search: QuasiNewton | None = None
        adapter.begin(self.stage)
        self.restart()

    def restart(self) -> None:
        self.set_state(self._start, 0)

    def set_state(self, state: Arrays, step: int) -> None:
        self.step = step
        self.adapter.set_state({name: state[name] for name in self._start}, step)
        if self.stage.searches_line:
            x = flatten(state, self._shapes)
            self._search = QuasiNewton(self.stage.optimizer, lambda x: self.adapter.gradient(x, None), x)
            if saved := {k.removeprefix(_SEARCH): v for k, v in state.items() if k.startswith(_SEARCH)}:
                self._search.set_state(saved)

    def get_state(self) -> Arrays:
        search = self._search.get_state() if self._search else {}
        return self.settle() | {_SEARCH + name: value for name, value in search.items()}

    def settle(self) -> Arrays:
        """Returns the adapter's state. A line search may have left it at a trial that was turned down."""
        state = self.adapter.get_state()
        if self._search:
            state |= unflatten(self._search.x.astype(np.float32), self._shapes)
            self.adapter.set_state(state, self.step)
        return state

    def set_points(self, points: Array) -> None:
        self.adapter.set_points(points)
        if self._search:
            self._search.refresh()

    def warm_up(self) -> None:
        """Compiles whatever the stage will run, and leaves the state as it was."""
        state, step = self.get_state(), self.step
        self.time(1)
        if not self._search:
            self.time(self.adapter.steps_per_call)
            if (short := self.schedule.first_short_step) is not None:
                self.adapter.run(self.schedule.plan(short, self.schedule.rows(short)))
        self.set_state(state, step)

    def advance(self, count: int) -> Array:
        """Trains on, and returns the loss before each update."""
        start, self.step = self.step, self.step + count
        if self._search:
            return np.array([self._search.step() for _ in range(count)])
        return np.concatenate([self.adapter.run(plan) for plan in self.schedule.plans(start, count)])

    def time(self, count: int) -> float:
        """Seconds for `count` updates on full batches. It starts over where the stage would have ended."""
        if self._search:
            return sum(self._time_iteration() for _ in range(count))
        if self.step >= self.stage.steps:
            self.restart()
        start, self.step = self.step, self.step + count
        return sum(
            timed(self.adapter.run, plan) for plan in self.schedule.plans(start, count, full_only=True)
        )

    def _time_iteration(self) -> float:
        # A search that has stalled does no work, and its steps would look free.
        if self.step >= self.stage.steps or (self._search and self._search.stalled):
            self.restart()
        return timed(self.advance, 1)
