"""Runs in a worker: every captured op, through PyTorch's exporter and ONNX Runtime."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn import functional

from stepmark.backends.session import runtime
from stepmark.suite.graph.nodes import Constant, Graph
from stepmark.suite.programs import Program

ROW = (4, 6, 10)


class Cases:
    def __init__(self):
        self.graph, self.random = Graph(), np.random.default_rng(0)
        self.x = self.graph.input("x", ROW, batched=True)
        self.outputs, self.weights = {}, {}
        line, volume = (self.op("reshape", self.x, attrs=((-1, 4, *sizes),)) for sizes in ((60,), (3, 4, 5)))
        self.by_rank = {(60,): line, (6, 10): self.x, (3, 4, 5): volume}

    def op(self, name, *operands, attrs=()):
        return self.graph.shaped(name, operands, attrs, ())

    def add(self, name, *operands, attrs=()):
        node = self.outputs[f"{name} {len(self.outputs)} {attrs}"] = self.op(name, *operands, attrs=attrs)
        return node

    def weight(self, *shape, name=None):
        name = name or f"weight.{len(self.weights)}"
        self.weights[name] = np.asarray(self.random.normal(0, 0.4, shape), np.float32)
        return self.graph.input(name, shape)

    def constant(self, values):
        return self.graph.constant(Constant(np.asarray(values)))


def elementwise(c):
    x, wide, small = c.x, c.op("mul", c.x, 3.0), c.op("mul", c.x, 1e-6)
    for name in ("erf", "atan", "floor", "sign", "gelu_tanh", "hardswish", "hardsigmoid", "detach", "copy"):
        c.add(name, wide)
    for operand in (wide, small):
        c.add("expm1", operand)
        c.add("log1p", c.op("abs", operand))
    c.add("rsqrt", c.op("abs", x))
    c.add("hardtanh", wide, attrs=(0.0, 6.0))
    whole, other = c.add("cast", wide, attrs=("int",)), c.weight(10)
    for bounds in ((None, 0.5), (-0.5, None), (0.5, -0.5)):
        c.add("clamp", x, attrs=bounds)
    c.add("clamp", whole, attrs=(0, 2))
    for name in ("maximum", "minimum", "equal", "greater", "greater_equal"):
        c.add(name, x, other)
        c.add(name, whole, c.constant(1))
    yes, no = c.op("greater", x, other), c.add("cast", whole, attrs=("bool",))
    for name in ("logical_and", "logical_or", "equal"):
        c.add(name, yes, no)
    for pair in ((x, other), (whole, c.constant(1)), (no, c.add("logical_not", no))):
        c.add("where", yes, *pair)
    c.add("cast", yes, attrs=("float",))
    c.add("pow", c.op("abs", x), other)
    c.add("store", x, c.weight(), c.op("mean", x, attrs=((0, 1, 2, 3), False)))
    for name in ("a.b", "a_b", "function", "0.é", "add_1"):
        x = c.op("add", x, c.weight(10, name=name))
    c.add("copy", x)


def shapes(c):
    x, whole = c.x, c.op("cast", c.op("mul", c.x, 3.0), attrs=("int",))
    truths = c.op("cast", whole, attrs=("bool",))
    for name, attrs in product(("sum", "mean", "amax"), (((1, 3), True), ((0,), False))):
        c.add(name, x, attrs=attrs)
    for name in ("argmax", "cumsum", "softmax", "log_softmax"):
        c.add(name, x, attrs=(2,))
    c.add("argmax", whole, attrs=(1,))
    c.add("cumsum", whole, attrs=(1,))
    c.add("amax", whole, attrs=((1,), False))
    c.add("sum", whole, attrs=((1,), False))
    for operand, value in ((x, -1.5), (whole, 2), (truths, True)):
        c.add("permute", operand, attrs=((2, 0, 3, 1),))
        c.add("slice", operand, attrs=(3, 1, 9, 3))
        c.add("concat", operand, operand, attrs=(0,))
        c.add("pad", operand, attrs=(((0, 0), (1, 0), (0, 0), (2, 3)), value))
        for indices in (2, [-1, 0], [[1, 2], [3, 3]]):
            c.add("take", operand, c.constant(indices), attrs=(2,))
    c.add("pad", x, attrs=(((0, 0), (0, 0), (-1, 2), (0, -3)), 0.0))
    c.add("expand", c.weight(1, 1, 5), x, attrs=((2, -1, 5), 3))
    c.add("expand", c.weight(1, 5), None, attrs=((2, 5), 1))
    best = c.op("argmax", x, attrs=(3,))
    c.add("take_along", x, c.op("reshape", best, attrs=((-1, 4, 6, 1),)), attrs=(3,))
    c.add("take", c.weight(3, 10), best, attrs=(1,))
    c.add("embedding", best, c.weight(10, 3), attrs=(0,))
    c.add("dense", x, c.weight(3, 10), c.weight(3), attrs=((-1, 4, 6, 3),))
    c.add("batch_matmul", x, c.op("permute", x, attrs=((0, 1, 3, 2),)), attrs=((-1, 4, 6, 6),))


def windows(c):
    for sizes, x in c.by_rank.items():
        one, two, three, zero = ((number,) * len(sizes) for number in (1, 2, 3, 0))
        c.add("convolution", x, c.weight(6, 2, *two), None, attrs=(two, one, two, 2))
        c.add("transposed_convolution", x, c.weight(4, 3, *two), c.weight(6), attrs=(two, one, one, 2, two))
        c.add("transposed_convolution", x, c.weight(4, 3, *two), None, attrs=(one, zero, one, 1, two))
        c.add("group_norm", x, c.weight(4), c.weight(4), attrs=(2, 1e-5))
        c.add("group_norm", x, None, None, attrs=(4, 0.1))
        c.add("max_pool", x, attrs=(three, two, one, one, False))
        c.add("max_pool", x, attrs=(two, three, one, two, True))
        c.add("avg_pool", x, attrs=(three, two, one, False, False))
        for window in ((three, two, one), (two, three, one)):
            c.add("max_pool", x, attrs=(*window, one, True))
            for counts_padding in (False, True):
                c.add("avg_pool", x, attrs=(*window, True, counts_padding))
        # ONNX Runtime merges a padding of zeros into the pool after it.
        for name, settings in (("max_pool", (one, False)), ("avg_pool", (False, False))):
            padded = c.op("pad", x, attrs=(((0, 0), (0, 0), *[(1, 1)] * len(sizes)), 0.0))
            c.add(name, padded, attrs=(two, two, zero, *settings))


def resizing(c):
    def matrices(sizes, resize):
        """Resizing a unit step along one axis gives a column of that axis's matrix."""
        for axis, size in enumerate(sizes):
            shape = [size, 1, *(size if each == axis else 1 for each in range(len(sizes)))]
            resized = resize(torch.eye(size).double().reshape(shape).expand(size, 1, *sizes))
            yield c.constant(resized.movedim(2 + axis, 1).flatten(2)[:, :, 0].T.numpy())

    for (sizes, x), linear in zip(c.by_rank.items(), ("linear", "bilinear", "trilinear"), strict=True):
        rank = len(sizes)
        for size in ((1,) * rank, (7,) * rank, {1: (20,), 2: (3, 5), 3: (1, 2, 5)}[rank]):
            pool = getattr(functional, f"adaptive_avg_pool{rank}d")
            c.add("adaptive_avg_pool", x, *matrices(sizes, lambda t, p=pool, s=size: p(t, s)), attrs=(size,))
        modes = [("nearest", None, False), (linear, False, False), (linear, True, False)]
        if rank == 2:
            modes += [("nearest-exact", None, False), ("bicubic", False, False), (linear, False, True)]
        targets = [(None, (2.0,) * rank), (None, (1.7,) * rank), ((4,) * rank, None)]
        for target, mode in product(targets, modes):
            a = (*target, *mode)
            found = matrices(sizes, lambda t, a=a: functional.interpolate(t, *a[:4], antialias=a[4]))
            c.add("interpolate", x, *found, attrs=a)


def recurrent(c):
    x = c.op("permute", c.op("reshape", c.x, attrs=((-1, 24, 10),)), attrs=((1, 0, 2),))
    states = [c.op("expand", c.weight(1, 5), c.x, attrs=((-1, 5), 1)) for _ in range(2)]
    for (name, gates), reverse in product((("lstm", 4), ("gru", 3)), (False, True)):
        biases = [None if reverse else c.weight(5 * gates) for _ in range(2)]
        weights = (c.weight(5 * gates, 10), c.weight(5 * gates, 5), *biases)
        c.add(name, x, *states[: gates - 2], *weights, attrs=(reverse,))


def disagreements(setup, path):
    """The ops that were tried, and the cases in which the file differs at another batch size than its own."""
    cases = Cases()
    for family in (elementwise, shapes, windows, resizing, recurrent):
        family(cases)
    program, x = Program(cases.outputs), cases.random.standard_normal((5, *ROW), np.float32)
    runtime(setup).export(program, cases.weights, x[:3], path)
    onnx.checker.check_model(path, full_check=True)
    session, wrong = onnxruntime.InferenceSession(path), []
    for rows in (x[:1], x):
        wanted = runtime(setup).evaluator(program, cases.weights)(rows)
        wrong += [
            name
            for (name, right), found in zip(wanted.items(), session.run(None, {"x": rows}), strict=True)
            if (found.shape, found.dtype) != (right.shape, right.dtype)
            or not np.allclose(found, right, rtol=0, atol=1e-5 * np.abs(right).max())
        ]
    return {node.op for node in program.nodes}, wrong
