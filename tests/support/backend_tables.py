"""Runs in a worker: what a backend's tables hold, and what their rules compute."""

from pkgutil import resolve_name

import numpy as np
import op_cases

from stepmark.backends.exporter import EXPORT_BATCH
from stepmark.backends.session import runtime
from stepmark.suite.graph.nodes import Graph
from stepmark.suite.programs import Program
from stepmark.suite.rendering import render


def keys(table):
    return sorted(resolve_name(f"stepmark.backends.{table}"))


def apply(setup, op, constants, attrs, x):
    node = Graph().input("x", x.shape[1:], batched=True).apply(op, *constants, attrs=attrs)
    return runtime(setup).evaluator(Program({"y": node}), {})(x)["y"]


def _drawn(cases, seed, batch):
    """The cases' program, its inputs, and the names of those that have a gradient and that are buffers."""
    (program, inputs), rng = op_cases.build(cases), np.random.default_rng(seed)
    arrays = {name: inputs[name].draw(rng, batch) for name in program.inputs}
    buffers = [name for name in arrays if inputs[name].buffer]
    return program, arrays, [n for n in arrays if arrays[n].dtype.kind == "f" and n not in buffers], buffers


def _upstream(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _labelled(program, outputs, gradients, buffers):
    cases = {name: label for label, y in program.outputs.items() for name in Program({"y": y}).inputs}
    return {
        **dict(zip(program.outputs, outputs, strict=True)),
        **{f"the gradient of {name} in {cases[name]}": value for name, value in gradients.items()},
        **{f"the buffer {name} after {cases[name]}": value for name, value in buffers.items()},
    }


def pytorch_results(cases, seed, batch):
    """Outputs, gradients and buffers, in float64."""
    import torch

    from stepmark.backends.pytorch.ops import target

    program, arrays, trained, buffers = _drawn(cases, seed, batch)
    tensors = {
        name: torch.tensor(
            x, dtype=torch.float64 if x.dtype.kind == "f" else None, requires_grad=name in trained
        )
        for name, x in arrays.items()
    }
    outputs = render(program, target("cpu", torch.float64))(*tensors.values())
    for y in outputs:
        if y.requires_grad:
            y.backward(torch.tensor(_upstream(y.shape)).double())
    gradients = {name: tensors[name].grad for name in trained}
    return _labelled(
        program,
        [y.detach().numpy() for y in outputs],
        {
            name: np.zeros(arrays[name].shape) if found is None else found.numpy()
            for name, found in gradients.items()
        },
        {name: tensors[name].numpy() for name in buffers},
    )


def mindspore_results(setup, cases, seed, batch, compiled):
    import mindspore as ms

    from stepmark.backends.mindspore.ops import target, to_numpy

    runtime(setup)
    program, arrays, trained, buffers = _drawn(cases, seed, batch)

    def parameters():
        return {name: ms.Parameter(ms.Tensor(x.copy()), name, name in trained) for name, x in arrays.items()}

    function, tensors = render(program, target()), parameters()
    inputs, dry_run = tuple(tensors.values()), function(*parameters().values())
    upstream = tuple(
        (i, ms.Tensor(_upstream(y.shape))) for i, y in enumerate(dry_run) if y.dtype == ms.float32
    )

    def loss():
        outputs, total = function(*inputs), ms.Tensor(0.0)
        for i, weights in upstream:
            total = total + (outputs[i] * weights).sum()
        return total, outputs

    differentiate = ms.value_and_grad(loss, None, [tensors[name] for name in trained], has_aux=True)

    def step():
        return differentiate()

    (_, outputs), gradients = (ms.jit(step) if compiled else step)()
    return _labelled(
        program,
        map(to_numpy, outputs),
        dict(zip(trained, map(to_numpy, gradients), strict=True)),
        {name: to_numpy(tensors[name]) for name in buffers},
    )


def export(setup, cases, seed, batch, path):
    """Returns the stand-ins, and inputs at another batch size. In the file, all of them but x are weights."""
    program, arrays, _, _ = _drawn(cases, seed, EXPORT_BATCH)
    stand_ins = runtime(setup).export(program, arrays, arrays["x"], path)
    return stand_ins, _drawn(cases, seed, batch)[1]
