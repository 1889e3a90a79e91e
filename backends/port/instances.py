"""The source of one submodule: its attributes, and a method for each way in which it is called."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from mindspore import nn

from stepmark.backends.port import copied_functions
from stepmark.backends.port.call_tree import Call, CallTree, Method, is_within, owner
from stepmark.backends.port.native_layers import NativeLayer, native_layer
from stepmark.backends.port.native_lstm import lstm_layer, sequence_input, unpacking
from stepmark.backends.port.op_spelling import constant_code, expression
from stepmark.backends.port.text.identifiers import Namespace, Place, reach
from stepmark.backends.port.text.marked_settings import setting, size
from stepmark.backends.port.text.source_layout import INDENT
from stepmark.backends.port.text.statements import Statement, body, value
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import CapturedLayer, Operand, Weight

_USUAL_NAMES = {"float": "x", "int": "indices", "bool": "mask"}
_TABLE_NAMES = {"f": "constant", "i": "indices", "b": "mask"}
_AXIS_NAMES = {1: ["channels"], 2: ["rows", "columns"]}
_TELLING_OPS = {"mean": "mean", "sum": "total", "amax": "largest", "batch_matmul": "product"}
_PLAIN_LAYER = re.compile(r"conv|bn|norm|ln|fc|relu|act|drop|linear|dense|layer|block|item|.*pool|.*norm")


@cache
def global_names() -> set[str]:
    return {*copied_functions.global_names(), *dir(builtins), "self", "Model", "settle_numpy"}


@cache
def cell_attributes() -> set[str]:
    return {*dir(nn.SequentialCell()), "construct", *(f"construct{number}" for number in range(2, 100))}


class Instance:
    """Its children come first. `form` is how it is written: as a layer, a list, a sequence or a class."""

    def __init__(self, path: str, children: dict[str, Instance], tree: CallTree, values: Arrays) -> None:
        self.path, self.children, self._tree, self._values = path, children, tree, values
        self.submodule = tree.network.submodules[path]
        self.native = tree.natives.get(path) or self._layer_of_several_ops()
        self.keys: dict[str, str | int] = {}  # how each child is reached
        self.weights: dict[Place, Weight] = dict(self.native.weights) if self.native else {}
        self.tables: dict[Place, Array] = {}
        self.functional: dict[CapturedLayer | Call, Place] = {}  # ops that get a layer of their own
        self.attributes: dict[str, str] = {}  # the code of those that are no children
        self.scope = Namespace(cell_attributes())
        self._kept: dict[object, str] = {}
        self._is_numbered = set(children) <= set(map(str, range(4 * len(children) + 4)))
        self.form = self._form()
        if self.form == "sequence":
            self.keys = {name: index for index, name in enumerate(self.item_names()) if name in children}
            if not self._is_numbered:
                self.keys = {name: self.scope.take(name) for name in children}
        elif self.form == "list":
            self.keys = {name: int(name) for name in children}
        else:
            self.keys = {name: self.scope.take(name) for name in children}
        self.methods = list(map(self._method, tree.methods(path))) if self.form == "class" else []

    def _layer_of_several_ops(self) -> NativeLayer | None:
        methods = self._tree.methods(self.path) if self.path else []
        if self.submodule.torch_class == "LSTM":
            return lstm_layer(self.submodule.settings, methods)
        # In place, dropout is captured as a product with a mask.
        if self.submodule.torch_class == "Dropout" and all(method.only_trains for method in methods):
            steps = [step for method in methods for step in method.call.steps]
            draws = [step for step in steps if isinstance(step, CapturedLayer) and step.type == "dropout"]
            return native_layer(draws[0], "Dropout") if draws and len(draws) == len(methods) else None
        return None

    def item_names(self) -> list[str]:
        """With the numbered items that compute nothing, so that the others keep their numbers."""
        if self._is_numbered:
            return [str(number) for number in range(max(map(int, self.children)) + 1)]
        return list(self.children)

    def _form(self) -> str:
        methods = self._tree.methods(self.path)
        if self.native:
            return "layer"
        if not methods:
            return "list" if self._is_numbered else "class"
        chained = (
            self.submodule.torch_class == "Sequential" and len(methods) == 1 and self._chains(methods[0])
        )
        return "sequence" if chained else "class"

    def _chains(self, method: Method) -> bool:
        call, called = method.call, []
        latest = call.inputs
        for step in call.steps:
            if isinstance(step, Call):
                if step.inputs != latest or step.joins_inputs or self._tree.method(step).name != "construct":
                    return False
                latest, path = step.outputs, step.path
            elif step.calls and list(step.operands[:1]) == latest:
                latest, path = [step.name], step.calls[0][0]
            else:
                return False
            if len(latest) != 1:
                return False
            called.append(path)
        names = [name for name in self.item_names() if name in self.children]
        in_order = called == [self.children[name].path for name in names] and len(call.inputs) == 1
        in_both_modes = not method.evaluation and (
            not method.only_trains or self._tree.is_idle_in_evaluation(call)
        )
        return in_order and in_both_modes and call.outputs == latest

    def descendants(self) -> Iterator[tuple[Place, Instance]]:
        """Itself too."""
        yield (), self
        for name, child in self.children.items():
            for place, instance in child.descendants():
                yield (self.keys[name], *place), instance

    def _find(self, path: str) -> tuple[Place, Instance] | None:
        place: Place = ()
        instance = self
        for name in path.removeprefix(self.path).lstrip(".").split("."):
            if name not in instance.children:
                return None
            place, instance = (*place, instance.keys[name]), instance.children[name]
        return place, instance

    def _reach(self, path: str) -> Place:
        found = self._find(path)
        assert found, path
        return found[0]

    def _keep(self, name: str, code: str, identity: object = None) -> str:
        key = code if identity is None else identity
        if key not in self._kept:
            self._kept[key] = self.scope.take(name)
            self.attributes[self._kept[key]] = code
        return self._kept[key]

    def _weight(self, weight: Weight) -> str:
        path, name = owner(weight.name), weight.name.removeprefix("self.")
        if is_within(path, self.path) and (found := self._find(path)):
            for place, held in found[1].weights.items():
                if held == weight:
                    return reach((*found[0], *place))
        own = is_within(name, self.path)
        wish = name.removeprefix(self.path).lstrip(".") if own else name.rpartition(".")[2]
        values = self._values[weight.name]
        start = "zeros" if not values.any() else "ones" if (values == 1).all() else "normal"
        axes = _AXIS_NAMES.get(len(weight.shape)) or ["size"] * len(weight.shape)
        shape = "".join(f"{size(*axis)}, " for axis in zip(axes, weight.shape, strict=True))
        tensor = f"initializer({setting('init', start)}, ({shape}))"
        attribute = self._keep(
            wish, f"ms.Parameter({tensor}{'' if weight.trained else ', requires_grad=False'})", weight
        )
        self.weights[attribute,] = weight
        return f"self.{attribute}"

    def _constant(self, values: Array) -> str:
        code, stored = constant_code(values)
        identity = (values.shape, values.dtype, values.tobytes())
        name = "mask" if (values < -1e30).any() else _TABLE_NAMES[values.dtype.kind]
        attribute = self._keep(name, code, identity)
        if stored:
            self.tables[attribute,] = values.astype(np.float32) if values.dtype.kind == "f" else values
        return f"self.{attribute}"

    def _statement(self, step: CapturedLayer | Call, read: Callable[[Operand], str]) -> Statement:
        """Without its targets."""
        if isinstance(step, Call) and (found := self._find(step.path)) and found[1].native:
            if found[1].submodule.torch_class != "LSTM":
                return Statement([], f"{reach(found[0])}({read(step.inputs[0])})", "")
            code = f"{reach(found[0])}({read(sequence_input(step))})"
            return Statement([], code, "", True, unpacking(step))
        if isinstance(step, Call):
            place, method = self._reach(step.path), self._tree.method(step).name
            arguments = ", ".join(map(read, step.inputs))
            called = reach(place if method == "construct" else (*place, method))
            code = f"{called}({f'[{arguments}]' if step.joins_inputs else arguments})"
        elif step.calls:
            place = self._reach(step.calls[0][0])
            code = f"{reach(place)}({read(step.operands[0])})"
        elif step.type in ("dropout", "max_pool", "avg_pool") and (native := native_layer(step, "")):
            place = self.functional[step] = (self._keep(step.type, native.code, step),)
            code = f"{reach(place)}({read(step.operands[0])})"
        else:
            code = expression(step, read, lambda name, code: f"self.{self._keep(name, code)}")
            return Statement([], code, _TELLING_OPS.get(step.type, ""), step.type == "store")
        last = place[-1]
        hint = "" if isinstance(last, int) or _PLAIN_LAYER.match(last.lower()) else last.strip("_")
        return Statement([], code, hint if hint not in global_names() else "", isinstance(last, int))

    def _body(self, call: Call, parameters: list[str]) -> list[str]:
        numbers = {name: number for number, name in enumerate(call.inputs)}

        def read(operand: Operand) -> str:
            if isinstance(operand, str):
                return value(numbers[operand])
            if isinstance(operand, Weight):
                return self._weight(operand)
            if operand is None:
                return "None"
            return self._constant(operand.values if isinstance(operand, Constant) else np.array(operand))

        statements = []
        for step in call.steps:
            if step is call.steps[0] and call.joins_inputs:
                assert isinstance(step, CapturedLayer)
                statement = Statement([], f"ops.concat({value(0)}, {step.attrs[0]})", "")
            else:
                statement = self._statement(step, read)
            made = step.outputs if isinstance(step, Call) else [step.name]
            statement.targets = [numbers.setdefault(name, len(numbers)) for name in made]
            statements.append(statement)
        kinds = {number: _USUAL_NAMES[call.types[name]] for name, number in numbers.items()}
        lengths = {
            reach(place): len(instance.item_names())
            for place, instance in self.descendants()
            if instance.form in ("list", "sequence")
        }
        outputs = [numbers[name] for name in call.outputs]
        return body(statements, outputs, dict(enumerate(parameters)), kinds, lengths, global_names())

    def _method(self, method: Method) -> list[str]:
        call, scope = method.call, Namespace(global_names())
        wishes = [_USUAL_NAMES[call.types[name]] if self.path else "x" for name in call.inputs]
        parameters = ["features"] if call.joins_inputs else list(map(scope.take, wishes))
        lines = self._body(call, parameters)
        if method.evaluation:
            lines = ["if self.training:", *(INDENT + line for line in lines)]
            lines += self._body(method.evaluation, parameters)
        elif method.only_trains and not self._tree.is_idle_in_evaluation(call):
            lines = ["if not self.training:", f"{INDENT}return {parameters[0]}", *lines]
        return [f"def {method.name}({', '.join(['self', *parameters])}):", *(INDENT + line for line in lines)]


def instance_tree(tree: CallTree, values: Arrays) -> Instance:
    parts = [path.split(".") for path in tree.paths]
    needed = {".".join(each[:count]) for each in parts for count in range(1, len(each) + 1)}
    children: dict[str, list[str]] = {}
    for path in tree.network.submodules:
        if path and path in needed:
            children.setdefault(path.rpartition(".")[0], []).append(path)

    def instance(path: str) -> Instance:
        own = {child.rpartition(".")[2]: instance(child) for child in children.get(path, ())}
        return Instance(path, own, tree, values)

    return instance("")
