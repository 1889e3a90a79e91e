"""ATen ops in terms of simpler ones, where PyTorch has no decomposition, or none that trains the same."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    scores = query @ key.transpose(-2, -1) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = torch.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), scores, -math.inf)
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    # A query that may see no key gives zeros, not NaN.
    bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0.0, -math.inf)
    sees = (bias > -math.inf).any(-1, keepdim=True)
    return functional.dropout((scores + torch.where(sees, bias, 0.0)).softmax(-1) * sees, dropout_p) @ value


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, _: bool, __: float, eps: float) -> Any:
    axes = [0, *range(2, x.ndim)]
    centred = x - x.mean(axes, keepdim=True)
    y = centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * _by_channel(weight, x)
    return y if bias is None else y + _by_channel(bias, x), x.new_empty(0), x.new_empty(0)


def instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Tensor:
    """PyTorch's own folds the batch into the channels."""
    by_input, momentum, eps, _ = settings
    if not by_input:
        return functional.batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    if mean is not None:
        values = x.detach().flatten(2)
        mean.copy_(mean * (1 - momentum) + values.mean((0, 2)) * momentum)
        variance.copy_(variance * (1 - momentum) + values.var(2).mean(0) * momentum)
    return torch.group_norm(x, x.size(1), weight, bias, eps)


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    if order in (0, 1):
        return (x.abs() if order else (x != 0).to(x.dtype)).sum(dim, keepdim)
    return _root((x * x if order == 2 else x.abs() ** order).sum(dim, keepdim), order)


def _root(total: Tensor, order: float) -> Tensor:
    """At zero, the gradient of a norm or a deviation is zero."""
    safe = torch.where(total > 0, total, 1.0)
    return (safe.sqrt() if order == 2 else safe ** (1 / order)) * (total > 0)


def _added(product: Tensor, bias: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten._native_batch_norm_legit.no_stats: _batch_norm_without_statistics,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.std.correction: lambda *args, **kwargs: _root(aten.var.correction(*args, **kwargs), 2),
    aten.var_mean.correction: lambda x, dim=None, correction=None, keepdim=False: (
        aten.var.correction(x, dim, correction=correction, keepdim=keepdim),
        x.mean(dim, keepdim),
    ),
    aten.addmm.default: lambda bias, a, b, **factors: _added(a @ b, bias, **factors),
    aten.baddbmm.default: lambda bias, a, b, **factors: _added(a @ b, bias, **factors),
    aten.log_sigmoid.default: lambda x: -functional.softplus(-x),
    aten.log2.default: lambda x: x.log() / math.log(2),
    aten.log10.default: lambda x: x.log() / math.log(10),
    aten.ceil.default: lambda x: -(-x).floor(),
    aten.erfc.default: lambda x: 1 - x.erf(),
}
