"""Recurrent layers."""

from mindspore import Tensor, nn, ops

from stepmark.backends.mindspore.equivalents.pointwise import Tanh
from stepmark.backends.mindspore.equivalents.primitives import primitive
from stepmark.backends.mindspore.equivalents.products import dense


def lstm(reverse: bool, x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor | None) -> Tensor:
    """Gives the hidden state at each time, and then the last cell state."""
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    flat = [ops.reshape(weight_ih, (-1, 1, 1)), ops.reshape(weight_hh, (-1, 1, 1))]
    if bias_ih is not None:
        flat.append(ops.reshape(bias_ih + bias_hh, (-1, 1, 1)))
    kernel = primitive("LSTM", x.shape[2], hidden.shape[1], 1, bias_ih is not None, False, 0.0)
    first = ops.expand_dims(hidden, 0), ops.expand_dims(cell, 0)
    found = kernel(ops.reverse(x, [0]) if reverse else x, first[0], first[1], ops.concat(flat))
    return ops.concat((ops.reverse(found[0], [0]) if reverse else found[0], found[2]))


def dense_by_step(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """From [time, batch, features], a matrix for each time."""
    length, width = x.shape[0], weight.shape[0]
    y = ops.reshape(dense(ops.reshape(x, (-1, x.shape[2])), weight, bias), (length, -1, width))
    return [ops.reshape(step, (-1, width)) for step in primitive("Split", 0, length)(y)]


class GRU(nn.Cell):
    """Gives the hidden state at each time."""

    def __init__(self, reverse: bool) -> None:
        super().__init__()
        self.reverse, self.tanh = reverse, Tanh()

    def construct(self, x: Tensor, hidden: Tensor, *weights: Tensor | None) -> Tensor:
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        steps, split = dense_by_step(x, weight_ih, bias_ih), primitive("Split", 1, 3)
        states: tuple[Tensor, ...] = ()
        for step in steps[::-1] if self.reverse else steps:
            given, kept = split(step), split(dense(hidden, weight_hh, bias_hh))
            reset, update = ops.sigmoid(given[0] + kept[0]), ops.sigmoid(given[1] + kept[1])
            new = self.tanh(given[2] + reset * kept[2])
            hidden = new + update * (hidden - new)
            states += (hidden,)
        return ops.reshape(
            ops.concat(states[::-1] if self.reverse else states), (len(steps), -1, hidden.shape[1])
        )
