"""Modules drawn at random from every op that can be captured, with random settings.

Each piece takes images [batch, 4, height, width] of at least 5×5, and gives any shape.
"""

import math
from random import Random

import torch
from torch import nn
from torch.nn import functional as F

CHANNELS, HEIGHT, WIDTH = SHAPE = (4, 6, 7)


class Function(nn.Module):
    """`function` gets x and then the children."""

    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(children)

    def forward(self, x):
        return self.function(x, *self.parts)


def with_axes(rank, layer):
    """The layer on 1, 2 or 3 axes."""
    view = {
        1: lambda x: x.flatten(2),
        2: lambda x: x,
        3: lambda x: torch.stack([x, x * 0.5, -x, x * x, x + 1], 2),
    }
    return nn.Sequential(Function(view[rank]), layer)


def each(r, rank, *choices):
    return tuple(r.choice(choices) for _ in range(rank))


def convolution(r, rank):
    settings = {"dilation": each(r, rank, 1, 2), "groups": r.choice([1, 2, 4]), "bias": r.random() < 0.5}
    stride, padding = r.choice([(1, "same"), *[(each(r, rank, 1, 2), each(r, rank, 0, 1, 2))] * 3])
    mode = r.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    kind = getattr(nn, f"Conv{rank}d")
    return with_axes(
        rank,
        kind(4, r.choice([4, 8]), each(r, rank, 1, 2, 3), stride, padding, **settings, padding_mode=mode),
    )


def transposed_convolution(r, rank):
    stride = each(r, rank, 1, 2, 3)
    window = (each(r, rank, 2, 3), stride, each(r, rank, 0, 1), tuple(r.randrange(step) for step in stride))
    kind = getattr(nn, f"ConvTranspose{rank}d")
    return with_axes(rank, kind(4, 4, *window, r.choice([1, 2]), r.random() < 0.5, each(r, rank, 1, 2)))


def pool(name):
    def draw(r, rank):
        own = {"dilation": each(r, rank, 1, 2)} if name == "Max" else {"count_include_pad": r.random() < 0.5}
        if name == "Avg" and rank > 1:
            own["divisor_override"] = r.choice([None, None, 3])
        window = (each(r, rank, 2, 3), each(r, rank, 1, 2, 3), each(r, rank, 0, 1))
        return with_axes(rank, getattr(nn, f"{name}Pool{rank}d")(*window, ceil_mode=r.random() < 0.5, **own))

    return draw


def adaptive_pool(name):
    return lambda r, rank: with_axes(
        rank, getattr(nn, f"Adaptive{name}Pool{rank}d")(each(r, rank, 1, 2, 3, 4))
    )


def interpolation(r, rank):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = r.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])
    settings = r.choice([{"size": each(r, rank, 3, 8, 11)}, {"scale_factor": each(r, rank, 0.6, 1.5, 2.0)}])
    if mode in smooth:
        settings |= {"align_corners": r.random() < 0.5, "antialias": rank == 2 and r.random() < 0.3}
    return with_axes(rank, Function(lambda x: F.interpolate(x, mode=mode, **settings)))


def norm(name):
    def draw(r, rank):
        flags = {"affine": r.random() < 0.7, "track_running_stats": r.random() < 0.7}
        return with_axes(
            rank, getattr(nn, f"{name}Norm{rank}d")(4, r.choice([1e-5, 1e-2]), r.random(), **flags)
        )

    return draw


def recurrent(kind):
    def draw(r):
        levels = r.choice([1, 2])
        layer = kind(
            28,
            3,
            levels,
            bias=r.random() < 0.7,
            batch_first=True,
            bidirectional=r.random() < 0.5,
            dropout=0.2 * (levels - 1),
        )

        def run(x, layer):
            sequence, last = layer(x.transpose(1, 2).flatten(2)[:, :3])
            last = torch.cat(last) if isinstance(last, tuple) else last
            return torch.cat([sequence.flatten(1), last.transpose(0, 1).flatten(1)], 1)

        return Function(run, layer)

    return draw


def attention(r):
    masks = {
        "none": lambda x: {},
        "causal": lambda x: {"is_causal": True},
        # Some queries see no key.
        "boolean": lambda x: {"attn_mask": x[:, :1, :, :HEIGHT] > 0.7},
        "added": lambda x: {"attn_mask": x[..., :HEIGHT], "scale": 0.3},
    }
    mask, p = masks[r.choice(list(masks))], r.choice([0.0, 0.2])

    def run(x, drop):
        return F.scaled_dot_product_attention(x, x.flip(1), x * x, dropout_p=p * drop.training, **mask(x))

    return Function(run, nn.Identity())


def written_into(x):
    y = x.clone()
    y[:, 1] = x[:, 0] * 2
    y[..., ::2] = x[..., 3:]
    y[:, :, 1:3] += 1
    y[y < -1] = 0.5
    return y


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))

    def forward(self, x):
        y = x * self.level
        if self.training:
            self.level = 0.8 * self.level + 0.2 * x.detach().abs().mean((0, 1, 2))
        return y


FUNCTIONS = {
    "trigonometry": lambda x: (
        x.sin() + x.cos() * (x.tanh() * 1.2).tan() - x.atan() + (x / 2).sinh() / x.cosh()
    ),
    "exponentials": lambda x: (
        (x * x).log1p() + (x / 3).expm1() + (x.abs() + 1).log() * (-x * x).exp() + x.erf()
    ),
    "powers": lambda x: (
        (x * x + 1).sqrt() + (x * x + 2).rsqrt() + x**3 / 9 + 2**x + (x * x + 1) ** x.sigmoid()
    ),
    "steps": lambda x: (
        x * (x.floor() + x.sign() + x.ceil()) + x % 0.7 + torch.div(x, 0.9, rounding_mode="trunc")
    ),
    "clamps": lambda x: x.relu().clamp(0, 0.5) + x.clamp(min=-0.3) + x.clamp(max=x.flip(1)) + 1 / (2 + x * x),
    "extremes": lambda x: torch.maximum(x.relu(), x.flip(2).relu()) - torch.minimum(x, 1 - x),
    "masks": lambda x: (
        x.masked_fill((x > 1) | ~(x >= -1) & (x.relu() == 0), 0.3) + torch.where(x.relu() != 0, x, 2)
    ),
    "sums": lambda x: (
        x.sum((1, 3)) + x.mean((1, -1)) + x.cumsum(2)[:, 0, :, 1] + x.logsumexp((1, 3)) - x.mean()
    ),
    "peaks": lambda x: x.relu().amax(1) + x.amin(1) + x.max(1).values + x.min(1)[0] * x.argmax(1),
    "spreads": lambda x: (
        x.var(1) + x.std(1, unbiased=False) + x.norm(dim=1) + F.normalize(x.relu(), dim=1)[:, 0]
    ),
    "softmaxes": lambda x: (
        x.softmax(1) + x.log_softmax(-1) + x.masked_fill(x < x.mean(2, True), -math.inf).softmax(2)
    ),
    "products": lambda x: (
        torch.einsum("bchw,bcgw->bhg", x, x) + (x @ x[:, :1].mT).sum(1) + x[:, 0].bmm(x[:, 1].mT)
    ),
    "reshapes": lambda x: (
        x.view(len(x) * 2, 2, -1).transpose(1, 2).reshape(x.size(0), -1).unsqueeze(1).squeeze(1)
    ),
    "shuffles": lambda x: F.pixel_shuffle(x, 2) + F.channel_shuffle(x, 2).repeat(1, 1, 2, 2)[:, 1:2],
    "slices": lambda x: torch.cat([*x[:, :, 1::2, -3:].chunk(2, 1)[::-1], x[:, :1, :3, :3]], 1).roll(
        (1, -1), (2, 3)
    ),
    "indices": lambda x: (
        x[:, [0, 2, 2], :, [1, -1, 3]].transpose(0, 1) + x[:, 1:, :, 0] + x.tril()[:, [3, 0, 0], :, 1]
    ),
    "gathers": lambda x: (
        x.gather(3, x.argmin(3, keepdim=True))[..., 0]
        + x[torch.arange(len(x)), x.sum((2, 3)).argmax(1)][:, :4, :6]
    ),
    "windows": lambda x: torch.cat([x.unfold(3, 3, 2).flatten(1), F.unfold(x, 2, stride=3).flatten(1)], 1),
    "pads": lambda x: F.pad(x, (1, -2, 0, 2, 1, 0), value=0.4),
    "writes": written_into,
    "detached": lambda x: x * x.detach().sigmoid() + x.new_ones(len(x), 1, 1, 1) + x[:, :1].expand_as(x),
}
PLAIN_ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Mish, nn.GELU, nn.SELU, nn.Hardswish),
    *(nn.Hardsigmoid, nn.LogSigmoid, nn.Softsign, nn.Tanhshrink, nn.Softshrink),
]
ACTIVATIONS = {kind.__name__: kind for kind in PLAIN_ACTIVATIONS} | {
    "tanh GELU": lambda: nn.GELU("tanh"),
    "LeakyReLU": lambda: nn.LeakyReLU(0.3),
    "ELU": lambda: nn.ELU(0.6),
    "CELU": lambda: nn.CELU(0.7),
    "Softplus": lambda: nn.Softplus(2, 3),
    "Hardtanh": lambda: nn.Hardtanh(-0.5, 0.0),
    "PReLU": lambda: nn.PReLU(4),
    "GLU": lambda: nn.GLU(1),
}
BY_RANK = {
    "convolution": convolution,
    "transposed convolution": transposed_convolution,
    "interpolation": interpolation,
    **{f"{name} pool": pool(name) for name in ("Max", "Avg")},
    **{f"adaptive {name} pool": adaptive_pool(name) for name in ("Max", "Avg")},
    **{f"{name} norm": norm(name) for name in ("Batch", "Instance")},
}
PIECES = {
    **{name: lambda r, function=function: Function(function) for name, function in FUNCTIONS.items()},
    **{name: lambda r, make=make: make() for name, make in ACTIVATIONS.items()},
    **{
        f"{name} {n}d": lambda r, draw=draw, n=n: draw(r, n)
        for name, draw in BY_RANK.items()
        for n in (1, 2, 3)
    },
    **{kind.__name__: recurrent(kind) for kind in (nn.LSTM, nn.GRU)},
    "RNN": lambda r: Function(lambda x, rnn: rnn(x[:, 0, :3])[0], nn.RNN(WIDTH, 3, batch_first=True)),
    "attention": attention,
    "multihead": lambda r: Function(
        lambda x, heads: heads(*[x[..., 0].permute(2, 0, 1)] * 3)[0].transpose(0, 1),
        nn.MultiheadAttention(4, 2, 0.1),
    ),
    "embedding": lambda r: Function(
        lambda x, table: table(x.argmax(1) + 1), nn.Embedding(5, 2, padding_idx=r.choice([None, 1]))
    ),
    "dense": lambda r: nn.Linear(WIDTH, 3, r.random() < 0.5),
    "layer norm": lambda r: nn.LayerNorm(SHAPE[r.randrange(3) :], 1e-3, r.random() < 0.7),
    "group norm": lambda r: nn.GroupNorm(r.choice([1, 2, 4]), 4, 1e-3, r.random() < 0.7),
    "RMS norm": lambda r: nn.RMSNorm(WIDTH, r.choice([None, 1e-2])),
    "dropout": lambda r: nn.Dropout(r.choice([0.1, 0.6])),
    "channel dropout": lambda r: nn.Dropout2d(0.3),
    "buffer": lambda r: Counting(),
}


class Drawn(nn.Module):
    """Each piece lies between two layers with weights, so that gradients go through it."""

    def __init__(self, seed, pieces):
        super().__init__()
        self.first = nn.Conv2d(CHANNELS, CHANNELS, 1)
        self.pieces = nn.ModuleDict({name: PIECES[name](Random(f"{seed} {name}")) for name in pieces})
        with torch.no_grad():
            sizes = [piece.eval()(torch.ones(2, *SHAPE))[0].numel() for piece in self.pieces.values()]
        self.heads = nn.ModuleList(nn.Linear(size, 3) for size in sizes)

    def forward(self, x):
        x = self.first(x) * 3
        return sum(
            head(piece(x).flatten(1)) for piece, head in zip(self.pieces.values(), self.heads, strict=True)
        )


def dealt(seed, hand, hands):
    """The hands of one seed hold every piece between them."""
    return Drawn(seed, Random(seed).sample(list(PIECES), len(PIECES))[hand::hands])
