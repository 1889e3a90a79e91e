"""Walks an exported graph. What depends on x or a weight becomes layers, and the rest constants."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from stepmark.backends.capture import arithmetic, indexing, nn_layers
from stepmark.backends.capture.arithmetic import Lowering
from stepmark.backends.capture.layer_writer import (
    BatchMultiple,
    LayerWriter,
    Traced,
    Untranslatable,
    constant,
)
from stepmark.backends.user_code.importing import is_ours
from stepmark.backends.user_module.float64 import in_float64
from stepmark.suite.spec.captured import Calls, CapturedLayer, DataType, Weight
from stepmark.suite.spec.network import INPUT

LOWERINGS = arithmetic.LOWERINGS | indexing.LOWERINGS | nn_layers.LOWERINGS
REFUSED = "refused"  # the type of a layer that stands for an op with no lowering; its attribute says why
# Constants are computed at two batch sizes, which shows whether they depend on it.
_BATCHES = (2, 3)
_TORCH = f"{Path(torch.__file__).parent}/"


def lowering(op: Any) -> Lowering | None:
    """Tables go by an ATen op's name, with or without its overload."""
    name = str(op).removeprefix("aten.")
    return LOWERINGS.get(name) or LOWERINGS.get(name.partition(".")[0])


def user_place(frames: list[tuple[str, Any]]) -> str:
    """The last file and line that is neither PyTorch's nor ours."""
    own = [frame for frame in frames if not frame[0].startswith((_TORCH, "<")) and not is_ours(frame[0])]
    return ":".join(map(str, own[-1])) if own else ""


@dataclass(frozen=True)
class _Known:
    values: tuple[Any, ...]  # at each of _BATCHES


def _size(size: Any) -> int:
    """-k for k times the batch size."""
    if isinstance(size, int) or size.node.expr.is_number:
        return int(size)
    if not size.node.has_hint():
        raise Untranslatable("with a size that depends on the data")
    factor, symbol = size.node.expr.as_coeff_Mul()
    if not (symbol.is_Symbol and factor.is_Integer):
        raise Untranslatable("with a size that is no multiple of the batch size")
    return -int(factor)


def _described(fake: Tensor, source: Any = None) -> Traced:
    if fake.is_complex():
        raise Untranslatable("on complex numbers")
    data_type: DataType = (
        "float" if fake.is_floating_point() else "bool" if fake.dtype == torch.bool else "int"
    )
    return Traced(source, tuple(map(_size, fake.shape)), data_type)


def _at_batch(value: Any, batch: int) -> Any:
    """Sizes, and zeros in the place of a tensor."""
    if isinstance(value, Tensor):
        return torch.zeros((), dtype=value.dtype).expand([_at_batch(size, batch) for size in value.shape])
    if isinstance(value, int):
        return value
    return int(value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, batch)))


def _reads_only_shapes(node: Node) -> bool:
    name = str(node.target)
    return name.startswith(("aten.sym_size", "aten.sym_numel", "aten.new_")) or "_like." in name


class Translation:
    """`weights` go by their names in the exported program, and `prefix` is its path to the module."""

    def __init__(self, program: ExportedProgram, weights: Mapping[str, Weight], prefix: str) -> None:
        nodes, signature = {node.name: node for node in program.graph.nodes}, program.graph_signature
        (x,), (y,) = signature.user_inputs, signature.user_outputs
        self._prefix = prefix
        self._values: dict[Node, Any] = {nodes[x]: _described(nodes[x].meta["val"], INPUT)}
        self._writer = writer = LayerWriter(self._values[nodes[x]])
        changes = signature.buffers_to_mutate | signature.parameters_to_mutate
        changed = {target: nodes[name] for name, target in changes.items()}
        stores = []
        for spec in signature.input_specs:
            node, weight, new = nodes[spec.arg.name], weights.get(spec.target), changed.get(spec.target)
            if new and not (weight and spec.kind == InputKind.BUFFER):
                name = spec.target.removeprefix(prefix)
                self._values[node] = self._refused(
                    node, f"changing {name}, which is no saved buffer of floats"
                )
            elif weight:
                self._values[node] = buffer = _described(node.meta["val"], weight)
                # Batch norm changes its own buffers.
                if new and "batch_norm" not in str(new.args[0]):
                    self._values[node] = writer.write("copy", buffer)
                    stores.append((buffer, new))
            elif spec.kind != InputKind.USER_INPUT:
                held = program.state_dict.get(spec.target, program.constants.get(spec.target))
                self._values[node] = _Known((held.detach(),) * len(_BATCHES))
        for node in program.graph.nodes:
            if node.op == "call_function" and "assert" not in str(node.target):
                self._values[node] = self._translated(node)
        writer.calls, output = (), self._operand(nodes[y])
        for buffer, new in stores:
            output = writer.write("store", output, buffer, writer.expand(self._operand(new), buffer.shape))
        self.output = output if output.source in writer.layers else writer.write("copy", output)

    @property
    def layers(self) -> list[CapturedLayer]:
        """Those that the output depends on."""
        needed = {self.output.source}
        for layer in reversed(self._writer.layers.values()):
            if layer.name in needed:
                needed.update(layer.inputs)
        return [layer for layer in self._writer.layers.values() if layer.name in needed]

    def _calls(self, node: Node) -> Calls:
        stack = node.meta.get("nn_module_stack") or {}
        return tuple(
            (path.removeprefix(self._prefix), int(key.partition("@")[2] or 0))
            for key, (path, _) in stack.items()
            if path.startswith(self._prefix)
        )

    def _translated(self, node: Node) -> Any:
        self._writer.calls = self._calls(node)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        try:
            known = all(isinstance(self._values.get(each), _Known) for each in node.all_input_nodes)
            if not is_random and (known or _reads_only_shapes(node)):
                return _Known(tuple(self._computed(node, number) for number in range(len(_BATCHES))))
            if node.target is operator.getitem:
                return self._item(node)
            if not (lower := lowering(node.target)):
                raise Untranslatable
            if any(self._is_shapeless(each) for each in node.all_input_nodes):
                return self._refused(node, None)
            self._writer.result = _described(tree_leaves(node.meta["val"])[0])
            return lower(self._writer, *self._arguments(node))
        except Untranslatable as error:
            name = str(getattr(node.target, "_overloadpacket", getattr(node.target, "__name__", node.target)))
            return self._refused(node, f"{name} {error}".strip())

    def _is_shapeless(self, node: Node) -> bool:
        """Whether it stands for a refused op, and has not even its shape."""
        held, fake = self._values[node], node.meta.get("val")
        return isinstance(held, Traced) and not (isinstance(fake, Tensor) and held.rank == fake.ndim)

    def _item(self, node: Node) -> Traced:
        results, number = self._values[node.args[0]], node.args[1]
        if isinstance(results, Traced):  # a refused op's
            return self._refused(node, None)
        if number >= len(results) or results[number] is None:
            return self._refused(node, f"result {number + 1} of {node.args[0].target._overloadpacket}")
        return results[number]

    def _computed(self, node: Node, number: int) -> Any:
        def value(given: Node) -> Any:
            held = self._values.get(given)
            return (
                held.values[number]
                if isinstance(held, _Known)
                else _at_batch(given.meta["val"], _BATCHES[number])
            )

        with in_float64():
            found = node.target(*map_arg(node.args, value), **map_arg(node.kwargs, value))
        return torch.zeros_like(found) if "empty" in str(node.target) else found

    def _arguments(self, node: Node) -> list[Any]:
        given = [
            node.args[number] if number < len(node.args) else node.kwargs.get(each.name, each.default_value)
            for number, each in enumerate(node.target._schema.arguments)
        ]
        return list(map_arg(given, self._operand))

    def _operand(self, node: Node) -> Any:
        if not isinstance(held := self._values[node], _Known):
            return held
        one, other = held.values
        if not isinstance(one, Tensor):
            factor = _size(node.meta["val"]) if isinstance(one, int) and one != other else None
            if one != other and not factor:
                raise Untranslatable("with a number that depends on the batch size")
            return BatchMultiple(-factor) if factor else one
        value, arrays = _described(node.meta["val"]), [each.numpy() for each in held.values]
        row = arrays[0][tuple(slice(1 if size < 0 else None) for size in value.shape)]
        if all(
            np.array_equal(np.broadcast_to(row, each.shape), each, value.data_type == "float")
            for each in arrays
        ):
            return replace(constant(row, value.data_type), shape=value.shape)
        counts = all(
            np.array_equal(each.ravel(), range(batch)) for each, batch in zip(arrays, _BATCHES, strict=True)
        )
        return replace(value, counts_rows=counts and value.shape[0] == -1)

    def _refused(self, node: Node, reason: str | None) -> Traced:
        """Translating goes on, so that all such ops can be listed, and those that nothing needs left out."""
        held = tree_leaves([self._values.get(each) for each in node.all_input_nodes])
        inputs = [value for value in held if isinstance(value, Traced) and isinstance(value.source, str)]
        place = user_place(re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or ""))
        where = place or (self._writer.calls[-1][0] if self._writer.calls else "the module")
        try:
            result = (
                _described(node.meta["val"]) if isinstance(node.meta.get("val"), Tensor) else constant(0.0)
            )
        except Untranslatable:
            result = constant(0.0)
        shape = result.shape if sum(size < 0 for size in result.shape) < 2 else ()
        attrs = (reason and f"{where}: {reason}",)
        return self._writer.write(REFUSED, *inputs, attrs=attrs, shape=shape, data_type=result.data_type)
