"""The Burgers recipe of DeepXDE's examples (pinn_forward/Burgers.py), run by DeepXDE in a worker."""

from contextlib import suppress
from time import perf_counter
from typing import Any

import deepxde as dde
import numpy as np
import torch
from torch import Tensor

from stepmark.suite.spec.sources import Samples
from stepmark.suite.training.scoring import value_metrics

ADAM_STEPS = 15_000
SCORE_EVERY = 50  # evaluations of the loss


class Reached(Exception):
    pass


class Watch:
    """A training clock that stands still while the network is scored."""

    def __init__(self, net: torch.nn.Module, reference: Samples, target: float) -> None:
        self._net, self._target = net, target
        self._x, self._y = torch.tensor(reference.x, dtype=torch.float32), reference.y
        self.evaluations, self.seconds = 0, 0.0
        self.start()

    def start(self) -> None:
        self._started = perf_counter()

    def score(self) -> float:
        self.seconds += perf_counter() - self._started
        with torch.no_grad():
            error = value_metrics(self._net(self._x).numpy(), self._y)["relative_l2"]
        self.start()
        return error

    def tick(self) -> None:
        self.evaluations += 1
        if self.evaluations % SCORE_EVERY == 0 and self.score() <= self._target:
            raise Reached


def train(seed: int, reference: Samples, target: float, most_steps: int | None) -> dict[str, Any]:
    """Stops at the target. `most_steps` cuts both stages short."""
    torch.set_num_threads(1)
    dde.config.set_random_seed(seed)
    net = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    watch = Watch(net, reference, target)

    def residual(points: Tensor, u: Tensor) -> Tensor:
        # Callbacks run only once in 1,000 L-BFGS steps, which would credit DeepXDE seconds late.
        watch.tick()
        u_x, u_t = (dde.grad.jacobian(u, points, j=axis) for axis in range(2))
        return u_t + u * u_x - 0.01 / np.pi * dde.grad.hessian(u, points)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, on_wall: on_wall),
        dde.icbc.IC(domain, lambda points: -np.sin(np.pi * points[:, :1]), lambda _, at_start: at_start),
    ]
    data = dde.data.TimePDE(domain, residual, conditions, num_domain=2540, num_boundary=80, num_initial=160)
    model = dde.Model(data, net)
    if most_steps:
        dde.optimizers.LBFGS_options.update(maxiter=most_steps, iter_per_step=most_steps)
    model.compile("adam", lr=1e-3)
    watch.start()
    with suppress(Reached):
        model.train(iterations=most_steps or ADAM_STEPS)
        model.compile("L-BFGS")
        model.train()
    error = watch.score()
    return {
        "seconds_to_target": watch.seconds if error <= target else None,
        "seconds": watch.seconds,
        "error": error,
        "versions": {"deepxde": dde.__version__, "torch": str(torch.__version__)},
    }
