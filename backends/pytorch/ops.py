"""The ops of a program in PyTorch."""

import numpy as np
import torch
from torch.nn import functional

from stepmark.backends.pytorch import long_rules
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
    # On a CPU, F.dropout draws in place, and Inductor can read that mask before it is drawn.
    "dropout": "torch.native_dropout({0}, {a[0]}, True)[0] * {2}"
    " + {0} * {1}.flatten()[: {0}.numel()].view({0}.shape)",
    "column": "{0}[:, {a[0]} : {a[0]} + 1]",
    "rows": "{0}[{a[0]} : {a[1]}]",
    "row_mean": "{0}.mean(1, keepdim=True)",
    "beside": "torch.cat([{0}, {1}], 1)",
    "mean_square": "{0}.square().mean()",
    "mse": "F.mse_loss({0}, {1})",
    "mae": "F.l1_loss({0}, {1})",
    "cross_entropy": "F.cross_entropy({0}, {1})",
    **{
        name: f"torch.{name}({{all}})"
        for name in (
            *("erf", "log1p", "expm1", "atan", "floor", "sign", "rsqrt", "maximum", "minimum", "where"),
            *("greater", "greater_equal", "logical_and", "logical_or", "logical_not"),
        )
    },
    **{name: f"F.{name}({{0}})" for name in ("hardswish", "hardsigmoid")},
    **{name: f"{{0}}.{name}({{a[0]}}, {{a[1]}})" for name in ("sum", "mean", "amax", "clamp")},
    **{
        name: f"{{0}}.{name}({{a[0]}})"
        for name in ("argmax", "cumsum", "softmax", "log_softmax", "reshape", "permute")
    },
    "gelu_tanh": "F.gelu({0}, approximate='tanh')",
    "hardtanh": "F.hardtanh({0}, {a[0]}, {a[1]})",
    "equal": "{0} == {1}",
    "cast": "{0}.to(types[{a[0]!r}])",
    "detach": "{0}.detach()",
    "copy": "{0}.clone()",
    "store": lambda: long_rules.store,
    "slice": "torch.ops.aten.slice({0}, {a[0]}, {a[1]}, {a[2]}, {a[3]})",
    "concat": "torch.cat([{all}], {a[0]})",
    "expand": long_rules.expand,
    "pad": long_rules.pad,
    "take": "{0}[(slice(None),) * {a[0]} + ({1},)]",
    "take_along": "{0}.gather({a[0]}, {1})",
    "embedding": "F.embedding({0}, {1}, {a[0]})",
    "dense": "F.linear({all})",
    "batch_matmul": "{0} @ {1}",
    "convolution": long_rules.by_rank(functional.conv1d, functional.conv2d, functional.conv3d),
    "transposed_convolution": long_rules.by_rank(
        functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d
    ),
    "max_pool": long_rules.by_rank(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d),
    "avg_pool": long_rules.by_rank(functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d),
    "adaptive_avg_pool": long_rules.adaptive_avg_pool,
    "interpolate": "F.interpolate({0}, {a[0]}, {a[1]}, {a[2]!r}, {a[3]}, antialias={a[4]})",
    "group_norm": "F.group_norm({0}, {a[0]}, {1}, {2}, {a[1]})",
    "lstm": long_rules.lstm,
    "gru": long_rules.gru,
}


def target(device: torch.device | str, precision: torch.dtype = torch.float32) -> Target:
    def constant(value: object) -> object:
        if isinstance(value, float):
            return value
        dtype = precision if np.asarray(value).dtype.kind == "f" else None
        return torch.tensor(value, dtype=dtype, device=device)

    types = {"float": precision, "int": torch.int64, "bool": torch.bool}
    return Target(RULES, {"torch": torch, "F": functional, "types": types}, constant)
