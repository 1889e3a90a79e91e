"""One optimizer update, from the kernels inside MindSpore's optimizers.

The nn.* classes can't be used as they are: nn.Adam applies eps before the bias correction, nn.AdamWeightDecay
is not AdamW, nn.Momentum ignores Nesterov, and their weight decay skips the norm layers.
"""

from collections.abc import Callable, Mapping, Sequence

from mindspore import Parameter, Tensor, ops

from stepmark.backends.mindspore.ops import constant
from stepmark.suite.spec.optimizers import Stage

NOTE = "the optimizer kernels, driven as PyTorch defines them; the nn.* classes differ"
Update = Callable[[Sequence[Tensor], Tensor, Tensor, Tensor], Tensor]
Slots = Mapping[str, Sequence[Parameter]]


def _over_weights(one: Callable[..., Tensor], *held: Sequence[Parameter]) -> Update:
    """In jit, each turn of a loop is a nested call, and a few hundred weights would pass its limit."""
    each, columns = ops.Map(), tuple(map(tuple, held))

    def update(gradients: Sequence[Tensor], size: Tensor, eps: Tensor, shrink: Tensor) -> Tensor:
        each(ops.partial(one, size, eps, shrink), gradients, *columns)
        return size

    return update


def _sgd(stage: Stage, weights: Sequence[Parameter], slots: Slots) -> Update:
    decays, heavy, nesterov = bool(stage.weight_decay), bool(stage.momentum), stage.nesterov
    decay, momentum = constant(stage.weight_decay), constant(stage.momentum)
    descend, with_momentum, assign = ops.ApplyGradientDescent(), ops.ApplyMomentum(), ops.Assign()

    def one(
        size: Tensor, eps: Tensor, shrink: Tensor, gradient: Tensor, weight: Tensor, *kept: Tensor
    ) -> Tensor:
        if decays:
            gradient = gradient + weight * decay
        if nesterov:
            velocity = kept[0] * momentum + gradient
            assign(kept[0], velocity)
            descend(weight, size, gradient + velocity * momentum)
        elif heavy:
            with_momentum(weight, kept[0], size, gradient, momentum)
        else:
            descend(weight, size, gradient)
        return size

    return _over_weights(one, weights, *slots.values())


def _adam(stage: Stage, weights: Sequence[Parameter], slots: Slots) -> Update:
    decoupled = bool(stage.weight_decay) and stage.kind.decoupled
    coupled = bool(stage.weight_decay) and not decoupled
    decay, zero, beta1, beta2 = map(constant, (stage.weight_decay, 0, *stage.betas))
    adam, assign = ops.Adam(), ops.Assign()

    def one(
        size: Tensor, eps: Tensor, shrink: Tensor, gradient: Tensor, weight: Tensor, *kept: Tensor
    ) -> Tensor:
        if decoupled:
            assign(weight, weight * shrink)
        if coupled:
            gradient = gradient + weight * decay
        adam(weight, kept[0], kept[1], zero, zero, size, beta1, beta2, eps, gradient)
        return size

    return _over_weights(one, weights, slots["exp_avg"], slots["exp_avg_sq"])


# Each builds a function of the gradients and one line of `schedules.update_terms`, which jit can read too.
UPDATES: dict[str, Callable[[Stage, Sequence[Parameter], Slots], Update]] = {
    "sgd": _sgd,
    "adam": _adam,
    "adamw": _adam,
}
