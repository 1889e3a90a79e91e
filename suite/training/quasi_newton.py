"""L-BFGS and self-scaled BFGS, in float64, over any backend's loss and gradient."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np

from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.training.line_search import Objective, wolfe

HISTORY = 50


class InverseHessian(Protocol):
    strong_wolfe: bool

    @property
    def fresh(self) -> bool: ...

    def times(self, vector: Array) -> Array: ...

    def update(self, step: float, direction: Array, before: Array, after: Array) -> Array:
        """Learns from the gradients before and after a move, and returns its new product with `after`."""

    def get_state(self) -> Arrays: ...

    def set_state(self, state: Arrays) -> None: ...


class LimitedMemory:
    strong_wolfe = True

    def __init__(self, size: int) -> None:
        self._size = size
        self._pairs: deque[tuple[Array, Array, float]] = deque(maxlen=HISTORY)

    @property
    def fresh(self) -> bool:
        return not self._pairs

    def times(self, vector: Array) -> Array:
        vector, shares = vector.copy(), []
        for s, y, curvature in reversed(self._pairs):
            shares.append(s @ vector / curvature)
            vector -= shares[-1] * y
        if self._pairs:
            _, y, curvature = self._pairs[-1]
            vector *= curvature / (y @ y)
        for s, y, curvature in self._pairs:
            vector += (shares.pop() - y @ vector / curvature) * s
        return vector

    def update(self, step: float, direction: Array, before: Array, after: Array) -> Array:
        s, y = step * direction, after - before
        if (curvature := float(s @ y)) > 0:
            self._pairs.append((s, y, curvature))
        return self.times(after)

    def get_state(self) -> Arrays:
        return {"pairs": np.array([pair[:2] for pair in self._pairs]).reshape(-1, 2, self._size)}

    def set_state(self, state: Arrays) -> None:
        self._pairs = deque(((s.copy(), y.copy(), float(s @ y)) for s, y in state["pairs"]), HISTORY)


class SelfScaled:
    """A dense inverse Hessian that is divided by min(1, y·s / s·Bs) before each BFGS update.

    The method is Urbán, Stefanou and Pons's (arXiv:2405.04230). The matrix is held as
    `scale * (dense + leftᵀ right)`: updates pile up in the two thin factors and are folded in by one matrix
    product, so an iteration reads the dense part once and does not write it.
    """

    strong_wolfe = False
    _PILE = 64

    def __init__(self, size: int) -> None:
        self._dense, self._scale, self.fresh = np.eye(size), 1.0, True
        self._left, self._right = np.zeros((2, self._PILE, size))
        self._piled = 0

    def times(self, vector: Array) -> Array:
        return self._scale * (
            self._dense @ vector + (self._right[: self._piled] @ vector) @ self._left[: self._piled]
        )

    def update(self, step: float, direction: Array, before: Array, after: Array) -> Array:
        s, y, product = step * direction, after - before, self.times(after)
        if (curvature := s @ y) <= 0:
            return product
        # The direction was -H before, which gives both Bs and Hy for free.
        growth = max(1.0, -step * (s @ before) / curvature)
        hy = growth * (product + direction)
        change = ((1 + y @ hy / curvature) / 2 * s - hy) / curvature
        self._scale, self.fresh = self._scale * growth, False
        pile = slice(self._piled, self._piled + 2)
        self._left[pile], self._right[pile] = (s, change), (change / self._scale, s / self._scale)
        self._piled += 2
        if self._piled == self._PILE:
            self._dense += self._left.T @ self._right
            self._dense *= self._scale
            self._scale, self._piled = 1.0, 0
        return growth * product + s * (change @ after) + change * (s @ after)

    def get_state(self) -> Arrays:
        return {name: np.array(value) for name, value in vars(self).items()}

    def set_state(self, state: Arrays) -> None:
        for name in vars(self):
            setattr(self, name, state[name].copy() if state[name].ndim else state[name].item())


HESSIANS: dict[str, Callable[[int], InverseHessian]] = {"lbfgs": LimitedMemory, "ssbfgs": SelfScaled}


class QuasiNewton:
    def __init__(self, kind: str, objective: Objective, x: Array) -> None:
        self._kind = HESSIANS[kind]
        self._objective = objective
        self.x = x.astype(np.float64)
        self._hessian: InverseHessian = self._kind(len(x))
        self.refresh()

    def refresh(self) -> None:
        """Forgets the loss and gradient, as when the points have changed, and keeps the Hessian."""
        self._here: tuple[float, Array, Array] | None = None
        self.stalled = False

    def _evaluate(self, x: Array) -> tuple[float, Array]:
        loss, gradient = self._objective(x.astype(np.float32))
        return loss, gradient.astype(np.float64)

    def step(self) -> float:
        """One iteration; returns the loss before it. It stalls once not even steepest descent helps."""
        if self._here is None:
            loss, gradient = self._evaluate(self.x)
            self._here = (loss, gradient, -self._hessian.times(gradient))
        loss, gradient, direction = self._here
        if self.stalled:
            return loss
        first = 1 / max(1.0, np.abs(gradient).sum()) if self._hessian.fresh else 1.0
        trial = wolfe(self._evaluate, self.x, loss, gradient, direction, first, self._hessian.strong_wolfe)
        if trial.step:
            self.x = self.x + trial.step * direction
            product = self._hessian.update(trial.step, direction, gradient, trial.gradient)
            self._here = (trial.loss, trial.gradient, -product)
        else:
            self.stalled = self._hessian.fresh
            self._hessian, self._here = self._kind(len(self.x)), (loss, gradient, -gradient)
        return loss

    def get_state(self) -> Arrays:
        here = dict(zip(("loss", "gradient", "direction"), map(np.array, self._here or ()), strict=False))
        return {"x": self.x, "stalled": np.array(self.stalled)} | here | self._hessian.get_state()

    def set_state(self, state: Arrays) -> None:
        self.x, self.stalled = state["x"].copy(), bool(state["stalled"])
        self._here = (
            (float(state["loss"]), state["gradient"], state["direction"]) if "loss" in state else None
        )
        self._hessian.set_state(state)
