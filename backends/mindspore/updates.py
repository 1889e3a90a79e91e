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


def updater(stage: Stage, weights: Sequence[Parameter], slots: Mapping[str, Sequence[Parameter]]) -> Update:
    """A function of the gradients and one line of `schedules.update_terms`, which jit can read too."""
    decoupled = bool(stage.weight_decay) and stage.optimizer == "adamw"
    coupled = bool(stage.weight_decay) and not decoupled
    adaptive, heavy, nesterov = stage.optimizer != "sgd", bool(stage.momentum), stage.nesterov
    decay, momentum, zero = constant(stage.weight_decay), constant(stage.momentum), constant(0)
    beta1, beta2 = map(constant, stage.betas)
    first = tuple(slots.get("exp_avg") or slots.get("momentum_buffer", ()))
    second = tuple(slots.get("exp_avg_sq", ()))
    adam, descend, with_momentum, assign = (
        ops.Adam(),
        ops.ApplyGradientDescent(),
        ops.ApplyMomentum(),
        ops.Assign(),
    )
    weights, count = tuple(weights), len(weights)

    def update(gradients: Sequence[Tensor], size: Tensor, eps: Tensor, shrink: Tensor) -> Tensor:
        for i in range(count):
            weight, gradient = weights[i], gradients[i]
            if decoupled:
                assign(weight, weight * shrink)
            if coupled:
                gradient = gradient + weight * decay
            if adaptive:
                adam(weight, first[i], second[i], zero, zero, size, beta1, beta2, eps, gradient)
            elif nesterov:
                velocity = first[i] * momentum + gradient
                assign(first[i], velocity)
                descend(weight, size, gradient + velocity * momentum)
            elif heavy:
                with_momentum(weight, first[i], size, gradient, momentum)
            else:
                descend(weight, size, gradient)
        return size

    return update
