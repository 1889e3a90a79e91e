"""A captured network as calls of submodules within each other, and the methods that those calls need."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, cast

from stepmark.backends.port.native_layers import NativeLayer, native_layer
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import Calls, CapturedLayer, CapturedNetwork, DataType, Operand
from stepmark.suite.spec.network import INPUT


@dataclass(eq=False)
class Call:
    path: str
    number: int  # which call of this submodule it is, in its mode
    steps: list[
        CapturedLayer | Call
    ]  # a layer's `calls` are empty, or name the mindspore.nn layer that it is
    inputs: list[str]
    outputs: list[str]
    types: Mapping[str, DataType]  # of every value in its mode

    @property
    def joins_inputs(self) -> bool:
        """It only concatenates its inputs, so it can take any number of them as one argument."""
        first, *rest = self.steps
        if not (isinstance(first, CapturedLayer) and first.type == "concat" and self.path):
            return False
        return list(first.operands) == self.inputs and not any(
            {*step.inputs} & {*self.inputs} for step in rest
        )


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    call: Call
    evaluation: Call | None  # where that runs other code
    only_trains: bool  # in evaluation mode it gives its input back


def is_within(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.") if outer else bool(path)


def owner(weight_name: str) -> str:
    return weight_name.removeprefix("self.").rpartition(".")[0]


def _nested(layer: CapturedLayer, network: CapturedNetwork) -> CapturedLayer:
    """Keeps the calls that a cell can reach through its own attributes. Others' code is written in place."""
    kept: Calls = ()
    for call in layer.calls:
        if is_within(call[0], kept[-1][0] if kept else ""):
            kept += (call,)
    if layer.type == "expand" and kept and network.submodules[kept[-1][0]].torch_class == "Embedding":
        kept = kept[:-1]  # the caller's constant indices get their batch axis where they are first used
    if layer.type == "dense" and len(owners := {owner(weight.name) for weight in layer.weights}) == 1:
        # Attention reads the weights of its last Linear layer without calling it.
        (path,), caller = owners, kept[-1][0] if kept else ""
        if is_within(path, caller) and network.submodules[caller].torch_class == "MultiheadAttention":
            kept += ((path, 0),)
    return replace(layer, calls=kept)


class CallTree:
    def __init__(self, network: CapturedNetwork) -> None:
        self.network = network
        self._modes = [
            [_nested(cast(CapturedLayer, layer), network) for layer in layers]
            for layers in (network.layers, network.evaluation)
        ]
        self.natives = dict(self._natives())
        self._calls: dict[tuple[str, int], list[Call | None]] = defaultdict(lambda: [None, None])
        self._passes_through: set[Call] = set()
        self._methods: dict[str, dict[Hashable, Method]] = defaultdict(dict)
        self._method_of: dict[Call, Method] = {}
        self.roots = [self._root(mode) for mode in range(2)]
        for call in [call for pair in self._calls.values() for call in pair if call]:
            self.method(call)

    def methods(self, path: str) -> list[Method]:
        return list(self._methods[path].values())

    @property
    def paths(self) -> set[str]:
        """Of the submodules that compute something."""
        return {*self.natives, *(path for path, _ in self._calls)}

    def _natives(self) -> Iterator[tuple[str, NativeLayer]]:
        """The torch.nn layers whose every call is one and the same op."""
        found: dict[str, list[tuple[int, int, CapturedLayer]]] = defaultdict(list)
        readers = defaultdict(set)
        for mode, layers in enumerate(self._modes):
            for layer in layers:
                for path, number in layer.calls:
                    found[path].append((mode, number, layer))
                for weight in layer.weights:
                    readers[weight].add(layer.calls[-1][0] if layer.calls else "")
        for path, uses in found.items():
            torch_class, first = self.network.submodules[path].torch_class, uses[0][2]
            if not torch_class or len({use[:2] for use in uses}) < len(uses) or first.calls[-1][0] != path:
                continue
            if not (native := native_layer(first, torch_class)):
                continue
            # MindSpore gives a 1-D convolution's weight another shape, so it can't be shared.
            if native.code.startswith("nn.Conv1d") and any(len(readers[each]) > 1 for each in first.weights):
                continue
            if all(_is_same(native, first, layer, mode, torch_class) for mode, _, layer in uses):
                yield path, native

    def _root(self, mode: int) -> Call:
        layers, counts = self._modes[mode], Counter[str]()
        last_use = {name: index for index, layer in enumerate(layers) for name in layer.inputs}
        last_use[layers[-1].name] = len(layers)
        position = {layer.name: index for index, layer in enumerate(layers)}
        shapes = {layer.name: layer.shape for layer in layers} | {INPUT: (-1, *self.network.in_shape)}
        types = {layer.name: layer.data_type for layer in layers}
        types[INPUT] = "int" if self.network.takes_tokens else "float"

        def call(path: str, depth: int, inside: Sequence[CapturedLayer]) -> Call:
            steps: list[CapturedLayer | Call] = []
            for inner, run in groupby(inside, lambda layer: layer.calls[depth : depth + 1]):
                if inner and inner[0][0] not in self.natives:
                    steps.append(call(inner[0][0], depth + 1, list(run)))
                else:
                    steps += [replace(layer, calls=inner) for layer in run]
            own, end = {layer.name for layer in inside}, position[inside[-1].name]
            read = (each for layer in inside for each in layer.operands if isinstance(each, str))
            inputs = list(dict.fromkeys(name for name in read if name not in own)) if path else [INPUT]
            inputs.sort(key=lambda name: types[name] != "float")
            outputs = [layer.name for layer in inside if last_use.get(layer.name, 0) > end]
            made = self._calls[path, counts[path]][mode] = Call(
                path, counts[path], steps, inputs, outputs, types
            )
            counts[path] += 1
            if len(inputs) == len(outputs) == 1 and shapes[inputs[0]] == shapes[outputs[0]]:
                self._passes_through.add(made)
            return made

        return call("", 0, layers)

    def method(self, call: Call) -> Method:
        if call not in self._method_of:
            training, evaluation = self._calls[call.path, call.number]
            only_trains = evaluation is None and call in self._passes_through
            if not (training and evaluation) or _arity(training) != _arity(evaluation):
                training, evaluation = call, None
            elif self._outline(training, evaluating=True) == self._outline(evaluation):
                evaluation = None
            key = (self._outline(training), evaluation and self._outline(evaluation), only_trains)
            known = self._methods[call.path]
            name = f"construct{len(known) + 1}" if known else "construct"
            self._method_of[call] = known.setdefault(key, Method(name, training, evaluation, only_trains))
        return self._method_of[call]

    def is_idle_in_evaluation(self, call: Call) -> bool:
        """Whether its code, as it stands, gives its input back in evaluation mode."""
        return self._outline(call, evaluating=True)[-2:] == ((), (0,))

    def _outline(self, call: Call, evaluating: bool = False) -> tuple[Any, ...]:
        """Equal for calls with the same code. `evaluating` leaves out what evaluation mode skips."""
        numbers: dict[str, Hashable] = {name: number for number, name in enumerate(call.inputs)}
        lines: list[Hashable] = []

        def read(operand: Operand) -> Hashable:
            if isinstance(operand, Constant):
                return operand.shape, operand.values.dtype, operand.values.tobytes()
            return numbers[operand] if isinstance(operand, str) else repr(operand)

        for step in call.steps:
            line: tuple[Hashable, ...]
            if isinstance(step, Call):
                method, made = self.method(step), step.outputs
                idle, line = method.only_trains, (method, *map(read, step.inputs))
            elif step.calls:
                idle, made = step.type == "dropout", [step.name]
                line = (step.calls[0][0], read(step.operands[0]))
            else:
                idle, made = step.type == "dropout", [step.name]
                line = ((step.type, repr(step.attrs), step.p), *map(read, step.operands))
            if idle and evaluating:
                numbers[made[0]] = line[1]
            else:
                lines.append(line)
                numbers |= {name: (len(lines), index) for index, name in enumerate(made)}
        return len(call.inputs), tuple(lines), tuple(numbers[name] for name in call.outputs)


def _arity(call: Call) -> tuple[int, int, bool]:
    return len(call.inputs), len(call.outputs), call.joins_inputs


def _is_same(native: NativeLayer, first: CapturedLayer, layer: CapturedLayer, mode: int, name: str) -> bool:
    if mode and first.type == "batch_norm":  # the layer itself then turns to its running statistics
        return layer.type == "batch_norm_frozen" and layer.weights == first.weights
    return native_layer(layer, name) == native
