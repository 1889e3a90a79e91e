"""Runs in a worker: faults that parity layer by layer must place. Most can be planted in either framework."""

from dataclasses import replace
from importlib import import_module
from unittest.mock import patch

from planters.planting import Wrapper


def first_convolution_gradient(setup):
    """The value stays as it is. Only the first convolution takes three channels."""
    rules = import_module(f"stepmark.backends.{setup.backend}.ops").RULES
    if setup.backend == "pytorch":
        right = rules["convolution"]

        def inflated(w):
            return w + (w - w.detach()) * 0.001 if w.shape[1] == 3 else w

        def rule(*attrs):
            return lambda x, w, bias: right(*attrs)(x, inflated(w), bias)

        return patch.dict(rules, convolution=rule)
    weight = "({1} + ({1} - ops.stop_gradient({1})) * (0.001 if {1}.shape[1] == 3 else 0.0))"
    wrong = rules["convolution"].replace("{all}", "{0}, {1}, {2}").replace("{1}", weight)
    return patch.dict(rules, convolution=wrong)


def first_gradient_in_the_step(setup):
    """`gradient` and every single layer stay right."""
    if setup.backend == "pytorch":
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        def inflate(optimizer, *_):
            optimizer.param_groups[0]["params"][0].grad *= 1.001

        return register_optimizer_step_pre_hook(inflate)
    from stepmark.backends.mindspore.updates import UPDATES

    right = UPDATES["adamw"]

    def wrong(*arguments):
        update = right(*arguments)

        def inflated(gradients, size, eps, shrink):
            return update((gradients[0] * 1.001,) + gradients[1:], size, eps, shrink)  # noqa: RUF005

        return inflated

    return patch.dict(UPDATES, adamw=wrong)


def _pytorch_rule(op, old, new):
    from stepmark.backends.pytorch.ops import RULES

    assert old in RULES[op]
    return patch.dict(RULES, {op: RULES[op].replace(old, new)})


def norm_eps(setup):
    return _pytorch_rule("batch_norm", "{a[0]}", "1e-3")


def frozen_norm_eps(setup):
    return _pytorch_rule("batch_norm_frozen", "{a[0]}", "1e-3")


def running_variance(setup):
    return _pytorch_rule("batch_norm", "{4}", "{4}.mul_(0.999)")


def slightly_wrong_sum(setup):
    return _pytorch_rule("add", "{0} + {1}", "{0} * 1.001 + {1}")


def unscaled_dropout(setup):
    return _pytorch_rule("dropout", "* {2}", "* {2} * (1 - {a[0]})")


def first_linear_gradient(setup):
    from torch import nn

    def inflated(module, x):
        weight = module.weight + (module.weight - module.weight.detach()) * 0.001 * (x.shape[1] == 2)
        return x @ weight.T + module.bias

    return patch.object(nn.Linear, "forward", inflated)


class _OtherSettings(Wrapper):
    def begin(self, stage):
        super().begin(replace(stage, **self.settings))


class OtherEps(_OtherSettings):
    settings = {"eps": 1e-7}  # noqa: RUF012


class OtherMomentum(_OtherSettings):
    settings = {"momentum": 0.899}  # noqa: RUF012


class StaleWeights(Wrapper):
    """Every step of a call takes its loss at the weights that the call began with."""

    def run(self, plan):
        state = self.get_state()
        losses = self.adapter.run(replace(plan, rates=plan.rates * 0))
        self.set_state(state, plan.first_step)
        self.adapter.run(plan)
        return losses


class ThirdParty(Wrapper):
    def __getattr__(self, name):
        if name in ("layer", "step_rounds_as_gradient"):
            raise AttributeError(name)
        return super().__getattr__(name)
