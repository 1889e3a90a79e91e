"""Captures a user's module with torch.export, in training and in evaluation mode, with a free batch axis."""

import hashlib
import inspect
import json
import keyword
import pickle
import random
import traceback
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from stepmark.backends.capture import naming
from stepmark.backends.capture.decompositions import DECOMPOSITIONS, instance_norm
from stepmark.backends.capture.translation import REFUSED, Translation, lowering, user_place
from stepmark.backends.user_code.importing import blaming_user, import_from, imported, own_modules
from stepmark.backends.user_module.building import build, copy_into, output_of, weight_tensors
from stepmark.suite.errors import InputError
from stepmark.suite.spec.captured import CapturedLayer, CapturedNetwork, ModuleSource, Weight

_PREFIX = "module."
_CAUSAL_CHECK = "torch.nn.modules.transformer._detect_is_causal_mask"
# Large enough not to be taken for a constant, and unlike the usual sizes of other axes.
_BATCH = 5
_USUAL_BATCHES = (*range(2, 66), *(2**power for power in range(7, 13)))


class _OneOutput(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        before = dict(self.module.named_buffers(remove_duplicate=False))
        y = output_of(self.module, x.clone())
        # torch.export sees a buffer that is changed in place, and misses one that is replaced.
        for name, buffer in before.items():
            if (after := self.module.get_buffer(name)) is not buffer:
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, buffer.copy_(after.detach()))
        return y


def _length(value: Any) -> int:
    return value.shape[0] if isinstance(value, Tensor) else len(value)


def _exported(module: nn.Module, x: Tensor) -> ExportedProgram:
    code = (getattr(inspect.unwrap(each.forward), "__globals__", {}) for each in module.modules())
    try:
        with ExitStack() as stack:
            # torch.nn's transformers read a mask's values only to choose a kernel. The mask applies anyway.
            stack.enter_context(
                patch(_CAUSAL_CHECK, lambda mask, is_causal=None, size=None: is_causal is True)
            )
            # Python's own `len` must give a plain number, which would fix the batch size.
            for names in code:
                if "len" not in names and names is not globals():
                    names["len"] = _length
                    stack.callback(names.pop, "len")
            return torch.export.export(
                _OneOutput(module), (x,), dynamic_shapes=({0: Dim.AUTO},), strict=False
            )
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = user_place([(frame.filename, frame.lineno) for frame in frames]) or "the module"
        if isinstance(error, GuardOnDataDependentSymNode):
            raise InputError(
                f"{place}: what the module does here depends on the data's values, which can't be captured; "
                "use tensor operations such as torch.where in place of `if`, `while` or `.item()`"
            ) from None
        raise InputError(
            f"{place}: torch.export can't capture this: {str(error).strip().splitlines()[0]}"
        ) from None


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    graph = program.graph
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.instance_norm.default:
            node.target = instance_norm  # it changes buffers, which a decomposition may not
        # Decomposing forgets torch.no_grad().
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            for result in list(node.users):
                with graph.inserting_after(result):
                    detached = graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(detached, lambda user, detached=detached: user is not detached)
    program.graph_module.recompile()
    table = torch.export.default_decompositions()
    for op in [op for op in table.keys() if lowering(op)]:  # noqa: SIM118
        del table[op]
    table.update(DECOMPOSITIONS)
    return program.run_decompositions(table)


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _takes_any_batch(program: ExportedProgram) -> bool:
    """The graph holds only where the conditions do that were met while it was traced."""
    (x,) = (node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    if isinstance(batch := x.meta["val"].shape[0], int) or not batch.node.expr.is_Symbol:
        return False
    conditions = [guard.expr for guard in batch.node.shape_env.guards]
    return all(each.subs(batch.node.expr, size) for each in conditions for size in _USUAL_BATCHES)


def _layers(module: nn.Module, x: Tensor, weights: Mapping[str, Weight]) -> list[CapturedLayer]:
    mode = "training" if module.training else "evaluation"
    draws = _python_generators()
    with blaming_user(f"running in {mode} mode on an input of the shape {list(x.shape)}"), torch.no_grad():
        output_of(module, x.clone())
    if _python_generators() != draws:
        raise InputError(
            f"in {mode} mode, it draws from Python's or NumPy's generator, and a capture would keep one draw "
            "for ever; use dropout or Tensor.bernoulli_"
        )
    program = _exported(module, x)
    if not _takes_any_batch(program):
        raise InputError(
            f"in {mode} mode, its code depends on the batch size, as a loop over the rows, `int(x.shape[0])` "
            "or an `if` on it does; write it for any batch size"
        )
    by_tensor = {id(tensor): weights[name] for name, tensor in weight_tensors(module).items()}
    held = module.state_dict(prefix=_PREFIX, keep_vars=True)
    found = {name: by_tensor[id(tensor)] for name, tensor in held.items() if id(tensor) in by_tensor}
    translation = Translation(_decomposed(program), found, _PREFIX)
    layers, output = translation.layers, translation.output
    if not any(layer.type == REFUSED for layer in layers):
        if output.shape[:1] != (-1,) or output.data_type != "float":
            raise InputError(f"in {mode} mode, its output must hold floats, with the batch as its first axis")
        if not any("x" in layer.operands[: 1 if layer.type == "expand" else None] for layer in layers):
            raise InputError(f"in {mode} mode, its output does not depend on its input")
    return layers


def _digest(source: ModuleSource, module: nn.Module, layers: list[CapturedLayer]) -> str:
    """An object has no file, and its pickle varies, so what it computes stands for its code."""
    parts: list[Any] = [source.target.rpartition(":")[2], json.dumps(source.args, sort_keys=True)]
    if source.pickled:
        for layer in layers:
            parts += [
                layer.type,
                layer.attrs,
                layer.p,
                *(getattr(each, "values", each) for each in layer.operands),
            ]
    else:
        home, _ = imported(source.target, source.folder)
        files = {Path(home.__file__ or ""), *own_modules(home.__name__.partition(".")[0]).values()}
        parts += sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in files if path.is_file())
    if source.pickled or source.weights:
        parts += [tensor.detach().contiguous().numpy() for tensor in weight_tensors(module).values()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode())
    return digest.hexdigest()


def capture(source: ModuleSource) -> CapturedNetwork:
    """Raises InputError, with every op that can't be translated, or the user's own traceback."""
    import_from()  # the digest must cover no file that only another spec imported
    module, x = (
        build(source),
        torch.tensor(source.example[[row % len(source.example) for row in range(_BATCH)]]),
    )
    tensors = weight_tensors(module)
    for name in module.state_dict():
        if word := next(filter(keyword.iskeyword, name.split(".")), None):
            raise InputError(f"{name}: torch.export can't take a name such as {word!r}, a keyword; rename it")
    weights = {name: Weight(name, tuple(t.shape), t.requires_grad) for name, t in tensors.items()}
    buffers = {
        name: tensor.clone()
        for name, tensor in module.state_dict().items()
        if isinstance(tensor, Tensor) and not (name in weights and weights[name].trained)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        training, evaluation = (_layers(module.train(mode), x, weights) for mode in (True, False))
    copy_into(module, buffers)
    refusals = {layer.attrs[0]: None for layer in (*training, *evaluation) if layer.type == REFUSED}
    if refusals:
        raise InputError("uses what stepmark can't translate:" + "".join(f"\n  {r}" for r in refusals if r))
    if changing := [layer for layer in evaluation if layer.type in ("store", "batch_norm", "dropout")]:
        path = changing[0].calls[-1][0] if changing[0].calls else "the module"
        does = "draws random numbers" if changing[0].type == "dropout" else "changes a buffer"
        raise InputError(f"{path} {does} in evaluation mode, so no prediction could be checked or exported")
    reached = naming.reached_by_gradient(training)
    weights = {
        name: replace(each, trained=each.trained and name in reached) for name, each in weights.items()
    }
    modules = naming.submodules(module)
    return CapturedNetwork(
        naming.named(training, modules, weights),
        source=source,
        evaluation=naming.named(evaluation, modules, weights),
        weights=tuple(weights.values()),
        submodules=modules,
        digest=_digest(source, module, training + evaluation),
    )
