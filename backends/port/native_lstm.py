"""Knows a torch.nn.LSTM again from the ops that it was captured as. MindSpore's GRU has too coarse a tanh."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from stepmark.backends.port.call_tree import Call, Method, owner
from stepmark.backends.port.native_layers import NativeLayer
from stepmark.backends.port.text.identifiers import Place
from stepmark.backends.port.text.marked_settings import setting, size
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.spec.captured import CapturedLayer, Operand, Weight

_LISTS = ("w_ih_list", "w_hh_list", "b_ih_list", "b_hh_list")
_REARRANGING = ("concat", "permute", "reshape", "expand", "slice")


def _layers(call: Call) -> dict[str, CapturedLayer]:
    return {step.name: step for step in call.steps if isinstance(step, CapturedLayer)}


def _origin(operand: Operand, layers: Mapping[str, CapturedLayer]) -> tuple[Operand, CapturedLayer | None]:
    """What a value is a rearranged part of, and the first op that rearranged it."""
    first = None
    while isinstance(operand, str) and operand in layers and layers[operand].type in _REARRANGING:
        first = layers[operand]
        operand = first.operands[0]
    return operand, first


def _role(name: str, layers: Mapping[str, CapturedLayer]) -> str | None:
    origin, cut = _origin(name, layers)
    if not (cut and cut.type == "slice" and isinstance(origin, str) and origin in layers):
        return None
    (_, start, stop, _), times = cut.attrs, layers[origin].shape[0] - 1
    return "cell" if start == times else "sequence" if stop - start == times else "hidden"


def unpacking(call: Call) -> str:
    """The left side of the assignment, with a numbered field for each of the call's outputs."""
    layers = _layers(call)
    fields = {_role(name, layers): f"{{{number}}}" for number, name in enumerate(call.outputs)}
    sequence, hidden, cell = (fields.get(role, "_") for role in ("sequence", "hidden", "cell"))
    return f"{sequence}, _" if hidden == cell else f"{sequence}, ({hidden}, {cell})"


def sequence_input(call: Call) -> Operand:
    """Any other input only gives the batch size."""
    layers = _layers(call)
    return _origin(next(each for each in layers.values() if each.type == "lstm").operands[0], layers)[0]


def _is_whole(call: Call, count: int, batch_first: bool) -> bool:
    """It runs all of the LSTM and nothing else, on more than one time, from states of zero."""
    layers = _layers(call)
    runs = [layer for layer in layers.values() if layer.type == "lstm"]
    if len(runs) != count or len(layers) != len(call.steps) or runs[0].shape[0] <= 2:
        return False
    states = [_origin(state, layers)[0] for run in runs for state in run.operands[1:3]]
    roles = {_role(name, layers): layers[name] for name in call.outputs}
    # The capture may have merged the caller's own rearranging into the LSTM's.
    turns = [layer.attrs for layer in layers.values() if layer.type == "permute"]
    return (
        sequence_input(call) in call.inputs
        and turns == [((1, 0, 2),)] * (batch_first * (1 + ("sequence" in roles)))
        and all(isinstance(state, Constant) and not state.values.any() for state in states)
        and all(isinstance(each, Weight | None) for run in runs for each in run.operands[3:])
        and all(owner(weight.name) == call.path for run in runs for weight in run.weights)
        and len(roles.keys() - {None}) == len(call.outputs)
        and all(len(layer.shape) == 3 for layer in roles.values())
        and all(layer.shape[0] == count for role, layer in roles.items() if role != "sequence")
    )


def lstm_layer(settings: Mapping[str, Any], methods: Sequence[Method]) -> NativeLayer | None:
    count = settings["num_layers"] * (1 + settings["bidirectional"])
    whole = [_is_whole(method.call, count, settings["batch_first"]) for method in methods]
    if not (methods and all(whole)) or any(method.evaluation or method.only_trains for method in methods):
        return None
    runs = [layer for layer in _layers(methods[0].call).values() if layer.type == "lstm"]
    weights: dict[Place, Weight] = {
        (name, number): cast(Weight, weight)
        for number, run in enumerate(runs)
        for name, weight in zip(_LISTS, run.operands[3:], strict=True)
        if weight
    }
    keywords = {
        "num_layers": settings["num_layers"],
        "has_bias": bool(settings["bias"]),
        **{name: bool(settings[name]) for name in ("batch_first", "bidirectional")},
        "dropout": float(settings["dropout"]) if settings["num_layers"] > 1 else 0.0,
    }
    arguments = [size(name, settings[name]) for name in ("input_size", "hidden_size")]
    arguments += [f"{name}={setting(name, value)}" for name, value in keywords.items()]
    return NativeLayer(f"nn.LSTM({', '.join(arguments)})", weights)
