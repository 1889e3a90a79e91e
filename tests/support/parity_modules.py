"""Modules that try parity itself: ResNet-18's layout at any width, and small ones with a catch each."""

import torch
from torch import nn


def _normalised(before, after, kernel, stride):
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)


class TwoConvolutions(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1, self.bn1 = _normalised(before, after, 3, stride)
        self.conv2, self.bn2 = _normalised(after, after, 3, 1)
        self.skip = nn.Sequential(*(_normalised(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.skip(x)).relu()


class ResNet18(nn.Module):
    def __init__(self, classes=1000, width=64, strides=(1, 1, 2, 1, 2, 1, 2, 1), dropout=0.0):
        super().__init__()
        self.conv1, self.bn1 = _normalised(3, width, 7, 2)
        self.pool, self.blocks = nn.MaxPool2d(3, 2, 1), nn.Sequential()
        for stride in strides:
            self.blocks.append(TwoConvolutions(width, width * stride, stride))
            width *= stride
        self.drop, self.fc = nn.Dropout(dropout), nn.Linear(width, classes)

    def forward(self, x):
        return self.fc(self.drop(self.blocks(self.pool(self.bn1(self.conv1(x)).relu())).mean((2, 3))))


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1.0

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Reversing(nn.Module):
    """Its head starts at zero, so that at its first weights no gradient reaches the reversal."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(_Reversal.apply(self.second(self.first(x).tanh())))


class Hooked(Reversing):
    def __init__(self):
        super().__init__()
        self.second.weight.register_hook(lambda gradient: gradient * 1.001)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


class Steep(nn.Module):
    """Its gradients are too large for Adam's eps to matter."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(3, 2), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.first(x)) + 100


class MaskedScores(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.scores = nn.Linear(4, 4)
        self.register_buffer("mask", torch.full((4, 4), float(fill)).triu(1), persistent=False)

    def forward(self, x):
        return (self.scores(x) + self.mask).softmax(2) @ x


class DroppedEmbedding(nn.Module):
    """Each output is 100 times a mean of dropout's scaled mask, so it is near 100 if the mask is right."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 64), nn.Parameter(torch.randn(32, 64))
        self.norm, self.drop = nn.LayerNorm(64), nn.Dropout(0.1)
        self.out = nn.Linear(64, 1, bias=False)
        nn.init.constant_(self.norm.bias, 100)
        nn.init.constant_(self.out.weight, 1 / 64)

    def forward(self, x):
        return self.out(self.drop(self.norm(self.words(x) + self.places))).mean(1)


def overhanging_pool():
    pool = nn.AvgPool2d((3, 2), (2, 1), 1, ceil_mode=True)
    return nn.Sequential(nn.Conv2d(1, 2, 1), pool, nn.Flatten(), nn.LazyLinear(1))
