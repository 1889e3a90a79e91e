"""Runs in a worker: faults for the PyTorch adapters."""

from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional

from stepmark.backends.pytorch import eager, layers


def _altered(kind, position, alter):
    build = layers.LAYERS[kind]

    def altered(layer):
        module = build(layer)
        if layer.position == position:
            alter(module)
        return module

    return patch.dict(layers.LAYERS, {kind: altered})


def _inflate_gradient(module):
    module.weight.register_hook(lambda gradient: gradient * 1.001)


def linear_gradient(setup):
    return _altered("linear", "3", _inflate_gradient)


def first_convolution_gradient(setup):
    return _altered("conv2d", "1", _inflate_gradient)


def transposed_weight(setup):
    def transpose(module):
        module.forward = lambda x: x @ module.weight + module.bias

    return _altered("linear", "3", transpose)


def summed_loss(setup):
    return patch.dict(layers.LOSSES, mse=lambda: nn.MSELoss(reduction="sum"))


def summed_cross_entropy(setup):
    return patch.dict(layers.LOSSES, cross_entropy=lambda: nn.CrossEntropyLoss(reduction="sum"))


def coupled_decay(setup):
    return patch.dict(eager.OPTIMIZERS, adamw=eager.OPTIMIZERS["adam"])


def native_layer_norm(setup):
    return patch.object(layers, "SpeltOutLayerNorm", nn.LayerNorm)


def _native_dropout(function):
    """Leaves the given masks alone, so that only the framework's own dropout is wrong."""
    return patch.object(nn.Dropout, "forward", lambda self, x: function(x, self.p, self.training))


def dropout_keeps_p(setup):
    return _native_dropout(lambda x, p, training: functional.dropout(x, 1 - p, training))


def dropout_unscaled(setup):
    return _native_dropout(lambda x, p, training: x * (torch.rand_like(x) >= p) if training else x)


def dropout_in_evaluation(setup):
    return _native_dropout(lambda x, p, training: functional.dropout(x, p, True))


def dropout_frozen(setup):
    def dropout(x, p, training):
        keep = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= p
        return x * keep / (1 - p) if training else x

    return _native_dropout(dropout)
