"""The ops of a program in PyTorch."""

import torch
from torch.nn import functional

from stepmark.suite.rendering import ARITHMETIC, Rule, Target
from stepmark.suite.spec.formula import FUNCTIONS

RULES: dict[str, Rule] = {
    **ARITHMETIC,
    **{name: f"torch.{name}({{0}})" for name in (*FUNCTIONS, "relu", "sigmoid")},
    **{name: f"F.{name}({{0}})" for name in ("gelu", "silu", "softplus")},
    "pow": "{0} ** {1}",
    "leaky_relu": "F.leaky_relu({0}, {a[0]})",
    "elu": "F.elu({0}, {a[0]})",
    "normal_cdf": "torch.erf({0} * 0.7071067811865476) * 0.5 + 0.5",
    "step": "({0} > 0).float()",
    "linear": "F.linear({0}, {1}, {2})",
    "matmul": "F.linear({0}, {1})",
    "conv2d": "F.conv2d({0}, {1}, {2}, {a[2]}, {a[3]}, {a[4]}, {a[5]})",
    "conv2d_no_bias": "F.conv2d({0}, {1}, None, {a[2]}, {a[3]}, {a[4]}, {a[5]})",
    "max_pool2d": "F.max_pool2d({0}, {a[0]}, {a[1]}, {a[2]})",
    "avg_pool2d": "F.avg_pool2d({0}, {a[0]}, {a[1]}, {a[2]})",
    "global_avg_pool2d": "{0}.mean((2, 3), keepdim=True)",
    "flatten": "{0}.flatten(1)",
    "batch_norm": "F.batch_norm({0}, {3}, {4}, {1}, {2}, True, {a[1]}, {a[0]})",
    "batch_norm_frozen": "F.batch_norm({0}, {3}, {4}, {1}, {2}, False, 0.0, {a[0]})",
    "layer_norm": "F.layer_norm({0}, {a[0]}, {1}, {2}, {a[1]})",
    "dropout": "F.dropout({0}, {a[0]}) * {2} + {0} * {1}[: {0}.shape[0]]",
    "column": "{0}[:, {a[0]} : {a[0]} + 1]",
    "rows": "{0}[{a[0]} : {a[1]}]",
    "row_mean": "{0}.mean(1, keepdim=True)",
    "beside": "torch.cat([{0}, {1}], 1)",
    "by_channel": "{0}.reshape(1, -1, 1, 1)",
    "mean_square": "{0}.square().mean()",
    "mse": "F.mse_loss({0}, {1})",
    "mae": "F.l1_loss({0}, {1})",
    "cross_entropy": "F.cross_entropy({0}, {1})",
}


def target(device: torch.device | str) -> Target:
    def constant(value: object) -> object:
        return value if isinstance(value, float) else torch.tensor(value, device=device)

    return Target(RULES, {"torch": torch, "F": functional}, constant)
