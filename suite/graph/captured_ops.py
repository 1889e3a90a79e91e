"""The ops that only captured modules use, each with its operands and, after a semicolon, its attributes.

Each means what PyTorch documents, down to its gradient at a tie. Operands have one data type unless the op
says otherwise. One marked ? may be None. Axes count from 0, with the batch axis. `shape` is the result's,
with -1 for the one axis that grows with the batch. A window's settings have a number for each of 1 to 3 axes.
"""

CAPTURED_OPS = {
    **dict.fromkeys(("erf", "log1p", "expm1", "atan", "floor", "sign", "rsqrt"), "x"),
    **dict.fromkeys(("gelu_tanh", "hardswish", "hardsigmoid"), "x"),
    "hardtanh": "x; low, high",  # no gradient at either bound
    "clamp": "x; low?, high?",  # the whole gradient at either bound
    **dict.fromkeys(("maximum", "minimum", "equal", "greater", "greater_equal"), "a, b"),
    **dict.fromkeys(("logical_and", "logical_or"), "a, b"),
    "logical_not": "a",
    "where": "condition, a, b",
    "cast": "x; 'float', 'int' or 'bool'",
    "detach": "x",
    "copy": "x",  # keeps what a buffer holds now
    "store": "x, buffer, value",  # writes the value into the buffer, and gives x
    **dict.fromkeys(("sum", "mean", "amax"), "x; axes, keepdim"),
    **dict.fromkeys(("argmax", "cumsum", "softmax", "log_softmax"), "x; axis"),
    "reshape": "x; shape",
    "permute": "x; axes",
    "slice": "x; axis, start, stop, step",  # never along the batch
    "concat": "x, ...; axis",
    # x has the result's rank. Where `shape` has a -1, that is `multiple` times the first axis of `like`.
    "expand": "x, like?; shape, multiple",
    "pad": "x; (before, after) for each axis, value",
    "take": "x, indices; axis",  # NumPy's take
    "take_along": "x, indices; axis",  # torch.gather; the shapes differ only along the axis
    "embedding": "indices, table; padding_idx?",
    "dense": "x, weight, bias?; shape",
    "batch_matmul": "a, b; shape",  # b is a matrix, or has the rank of a
    "convolution": "x, weight, bias?; stride, padding, dilation, groups",
    "transposed_convolution": "x, weight, bias?; stride, padding, output_padding, groups, dilation",
    "max_pool": "x; kernel, stride, padding, dilation, ceil_mode",
    "avg_pool": "x; kernel, stride, padding, ceil_mode, count_include_pad",
    # These two are linear along each axis after the channels, and have an [out, in] matrix for each.
    "adaptive_avg_pool": "x, matrix, ...; size",
    "interpolate": "x, matrix, ...; size?, scale_factor?, mode, align_corners?, antialias",
    "group_norm": "x, weight?, bias?; groups, eps",
    # One layer in one direction. x is [time, batch, features], and a first state [batch, hidden].
    # The result holds the hidden state at each time and then, for an LSTM, the last cell state.
    "lstm": "x, hidden, cell, weight_ih, weight_hh, bias_ih?, bias_hh?; reverse",
    "gru": "x, hidden, weight_ih, weight_hh, bias_ih?, bias_hh?; reverse",
}
