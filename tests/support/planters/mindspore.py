"""Runs in a worker: MindSpore's own defaults and idioms, where the adapters use a corrected form."""

from unittest.mock import patch

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, mint, nn, ops

from planters.planting import Wrapper
from stepmark.backends.mindspore.layers import LAYERS, NetworkCell
from stepmark.backends.mindspore.ops import EXPORT_RULES, RULES, to_numpy
from stepmark.suite.spec.weights import flatten, unflatten


def default_gelu(setup):
    return patch.dict(LAYERS, gelu=lambda layer: nn.GELU())


def default_leaky_relu(setup):
    return patch.dict(LAYERS, leaky_relu=lambda layer: nn.LeakyReLU())


def default_layer_norm(setup):
    return patch.dict(LAYERS, layer_norm=lambda layer: nn.LayerNorm(layer.in_shape))


def pytorchs_momentum(setup):
    return patch.dict(
        LAYERS, batch_norm=lambda layer: nn.BatchNorm1d(*layer.in_shape, momentum=layer.momentum)
    )


def never_set_to_train(setup):
    return patch.object(NetworkCell, "set_train", lambda self, mode=True: self)


def batch_statistics_in_evaluation(setup):
    return patch.dict(
        LAYERS, batch_norm=lambda layer: nn.BatchNorm1d(*layer.in_shape, use_batch_statistics=True)
    )


def native_tanh(setup):
    return patch.dict(RULES, tanh=ops.Tanh)


def default_pool_stride(setup):
    return patch.dict(RULES, max_pool2d=lambda kernel, *rest: ops.MaxPool(kernel))


def _convolution(**settings):
    def rule(out, kernel, *rest):
        conv, add_bias = ops.Conv2D(out, kernel, **settings), ops.BiasAdd()

        def conv2d(x, weight, bias):
            return add_bias(conv(x, weight), bias)

        return conv2d

    return rule


def default_padding(setup):
    return patch.dict(RULES, conv2d=_convolution(pad_mode="same"))


def default_no_bias(setup):
    return patch.dict(RULES, conv2d=RULES["conv2d_no_bias"])


def exported_uneven_padding(setup):
    return patch.dict(EXPORT_RULES, conv2d=_convolution(pad_mode="pad", pad=(1, 1, 0, 0)))


def exported_slope(setup):
    return patch.dict(EXPORT_RULES, leaky_relu=lambda slope: RULES["leaky_relu"](0.2))


def _assign(parameter, value):
    ops.assign(parameter, Tensor(np.array(value, np.float32).reshape(parameter.shape)))


class NativeOptimizer(Wrapper):
    """The adapter's gradients, handed to one of MindSpore's optimizer classes."""

    slots = ()  # the optimizer's names for the stage's slots

    def begin(self, stage):
        super().begin(stage)
        if "optimizer" in vars(self):
            return
        self.weights = {}
        for layer in self.problem.spec.network:
            for name in layer.parameters:
                # The names that MindSpore's own norm layers give.
                own = name.replace("weight", "gamma").replace("bias", "beta")
                own = own if layer.type.endswith("norm") else name
                self.weights[name] = Parameter(Tensor(self.problem.weights[name]), name=own)
        self.optimizer = self.build(list(self.weights.values()), stage)
        self.held = self.weights | {
            f"{name}.{slot}": parameter
            for slot, own in zip(self.stage.slots, self.slots, strict=True)
            for name, parameter in zip(self.weights, getattr(self.optimizer, own), strict=True)
        }

    def seek(self, step):
        """Tells the optimizer how many updates came before."""

    def run(self, plan):
        shapes, losses = self.problem.spec.network.parameters, []
        for number in range(len(plan.rates)):
            state, step = self.get_state(), plan.first_step + number
            loss, gradient = self.gradient(
                flatten(state, shapes), None if plan.rows is None else plan.rows[number]
            )
            for name, parameter in self.held.items():
                _assign(parameter, state[name])
            self.seek(step)
            self.optimizer(tuple(Tensor(part.copy()) for part in unflatten(gradient, shapes).values()))
            updated = {name: to_numpy(parameter) for name, parameter in self.held.items()}
            self.set_state(self.get_state() | updated, step + 1)
            losses.append(loss)
        return np.array(losses)


class Adam(NativeOptimizer):
    slots = ("moment1", "moment2")

    def build(self, weights, stage):
        return nn.Adam(weights, stage.lr, *stage.betas, stage.eps)

    def seek(self, step):
        _assign(self.optimizer.beta1_power, self.stage.betas[0] ** step)
        _assign(self.optimizer.beta2_power, self.stage.betas[1] ** step)


class AdamWeightDecay(NativeOptimizer):
    slots = ("moments1", "moments2")

    def build(self, weights, stage):
        return nn.AdamWeightDecay(weights, stage.lr, *stage.betas, stage.eps, stage.weight_decay)


class MintAdam(NativeOptimizer):
    slots = ("exp_avg", "exp_avg_sq")

    def build(self, weights, stage):
        return mint.optim.Adam(weights, stage.lr, stage.betas, stage.eps)


class Momentum(NativeOptimizer):
    slots = ("moments",)

    def build(self, weights, stage):
        return nn.Momentum(weights, stage.lr, stage.momentum, stage.weight_decay, use_nesterov=stage.nesterov)


class NestedDerivatives(NativeOptimizer):
    """The `waves` spec as a user would write it, with ms.grad inside ms.grad."""

    slots, build = Momentum.slots, Momentum.build

    def gradient(self, parameters, rows):
        x = Tensor(self.problem.train.x)

        def loss(w1, b1, w3, b3):
            def u(x):
                return ops.matmul(ops.sin(ops.matmul(x, w1.T) + b1), w3.T) + b3

            u_xx = ms.grad(lambda x: ms.grad(lambda x: u(x).sum())(x).sum())(x)
            return ((u_xx + u(x) - x) ** 2).mean()

        weights = unflatten(parameters, self.problem.spec.network.parameters).values()
        value, gradients = ms.value_and_grad(loss, (0, 1, 2, 3))(*(Tensor(w.copy()) for w in weights))
        return float(to_numpy(value)), np.concatenate([to_numpy(part).ravel() for part in gradients])
