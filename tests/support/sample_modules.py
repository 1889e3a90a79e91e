"""Small modules of every kind, as users write them. SAMPLES has each one's input shape, and its tokens."""

from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.project = nn.Conv2d(before, after, 1, stride) if stride > 1 or before != after else None

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.project is None else self.project(x)
        return self.relu(out)


class Residual(nn.Module):
    def __init__(self, classes=3, width=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, width, 3, 1, 1), nn.Hardswish(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(Block(width, width, 1), Block(width, 2 * width, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.drop = nn.Dropout(0.2)
        self.fc = nn.Linear(2 * width, classes)

    def forward(self, x):
        return self.fc(self.drop(torch.flatten(self.pool(self.blocks(self.stem(x))), 1)))


class UNet(nn.Module):
    def __init__(self, classes=3, width=4):
        super().__init__()

        def twice(before, after):
            return nn.Sequential(
                *(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.LeakyReLU()),
                *(nn.Conv2d(after, after, 3, padding=1, padding_mode="reflect"), nn.SiLU()),
            )

        self.down = nn.ModuleList([twice(1, width), twice(width, 2 * width), twice(2 * width, 2 * width)])
        self.widen = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.up = nn.ModuleList([twice(4 * width, 2 * width), twice(2 * width, width)])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        bottom = self.down[2](F.avg_pool2d(middle, 2))
        x = self.up[0](torch.cat([middle, F.interpolate(bottom, scale_factor=2, mode="bilinear")], 1))
        return self.head(self.up[1](torch.cat([top, self.widen(x)], 1)))


class LanguageModel(nn.Module):
    """Its head is tied to its embedding, and token 0 pads."""

    def __init__(self, tokens=11, width=8, length=6):
        super().__init__()
        self.embed = nn.Embedding(tokens, width, padding_idx=0)
        self.places = nn.Parameter(torch.randn(1, length, width) * 0.1)
        layer = nn.TransformerEncoderLayer(width, 2, 16, 0.1, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, tokens, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        padding = (x == 0) & (torch.arange(x.shape[1], device=x.device) > 0)
        return {"logits": self.head(self.norm(self.encoder(self.embed(x) + self.places, later, padding)))}


class Recurrent(nn.Module):
    def __init__(self, classes=3, width=4):
        super().__init__()
        self.lstm = nn.LSTM(3, width, 2, batch_first=True, dropout=0.25, bidirectional=True)
        self.gru = nn.GRU(2 * width, width, batch_first=True)
        self.fc = nn.Linear(2 * width, classes)

    def forward(self, x):
        x, (_, cell) = self.lstm(x)
        return self.fc(torch.cat([self.gru(x)[0][:, -1], cell[-1]], 1))


Outputs = namedtuple("Outputs", "scores features")


class Quirks(nn.Module):
    """A layer that is called twice, frozen and unused weights, a buffer of its own, and stochastic depth."""

    def __init__(self, classes=3):
        super().__init__()
        self.first = nn.Linear(5, 6).requires_grad_(False)
        self.shared = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ELU(0.7))
        self.unused = nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(0.8))
        self.register_buffer("level", torch.zeros(6))
        self.out = nn.Linear(6, classes)

    def forward(self, x):
        h = self.shared(self.shared(self.first(x)))
        branch = torch.tanh(h - self.level) * self.gain
        if self.training:
            with torch.no_grad():
                self.level.mul_(0.9).add_(h.mean(0), alpha=0.1)
            branch = branch * h.new_empty(len(h), 1).bernoulli_(0.8) / 0.8
        return Outputs(self.out(h + branch), h)


SAMPLES = {
    "Residual": ((2, 8, 8), None),
    "UNet": ((1, 8, 8), None),
    "LanguageModel": ((6,), 11),
    "Recurrent": ((5, 3), None),
    "Quirks": ((5,), None),
}
