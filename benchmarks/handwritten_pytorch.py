"""The default models as a PyTorch user would write them: eager, with stock modules and optimizers.

Only the data and the initial weights come from stepmark. An equation's loop is its Adam stage.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from math import pi
from time import perf_counter

import torch
from torch import Tensor, nn, optim
from torch.nn.functional import cross_entropy, mse_loss

from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array
from stepmark.suite.spec.problem import Problem

Loss = Callable[[Tensor | None], Tensor]  # of a batch's row numbers, or None for all rows


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(3, 32, 5, padding=2),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 5, padding=2),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(1024, 64),
        nn.Linear(64, 10),
    )


def fashion_mlp() -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def regression(net: nn.Module, x: Tensor, y: Tensor) -> Loss:
    return lambda rows: mse_loss(net(x), y) if rows is None else mse_loss(net(x[rows]), y[rows])


def classification(net: nn.Module, x: Tensor, y: Tensor) -> Loss:
    return lambda rows: cross_entropy(net(x[rows]), y[rows])


def grad(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def bernoulli(net: nn.Module, points: Tensor, _: Tensor) -> Loss:
    x, ends = points[:100].clone().requires_grad_(), points[100:]

    def loss(_: None) -> Tensor:
        f = net(x)
        residual = grad(f, x) - 2 * f / x + x**2 * f**2
        return residual.square().mean() + 10 * mse_loss(net(ends), ends)

    return loss


def burgers(net: nn.Module, points: Tensor, _: Tensor) -> Loss:
    inner, walls, start = points.split([2540, 80, 160])
    inner, u_start = inner.clone().requires_grad_(), -torch.sin(pi * start[:, :1])

    def loss(_: None) -> Tensor:
        u = net(inner)
        slopes = grad(u, inner)
        u_x, u_t = slopes[:, :1], slopes[:, 1:]
        residual = u_t + u * u_x - 0.01 / pi * grad(u_x, inner)[:, :1]
        return residual.square().mean() + net(walls).square().mean() + mse_loss(net(start), u_start)

    return loss


# The network, the loss, the optimizer, its rate and the batch.
MODELS = {
    "linear-line": (lambda: nn.Linear(1, 1), regression, optim.SGD, 0.01, None),
    "linear-plane": (lambda: nn.Linear(2, 1), regression, optim.SGD, 0.03, 10),
    "mlp-function": (lambda: mlp(2, 5, 5, 1), regression, optim.Adam, 1e-3, None),
    "mlp-fashion": (fashion_mlp, classification, optim.SGD, 0.1, 256),
    "cnn": (cnn, classification, optim.Adam, 1e-3, 64),
    "pinn-ode": (lambda: mlp(1, 5, 5, 1), bernoulli, optim.Adam, 1e-3, None),
    "pinn-burgers": (lambda: mlp(2, 20, 20, 20, 1), burgers, optim.Adam, 1e-3, None),
}


class Loop:
    def __init__(self, problem: Problem, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.problem, self.device = problem, "cuda" if setup.device == "gpu" else "cpu"
        network, loss, optimizer, rate, batch = MODELS[problem.spec.name]
        data = problem.training_rows()
        x, y = (torch.from_numpy(array).to(self.device) for array in (data.x, data.y))
        self.net = network().to(self.device)
        self.loss = loss(self.net, x, y)
        self.optimizer = optimizer(self.net.parameters(), lr=rate)
        self.batches = self.shuffled(len(x), batch) if batch else repeat(None)
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.optimizer.state.clear()
        with torch.no_grad():
            for parameter, array in zip(self.net.parameters(), self.problem.weights.values(), strict=True):
                parameter.copy_(torch.from_numpy(array))

    def shuffled(self, rows: int, batch: int) -> Iterator[Tensor]:
        while True:
            yield from torch.randperm(rows, device=self.device)[: rows - rows % batch].split(batch)

    def step(self, rows: Tensor | None) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(rows)
        loss.backward()
        self.optimizer.step()
        return loss

    def time_steps(self, count: int) -> float:
        # As stepmark does, so that neither side is timed on weights that training never reaches.
        if self.steps >= self.problem.spec.stages[0].steps:
            self.restart()
        self.steps += count
        started = perf_counter()
        for _ in range(count):
            loss = self.step(next(self.batches))
        loss.item()
        return perf_counter() - started

    def losses(self, batches: list[Array | None]) -> list[float]:
        return [self.step(rows if rows is None else torch.from_numpy(rows)).item() for rows in batches]
