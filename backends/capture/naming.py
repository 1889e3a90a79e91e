"""Gives captured layers the module's own names, and tells which weights training reaches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from stepmark.backends.user_module.building import unreserved
from stepmark.suite.spec.captured import CapturedLayer, Operand, Submodule, Weight


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return type(value) in (int, float, bool, str, type(None))


def submodules(module: nn.Module) -> dict[str, Submodule]:
    def described(each: nn.Module) -> Submodule:
        # The containers have no `forward` of their own.
        owner = next(
            c for c in type(each).__mro__ if "forward" in vars(c) or c.__module__.startswith("torch.nn.")
        )
        if owner is nn.Module or not owner.__module__.startswith("torch.nn.modules."):
            return Submodule(type(each).__name__)
        plain = {
            k: v for k, v in vars(each).items() if not k.startswith("_") and k != "training" and _is_plain(v)
        }
        settings = {
            key: tuple(value) if isinstance(value, tuple | list) else value for key, value in plain.items()
        }
        return Submodule(type(each).__name__, owner.__name__, settings)

    return {path: described(each) for path, each in module.named_modules(remove_duplicate=False)}


def reached_by_gradient(layers: Sequence[CapturedLayer]) -> set[str]:
    """PyTorch's optimizers leave any other weight alone, even under weight decay."""
    reached, weights = {layers[-1].name}, set[str]()
    for layer in reversed(layers):
        if layer.name in reached and layer.data_type == "float" and layer.type != "detach":
            operands = layer.operands[:1] if layer.type in ("store", "expand") else layer.operands
            reached.update(operand for operand in operands if isinstance(operand, str))
            weights.update(operand.name for operand in operands if isinstance(operand, Weight))
    return weights


def named(
    layers: Sequence[CapturedLayer], modules: Mapping[str, Submodule], weights: Mapping[str, Weight]
) -> tuple[CapturedLayer, ...]:
    """A torch.nn layer that is one op has its path as its name. A name's second use ends in "#2"."""
    ops_in_call, uses = Counter(layer.calls for layer in layers), Counter[str]()
    names: dict[str, str] = {}

    def renamed(operand: Operand) -> Any:
        if isinstance(operand, Weight):
            return weights[operand.name]
        return names.get(operand, operand) if isinstance(operand, str) else operand

    result = []
    for layer in layers:
        path = layer.calls[-1][0] if layer.calls else ""
        is_whole = path and ops_in_call[layer.calls] == 1 and modules[path].torch_class
        name = unreserved(path if is_whole else f"{path}.{layer.type}".removeprefix("."))
        uses[name] += 1
        position = name if uses[name] == 1 else f"{name}#{uses[name]}"
        inputs, operands = tuple(map(renamed, layer.inputs)), tuple(map(renamed, layer.operands))
        result.append(replace(layer, position=position, inputs=inputs, operands=operands))
        names[layer.name] = position
    return tuple(result)
