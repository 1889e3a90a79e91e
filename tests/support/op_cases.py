"""Seeded cases of the ops that captured modules use. Needs NumPy alone."""

from dataclasses import dataclass, replace
from itertools import permutations
from math import inf, prod

import numpy as np

from stepmark.suite.graph.nodes import Constant, Graph
from stepmark.suite.programs import Program

# In a shape, -k stands for k times the batch size, as in a captured layer.
B = -1
LOWEST = np.finfo(np.float32).min
TIES = [0, 0, 1, -1, 3, -3, 6, 0.5, 2]
FAR = [-200, -90, -30, -10, -5, 5, 10, 30, 90, 200, 1e-3, -1e-6, 1e-12]


@dataclass(frozen=True)
class Given:
    """An input, drawn from `choices` or else from a normal distribution."""

    shape: tuple
    choices: object = None
    dtype: type = np.float32
    buffer: bool = False

    def draw(self, rng, batch):
        shape = [-size * batch if size < 0 else size for size in self.shape]
        values = rng.normal(size=shape) if self.choices is None else rng.choice(self.choices, shape)
        return np.array(values, self.dtype)


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    operands: tuple
    attrs: tuple = ()
    exports: bool = True  # False for what only training mode runs

    def __repr__(self):
        operands = [
            part if isinstance(part, Case) else getattr(part, "shape", part) for part in self.operands
        ]
        return f"{self.op}({operands}; {self.attrs})"


def case(op, *operands, attrs=(), exports=True):
    return Case(op, operands, attrs, exports)


def floats(*shape, of=None):
    return Given(shape, of)


def ints(*shape, of=(-3, -1, 0, 1, 2, 2**24 + 1)):
    return Given(shape, of, np.int64)


def truths(*shape):
    return Given(shape, (False, True), np.bool_)


def build(cases):
    """One program with an output for each case, and what its inputs are, by name."""
    graph, inputs, nodes = Graph(), {}, {}

    def node(operand):
        if isinstance(operand, Constant):
            return graph.constant(operand)
        if not isinstance(operand, Given | Case):
            return operand
        if id(operand) not in nodes:
            if isinstance(operand, Given):
                inputs[name := f"blocks.{len(inputs)}.weight" if inputs else "x"] = operand
                nodes[id(operand)] = graph.input(name, operand.shape)
            else:
                nodes[id(operand)] = graph.shaped(
                    operand.op, tuple(map(node, operand.operands)), operand.attrs, ()
                )
        return nodes[id(operand)]

    outputs = {}
    for number, one in enumerate(cases):
        nodes.clear()  # no two cases share an input, so each gradient is one case's
        outputs[f"{number}: {one}"] = node(one)
    return Program(outputs), inputs


def elementwise(rng):
    positive = np.geomspace(1e-6, 1e3, 50)
    for op in (
        "erf",
        "atan",
        "floor",
        "sign",
        "gelu_tanh",
        "hardswish",
        "hardsigmoid",
        "tanh",
        "relu",
        "abs",
    ):
        yield case(op, floats(B, 60, of=[*TIES, *FAR, *rng.normal(size=20)]))
    for op, attrs in {
        "sigmoid": (),
        "softplus": (),
        "silu": (),
        "gelu": (),
        "elu": (0.7,),
        "leaky_relu": (0.1,),
    }.items():
        yield case(op, floats(B, 60, of=[*TIES, *FAR, *rng.normal(size=20)]), attrs=attrs)
    yield case("rsqrt", floats(B, 9, of=positive))
    for op in ("log1p", "expm1"):
        yield case(op, floats(B, 9, of=[0, -0.9, -0.3, 0.2, 4]))
        yield case(op, floats(B, 9, of=[1e-6, -3e-7]))
        yield case(op, floats(B, 9, of=[1e-20, -3e-19]))
    for op, bounds in [
        ("hardtanh", (0.0, 6.0)),
        ("hardtanh", (-1, 1)),
        ("clamp", (-1.0, 3.0)),
        ("clamp", (None, 1.0)),
        ("clamp", (0, None)),
    ]:
        yield case(op, floats(B, 30, of=TIES), attrs=bounds)
    yield case("clamp", ints(B, 9), attrs=(0, None))
    yield case("pow", floats(B, 9, of=TIES), 2.0)
    yield case("pow", floats(B, 9, of=TIES), 3.0)
    yield case("pow", floats(B, 9, of=[0.5, 2, 3]), floats(9))
    yield case("pow", floats(B, 9, of=TIES), 0.0)
    yield case("pow", floats(B, 30, of=[0, 2]), floats(30, of=[0, 1, 2]))
    yield case("pow", 2.0, floats(B, 9))
    for op in ("add", "sub", "mul", "div"):
        yield case(op, floats(B, 1, 3, 1, 2, 2), floats(2, 1, 4, 1, 2, of=[0.5, -2, 3]))
        yield case(op, 2.0, floats(B, 3, of=[0.5, -2, 3]))
    yield case("detach", floats(B, 3))


def logic(rng):
    for op in ("maximum", "minimum", "equal", "greater", "greater_equal"):
        yield case(op, floats(B, 1, 20, of=[0, 1, 2, -inf]), floats(3, 20, of=[0, 1, -inf]))
        yield case(op, floats(B, 20, of=TIES), Constant(np.array(1.0)))
    for op in ("maximum", "minimum", "equal", "greater", "greater_equal", "add", "sub", "mul"):
        yield case(op, ints(B, 20), Constant(np.array(2**24)))
    for op in ("logical_and", "logical_or", "equal"):
        yield case(op, truths(B, 1, 5), Constant(rng.random((3, 5)) < 0.5))
    yield case("logical_not", truths(B, 5))
    yield case("where", truths(B, 1, 4), floats(B, 3, 4), -inf)
    yield case("where", Constant(rng.random((3, 4)) < 0.5), floats(4), floats(B, 1, 1, of=[-inf, 2]))
    yield case("where", truths(B, 4), 0.0, -inf)
    yield case("where", truths(B, 4), ints(B, 4), Constant(np.array(7)))
    yield case("where", truths(B, 4), truths(B, 4), truths(4))
    kinds = {"float": floats(B, 9, of=[0, 0.4, -1.7, 2.5]), "int": ints(B, 9), "bool": truths(B, 9)}
    for before, after in permutations(kinds, 2):
        yield case("cast", kinds[before], attrs=(after,))


def reductions(rng):
    for op in ("sum", "mean", "amax"):
        for axes, keepdim in (((1,), False), ((1, 3), True), ((2, 3), False)):
            yield case(op, floats(B, 3, 2, 4, of=TIES), attrs=(axes, keepdim))
    yield case("sum", floats(4), attrs=((0,), False))
    for op in ("sum", "amax"):
        yield case(op, ints(B, 5), attrs=((1,), True))
    yield case("amax", floats(B, 6, 2, of=[-inf, -inf, 1]), attrs=((2,), False))
    for axis in (1, 2, 3):
        for op in ("argmax", "cumsum", "softmax", "log_softmax"):
            yield case(op, floats(B, 3, 2, 4, of=TIES), attrs=(axis,))
    for op in ("argmax", "cumsum"):
        yield case(op, ints(B, 5), attrs=(1,))
    masked = case("where", Constant(np.tri(4, dtype=bool)), floats(B, 2, 1, 2, 4, 4, of=TIES + FAR), -inf)
    for op in ("softmax", "log_softmax"):
        yield case(op, masked, attrs=(5,))
        yield case(op, floats(3, B), attrs=(0,))


def layouts(rng):
    for given in (floats, ints, truths):
        yield case("reshape", given(3, B, 4), attrs=((-1, 2, 2),))
        yield case("permute", given(B, 2, 3, 1, 2, 3, 2), attrs=(tuple(rng.permutation(7).tolist()),))
        yield case("slice", given(B, 7, 3), attrs=(1, 1, 6, 2))
        yield case("slice", given(5, B), attrs=(0, 2, 3, 1))
        yield case("concat", given(B, 2, 3), given(B, 1, 3), given(B, 4, 3), attrs=(1,))
        yield case("expand", given(B, 1, 3), given(B, 2), attrs=((-1, 4, 3), 1))
        yield case("expand", given(2, 1, 1), floats(B, 2, 2, of=[inf, -inf]), attrs=((2, -1, 3), 2))
        yield case("expand", given(1, 3), None, attrs=((2, 3), 1))
        yield case("pad", given(B, 3, 4), attrs=(((0, 0), (1, 2), (-1, 3)), 1.0))
        yield case("take", given(B, 5, 2), Constant(np.array([[4, -1], [0, 0]])), attrs=(1,))
        yield case("take", given(3, B), Constant(np.array(-2)), attrs=(0,))
        yield case("take_along", given(B, 5, 2), ints(B, 7, 2, of=range(5)), attrs=(1,))
    # At the batch size of an export, this one seems to change nothing.
    yield case("reshape", floats(3, B, 4), attrs=((-1, 3, 4),))
    yield case("reshape", floats(1, 1), attrs=((),))
    for _ in range(8):
        shape = (B, *_sizes(rng, int(rng.integers(1, 6)), 1, 4))
        axis = int(rng.integers(1, len(shape)))
        start, stop = sorted(rng.choice(shape[axis] + 1, 2, replace=False).tolist())
        yield case("slice", floats(*shape), attrs=(axis, start, stop, int(rng.integers(1, 3))))
    yield case("concat", floats(B, 2), attrs=(1,))
    yield case("pad", floats(B, 2, 2, 2, 2, 3), attrs=(((0, 0), (1, 0), (0, 1), (2, 0), (0, 0), (1, 2)), 0.0))
    yield case("pad", floats(3, B), attrs=(((2, -1), (0, 0)), -inf))
    yield case("take", floats(2, 5), ints(B, 3, of=range(-5, 5)), attrs=(1,))
    for padding_idx in (None, 0, 2):
        yield case("embedding", ints(B, 9, of=range(4)), floats(4, 3), attrs=(padding_idx,))


def views(rng):
    """Chains of ops that may share memory, whose results are used more than once."""
    for _ in range(10):
        h = x = floats(B, 4, 4)
        for _ in range(4):
            axis, start = int(rng.integers(1, 3)), int(rng.integers(4))
            line = case("slice", h, attrs=(axis, start, start + 1, 1))
            turned = case("permute", h, attrs=((0, 2, 1),))
            h = [
                case("mul", h, line),
                case("mul", h, case("reshape", line, attrs=((-1, 4, 1),))),
                case("add", turned, x),
                case("reshape", case("reshape", turned, attrs=((-1, 2),)), attrs=((-1, 4, 4),)),
                case("concat", line, case("slice", turned, attrs=(axis, 1, 4, 1)), attrs=(axis,)),
                case("expand", line, x, attrs=((-1, 4, 4), 1)),
                case("batch_matmul", turned, x, attrs=((-1, 4, 4),)),
                case("mul", case("softmax", turned, attrs=(axis,)), x),
                case("dense", turned, floats(4, 4), None, attrs=((-1, 4, 4),)),
                case("take", turned, Constant(np.array([3, 0, 0, 1])), attrs=(axis,)),
                case("maximum", turned, case("cumsum", x, attrs=(axis,))),
                case("mul", case("detach", turned), h),
            ][rng.integers(12)]
        yield h


def products(rng):
    yield case("dense", floats(B, 4), floats(3, 4), floats(3), attrs=((-1, 3),))
    yield case("dense", floats(2, B, 5, 4), floats(3, 4), None, attrs=((2, -1, 5, 3),))
    yield case("dense", floats(4), floats(1, 4), floats(1), attrs=((1,),))
    for a, b, shape in [
        ((B, 4), (4, 2), (-1, 2)),
        ((2, B, 4), (4, 2), (2, -1, 2)),
        ((-2, 3, 4), (-2, 4, 2), (-1, 3, 2)),
        ((B, 1, 3, 4), (1, 5, 4, 2), (-1, 5, 3, 2)),
        ((1, 3, 4), (B, 4, 1), (-1, 3, 1)),
        ((B, 2, 2, 2, 3, 4), (B, 2, 1, 2, 4, 2), (-1, 2, 2, 2, 3, 2)),
    ]:
        yield case("batch_matmul", floats(*a), floats(*b), attrs=(shape,))
    for reverse, bias in ((False, True), (True, False)):
        for op, gates, states in (("lstm", 4, 2), ("gru", 3, 1)):
            first = [floats(B, 2) for _ in range(states)]
            biases = [floats(gates * 2) if bias else None for _ in range(2)]
            yield case(
                op,
                floats(3, B, 5),
                *first,
                floats(gates * 2, 5),
                floats(gates * 2, 2),
                *biases,
                attrs=(reverse,),
            )


def _sizes(rng, rank, low, high):
    return tuple(rng.integers(low, np.add(high, 1), rank).tolist())


def convolutions(rng):
    for rank in (1, 2, 3):
        for groups, ins, outs in ((1, 2, 3), (2, 2, 3), (3, 1, 1), (2, 1, 2)):
            kernel, stride, padding, dilation = (
                _sizes(rng, rank, *span) for span in ((1, 3), (1, 3), (0, 2), (1, 2))
            )
            x, bias = (
                floats(B, groups * ins, *_sizes(rng, rank, 5, 7)),
                floats(groups * outs) if outs > 1 else None,
            )
            yield case(
                "convolution",
                x,
                floats(groups * outs, ins, *kernel),
                bias,
                attrs=(stride, padding, dilation, groups),
            )
            extra = _sizes(rng, rank, 0, np.maximum(stride, dilation) - 1)
            weight = floats(groups * ins, outs, *kernel)
            yield case(
                "transposed_convolution", x, weight, bias, attrs=(stride, padding, extra, groups, dilation)
            )


def pools(rng):
    for rank in (1, 2, 3):
        for ceil_mode in (False, True):
            for plain in (False, True):
                kernel, stride = _sizes(rng, rank, 1, 4), _sizes(rng, rank, 1, 3)
                window, shape = (
                    (kernel, stride, _sizes(rng, rank, 0, np.array(kernel) // 2)),
                    (B, 2, *_sizes(rng, rank, 7, 9)),
                )
                dilation = _sizes(rng, rank, 1, 1 if plain else 2)
                yield case(
                    "max_pool", floats(*shape, of=[-2, -1, -1, 0]), attrs=(*window, dilation, ceil_mode)
                )
                yield case("avg_pool", floats(*shape), attrs=(*window, ceil_mode, plain))
        for size in ((1,) * rank, _sizes(rng, rank, 2, 6)):
            shape = _sizes(rng, rank, 3, 5)
            matrices = [Constant(_averages(*both)) for both in zip(size, shape, strict=True)]
            yield case("adaptive_avg_pool", floats(B, 2, *shape), *matrices, attrs=(size,))
        matrices = [Constant(np.eye(length).repeat(2, 0)) for length in shape]
        yield case("interpolate", floats(B, 2, *shape), *matrices, attrs=(None, 2.0, "nearest", None, False))
    yield case("max_pool", floats(B, 2, 9, of=[-inf, -inf, LOWEST, 1]), attrs=((2,), (2,), (0,), (1,), False))
    yield case("max_pool", floats(B, 2, 300), attrs=((300,), (300,), (0,), (1,), False))
    yield case("avg_pool", floats(B, 2, 300), attrs=((300,), (300,), (0,), False, True))


def _averages(out, size):
    rows, places = np.arange(out)[:, None], np.arange(size)
    inside = (places >= rows * size // out) & (places < -(-(rows + 1) * size // out))
    return inside / inside.sum(1, keepdims=True)


def norms(rng):
    def statistics():
        return replace(floats(3), buffer=True), replace(floats(3, of=[0.5, 2]), buffer=True)

    for rank in (1, 2, 3, 4):
        x, attrs = floats(B, 3, *_sizes(rng, rank - 1, 2, 3)), (1e-3, 0.3, rank)
        affine = (floats(3), floats(3)) if rank % 2 else (Constant(np.ones(3)), Constant(np.zeros(3)))
        yield case("batch_norm_frozen", x, *affine, *statistics(), attrs=attrs)
        shared = (*affine, *statistics())
        once = case("batch_norm", x, *shared, attrs=attrs, exports=False)
        yield once
        yield case("add", once, case("batch_norm", floats(*x.shape), *shared, attrs=attrs), exports=False)
    for shape, last in (((B, 5), 1), ((2, B, 5), 1), ((B, 2, 3, 4), 2)):
        yield case(
            "layer_norm",
            floats(*shape),
            floats(*shape[-last:]),
            floats(*shape[-last:]),
            attrs=(shape[-last:], 1e-3),
        )
    yield case("group_norm", floats(B, 6, 2, 3), floats(6), floats(6), attrs=(2, 1e-3))
    yield case("group_norm", floats(B, 3, 5), None, None, attrs=(3, 1e-5))
    yield case("group_norm", floats(B, 6), floats(6), None, attrs=(1, 1e-5))
    shape = (2, B, 3)
    mask = replace(floats(7, abs(prod(shape)), of=[0, 2]), buffer=True)
    yield case("dropout", floats(*shape), mask, 0.0, attrs=(0.5, 1), exports=False)
    x, buffer = floats(B, 3), replace(floats(3), buffer=True)
    before = case("copy", buffer)
    stored = case("store", x, buffer, case("add", before, case("mean", x, attrs=((0,), False))))
    yield case("mul", case("add", stored, buffer), before, exports=False)


FAMILIES = {
    family.__name__: family
    for family in (elementwise, logic, reductions, layouts, views, products, convolutions, pools, norms)
}
