"""Makes a user's module, with its first weights."""

import pickle
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepmark.backends.user_code.importing import blaming_user, import_from, imported, working_in
from stepmark.suite.aliases import Arrays
from stepmark.suite.errors import InputError
from stepmark.suite.spec.captured import ModuleSource

_LISTED_KEYS = 20
# Adapters and checkpoints keep these beside the weights, so a weight of such a name gets "self." before it.
_TAKEN = {"x", "y", "native_dropout", "parameters", "gradient", "line", "rows", "terms", "losses", "loss"}
_TAKEN |= {"exp_avg", "exp_avg_sq", "momentum_buffer", "record", "every", "points", "file"}


def unreserved(name: str) -> str:
    return f"self.{name}" if name in _TAKEN or name.startswith(("best.", "search.")) else name


def first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    items = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    )
    return next(
        (
            found
            for item in (logits, *items)
            if item is not None and (found := first_tensor(item)) is not None
        ),
        None,
    )


def output_of(module: nn.Module, x: Tensor) -> Tensor:
    """One number for each row becomes a column, as targets are."""
    output = module(x)
    if (y := first_tensor(output)) is None:
        raise InputError(f"its output, a {type(output).__name__}, holds no tensor")
    return y[:, None] if y.ndim == 1 else y


def _state_dict(path: Path) -> Mapping[str, Tensor]:
    try:
        # torch.load reads safetensors too, by the file's suffix.
        found = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path}: is no plain state_dict, and stepmark never unpickles objects; "
            "save it with torch.save(module.state_dict(), FILE)"
        ) from None
    except Exception as error:
        raise InputError(f"{path}: can't be read as a state_dict: {error}") from None
    if not isinstance(found, Mapping):
        raise InputError(f"{path}: holds a {type(found).__name__}, not a state_dict")
    if others := [str(key) for key, value in found.items() if not isinstance(value, Tensor)]:
        raise InputError(f"{path}: is no state_dict, since {_listed(others)} hold no tensors; save it alone")
    return found


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED_KEYS:,} more" if len(keys) > _LISTED_KEYS else ""
    return ", ".join(keys[:_LISTED_KEYS]) + more


def _load(module: nn.Module, path: Path) -> None:
    given = {key.removeprefix("self."): value for key, value in _state_dict(path).items()}
    own = module.state_dict(keep_vars=True)
    # safetensors keeps one name of a tied weight, and stepmark's own files keep no counters.
    loaded = {id(own[key]) for key in given if key in own}
    faults = {
        "lacks": [key for key, t in own.items() if id(t) not in loaded and t.is_floating_point()],
        "has keys that the module has not:": [key for key in given if key not in own],
        "has NaN in": [key for key, t in given.items() if t.isnan().any()],
        "has other shapes for": [
            f"{key} ({list(t.shape)}, not {list(own[key].shape)})"
            for key, t in given.items()
            if key in own and t.shape != own[key].shape
        ],
    }
    if found := [f"it {fault} {_listed(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(f"{path}: does not fit the module: {'; '.join(found)}")
    copy_into(module, given)


def copy_into(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """`load_state_dict` would take plain tensors for an old version's, and some modules refuse those."""
    own = module.state_dict()
    for name, tensor in tensors.items():
        own[name].copy_(tensor)


def build(source: ModuleSource, seed: int = 0) -> nn.Module:
    """In float32, on the CPU and in training mode."""
    with working_in(source.folder):
        if source.pickled:
            import_from(source.folder)
            with blaming_user("copying it to a worker"):
                module = pickle.loads(source.pickled)
        else:
            _, make = imported(source.target, source.folder)
            for reseed in (torch.manual_seed, np.random.seed, random.seed):
                reseed(seed)
            with blaming_user("being built"):
                module = make(**source.args)
    if not isinstance(module, nn.Module):
        raise InputError(f"gives a {type(module).__name__}, not a torch.nn.Module")
    with blaming_user("being built"):
        module.to("cpu", torch.float32)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            module.eval()(torch.tensor(source.example))
        if source.weights:
            _load(module, Path(source.weights))
        module.train()
    return module


def weight_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The floats in its state_dict. A tied weight has the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            first.setdefault(id(tensor), (unreserved(name), tensor))
    return dict(first.values())


def first_weights(source: ModuleSource, seed: int) -> Arrays:
    return {name: t.detach().contiguous().numpy() for name, t in weight_tensors(build(source, seed)).items()}
