"""Four PyTorch training steps as users would benchmark them, with PyTorch's own choice of threads.

For gate_campaign.py. With PLANT=1, `test_mlp` gets 3% slower on every step and `test_cnn` stalls on every
twentieth step.
"""

import torch
from gate_workloads import slowed
from torch import nn


def training_step(model, x, y, loss):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step():
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return step


def classifying(model, *shape):
    return training_step(model, torch.randn(shape), torch.randint(10, shape[:1]), nn.CrossEntropyLoss())


def fitting(model, *shape):
    return training_step(model, torch.randn(shape), torch.randn(*shape[:-1], 1), nn.MSELoss())


def test_mlp(benchmark):
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    benchmark(slowed(classifying(model, 64, 784), 0.03, every=1))


def test_cnn(benchmark):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1352, 10))
    benchmark(slowed(classifying(model, 16, 1, 28, 28), 1.0, every=20))


def test_small(benchmark):
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    benchmark(fitting(model, 256, 2))


def test_attention(benchmark):
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), nn.Linear(32, 1))
    benchmark(fitting(model, 8, 16, 32))
