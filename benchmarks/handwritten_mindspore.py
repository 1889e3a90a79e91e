"""The default models as a MindSpore user would write them, in eager mode or with the whole step under jit.

Only the data and the initial weights come from stepmark. An equation's loop is its Adam stage.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from math import pi
from time import perf_counter

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from stepmark.backends.session import runtime
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array
from stepmark.suite.spec.problem import Problem

Objective = tuple[Callable[..., Tensor], list[Array]]  # a loss, and the arrays that it takes


def mlp(*widths: int) -> nn.SequentialCell:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Dense(a, b), nn.Tanh())]
    return nn.SequentialCell(layers[:-1])


def cnn() -> nn.SequentialCell:
    layers = []
    for before, after in pairwise([3, 32, 32, 64]):
        layers += [nn.Conv2d(before, after, 5, pad_mode="same", has_bias=True), nn.MaxPool2d(2, 2)]
    return nn.SequentialCell([*layers, nn.Flatten(), nn.Dense(1024, 64), nn.Dense(64, 10)])


def fashion_mlp() -> nn.SequentialCell:
    return nn.SequentialCell([nn.Flatten(), nn.Dense(784, 256), nn.ReLU(), nn.Dense(256, 10)])


def supervised(net: nn.Cell, criterion: nn.Cell) -> Callable[..., Tensor]:
    def loss(x: Tensor, y: Tensor) -> Tensor:
        return criterion(net(x), y)

    return loss


def regression(net: nn.Cell, x: Array, y: Array) -> Objective:
    return supervised(net, nn.MSELoss()), [x, y]


def classification(net: nn.Cell, x: Array, y: Array) -> Objective:
    criterion = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    return supervised(net, criterion), [x, y.astype(np.int32)]


def bernoulli(net: nn.Cell, points: Array, _: Array) -> Objective:
    with_slope = ms.value_and_grad(net)

    def loss(x: Tensor, ends: Tensor) -> Tensor:
        f, f_x = with_slope(x)
        residual = f_x - 2 * f / x + ops.square(x * f)
        return ops.square(residual).mean() + 10 * ops.square(net(ends) - ends).mean()

    return loss, np.split(points, [100])


def burgers(net: nn.Cell, points: Array, _: Array) -> Objective:
    with_slopes = ms.value_and_grad(net)

    def along_x(inner: Tensor) -> Tensor:
        return with_slopes(inner)[1][:, :1]

    # `has_aux` would save a pass, but under jit the weights' gradient then comes out wrong.
    curvatures = ms.grad(along_x)

    def loss(inner: Tensor, walls: Tensor, start: Tensor, u_start: Tensor) -> Tensor:
        u, slopes = with_slopes(inner)
        residual = slopes[:, 1:] + u * slopes[:, :1] - 0.01 / pi * curvatures(inner)[:, :1]
        conditions = ops.square(net(walls)).mean() + ops.square(net(start) - u_start).mean()
        return ops.square(residual).mean() + conditions

    inner, walls, start = np.split(points, [2540, 2620])
    return loss, [inner, walls, start, -np.sin(pi * start[:, :1])]


# The network, the loss, the optimizer, its rate and the batch.
MODELS = {
    "linear-line": (lambda: nn.Dense(1, 1), regression, nn.SGD, 0.01, None),
    "linear-plane": (lambda: nn.Dense(2, 1), regression, nn.SGD, 0.03, 10),
    "mlp-function": (lambda: mlp(2, 5, 5, 1), regression, nn.Adam, 1e-3, None),
    "mlp-fashion": (fashion_mlp, classification, nn.SGD, 0.1, 256),
    "cnn": (cnn, classification, nn.Adam, 1e-3, 64),
    "pinn-ode": (lambda: mlp(1, 5, 5, 1), bernoulli, nn.Adam, 1e-3, None),
    "pinn-burgers": (lambda: mlp(2, 20, 20, 20, 1), burgers, nn.Adam, 1e-3, None),
}


class Loop:
    def __init__(self, problem: Problem, setup: Setup) -> None:
        runtime(setup)  # sets the device and the threads, which MindSpore takes once in a process
        network, objective, make_optimizer, rate, batch = MODELS[problem.spec.name]
        self.problem, rows = problem, problem.training_rows()
        net = network().set_train()
        weights = net.trainable_params()
        for parameter, array in zip(weights, problem.weights.values(), strict=True):
            parameter.set_data(Tensor(array.copy()))
        loss, arrays = objective(net, rows.x, rows.y)
        optimizer = make_optimizer(weights, learning_rate=rate)
        loss_and_gradients = ms.value_and_grad(loss, None, optimizer.parameters)

        def step(*data: Tensor) -> Tensor:
            value, gradients = loss_and_gradients(*data)
            optimizer(gradients)
            return value

        def batch_step(x: Tensor, y: Tensor, rows: Tensor) -> Tensor:
            return step(ops.gather(x, rows, 0), ops.gather(y, rows, 0))

        chosen = batch_step if batch else step
        self.update = ms.jit(chosen) if setup.mode == "compiled" else chosen
        self.data = [Tensor(array) for array in arrays]
        self.batches = self.shuffled(len(rows.x), batch) if batch else repeat(None)
        self.last_weight, self.steps = weights[-1], 0
        self.start = [(p, p.asnumpy().copy()) for p in [*weights, *optimizer.get_parameters()]]

    def restart(self) -> None:
        self.steps = 0
        for parameter, array in self.start:
            ops.assign(parameter, Tensor(array.copy()))  # a graph that has run doesn't see `set_data`
        self.last_weight.asnumpy()

    def shuffled(self, rows: int, batch: int) -> Iterator[Array]:
        random = np.random.default_rng(self.problem.seed)
        while True:
            yield from random.permutation(rows)[: rows - rows % batch].reshape(-1, batch)

    def step(self, rows: Array | None) -> Tensor:
        return self.update(*self.data) if rows is None else self.update(*self.data, Tensor.from_numpy(rows))

    def time_steps(self, count: int) -> float:
        # As stepmark does, so that neither side is timed on weights that training never reaches.
        if self.steps >= self.problem.spec.stages[0].steps:
            self.restart()
        self.steps += count
        started = perf_counter()
        for _ in range(count):
            self.step(next(self.batches))
        self.last_weight.asnumpy()  # calls return early, and this waits for the last update
        return perf_counter() - started

    def losses(self, batches: list[Array | None]) -> list[float]:
        return [float(self.step(rows).asnumpy()) for rows in batches]
