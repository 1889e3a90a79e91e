"""Finding spec files, and merging one with what it extends, its [full] table and a sweep's values."""

import tomllib
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from stepmark.suite.errors import InputError, nearest

MODELS = Path(__file__).parents[1] / "models"
MAX_BYTES = 1_000_000
MAX_EXTENDS = 16
MAX_NESTING = 24
Tables = dict[str, Any]
MODULE_KEYS = ("pytorch", "args", "weights")
LAYER_KEYS = ("mlp", "layers", "activation", "init", "bias_init")
_PATH_KEYS = ("data.file", "equation.reference", "model.pytorch", "model.weights")
# Giving one of these keys drops what an extended spec gave in its place.
_RIVALS = {
    "mlp": ("layers", *MODULE_KEYS),
    "layers": ("mlp", "activation", *MODULE_KEYS),
    "pytorch": LAYER_KEYS,
    "file": ("dataset", "random"),
    "dataset": ("file", "random", "inputs", "exclude", "targets", "decimal", "test_fraction"),
    "outputs": ("random",),
    "random": (
        *("file", "dataset", "inputs", "exclude", "targets", "decimal", "test_fraction"),
        *("standardize", "pad", "channels", "outputs", "samples", "noise"),
    ),
    "inputs": ("exclude",),
    "exclude": ("inputs",),
    "exact": ("reference",),
    "reference": ("exact",),
}
_DISTRIBUTIONS = {"normal", "uniform", "even", "constant", "truncated_normal"}
_SHORT_KEYS = {
    "batch": "train.batch",
    "lr": "train.lr",
    "points": "equation.points",
    "samples": "data.samples",
}


def default_suite() -> list[str]:
    return (MODELS / "default.txt").read_text().split()


def reference_models() -> list[str]:
    default = default_suite()
    return default + sorted(path.stem for path in MODELS.glob("*.toml") if path.stem not in default)


def find(source: str | Path, beside: Path = Path()) -> Path:
    if source in reference_models():
        return MODELS / f"{source}.toml"
    path = beside / Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise InputError(f"{path}: is a folder; name the .toml files in it")
    neighbours = [str(file) for file in path.parent.glob("*.toml")]
    hint = nearest(str(path if path.suffix else source), [*reference_models(), *neighbours])
    raise InputError(f"{path}: no such file or reference model; {hint}")


def read(path: Path, extended_by: tuple[Path, ...] = ()) -> Tables:
    """The file's tables, merged into those of what it extends."""
    if path.resolve() in extended_by or len(extended_by) > MAX_EXTENDS:
        raise InputError(
            f"{path}: extends: the specs extend each other in a circle, or over {MAX_EXTENDS} deep"
        )
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: too large for a spec; the limit is {MAX_BYTES:,} bytes")
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        too_deep = _nesting(tables) > MAX_NESTING
    except RecursionError:
        too_deep = True
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: can't be read as TOML: {error}") from None
    if too_deep:
        raise InputError(f"{path}: tables and arrays are nested more than {MAX_NESTING} deep")
    _anchor_paths(tables, path.parent)
    parent = tables.get("extends")
    if not isinstance(parent, str):
        return tables
    try:
        parent_path = find(parent, path.parent)
    except InputError as error:
        raise InputError(f"{path}: extends: {error}") from None
    return merge(read(parent_path, (*extended_by, path.resolve())), tables)


def _nesting(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_nesting, value.values() if isinstance(value, dict) else value), default=0)


def _anchor_paths(tables: Any, folder: Path) -> None:
    """A path is relative to the file that names it, not to one that extends it."""
    if not isinstance(tables, dict):
        return
    for table, key in (dotted.split(".") for dotted in _PATH_KEYS):
        if isinstance(tables.get(table), dict) and isinstance(name := tables[table].get(key), str):
            tables[table][key] = _anchored(key, name, folder)
    _anchor_paths(tables.get("full"), folder)


def _anchored(key: str, name: str, folder: Path) -> str:
    if key == "pytorch" and ".py:" not in name:
        return name
    return str(folder / Path(name.replace("\\", "/")).expanduser())


def anchor_variant(variant: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A module's files are looked for beside the spec first, and then in the working directory."""
    anchored = dict(variant)
    for key in ("pytorch", "weights"):
        if isinstance(name := variant.get(f"model.{key}"), str):
            beside = _anchored(key, name, folder)
            if Path(beside.rpartition(":")[0] if key == "pytorch" else beside).is_file():
                anchored[f"model.{key}"] = beside
    return anchored


def merge(base: Tables, changes: Tables, in_args: bool = False) -> Tables:
    """Tables merge key by key. Arrays, distributions and empty tables replace what was there.

    The keys in a module's `args` are the user's own, so none of them means anything here.
    """
    dropped = () if in_args else {rival for key in changes for rival in _RIVALS.get(key, ())}
    merged = {key: value for key, value in base.items() if key not in dropped}
    for key, value in changes.items():
        free = in_args or key == "args"
        mergeable = isinstance(value, dict) and isinstance(merged.get(key), dict)
        replaces = not mergeable or set(value) <= (set() if free else _DISTRIBUTIONS)
        merged[key] = value if replaces else merge(merged[key], value, free)
    return merged


def override(tables: Tables, values: Mapping[str, Any]) -> Tables:
    """Sets dotted keys. In an array, a number picks one item, counted from 1; with none, all are set."""
    tables = deepcopy(tables)
    for key, value in values.items():
        if key in ("width", "model.width"):
            sizes = tables.get("model", {}).get("mlp")
            if not isinstance(sizes, list) or len(sizes) < 3:
                raise InputError(f"--set {key}: needs a model.mlp with a hidden layer")
            sizes[1:-1] = [value] * (len(sizes) - 2)
        else:
            if key.startswith("model.args.") and isinstance(tables.get("model"), dict):
                tables["model"].setdefault("args", {})
            _assign(tables, _SHORT_KEYS.get(key, key).split("."), value, key)
    return tables


def _assign(parent: Any, steps: list[str], value: Any, key: str) -> None:
    step, *rest = steps
    if isinstance(parent, list) and not step.isdecimal():
        for item in parent:
            _assign(item, steps, value, key)
        return
    place: Any = int(step) - 1 if isinstance(parent, list) else step
    if isinstance(parent, list) and not 0 <= place < len(parent):
        raise InputError(f"--set {key}: there is no item {step}; the array has {len(parent)}, counted from 1")
    if not isinstance(parent, dict | list) or (rest and isinstance(parent, dict) and step not in parent):
        raise InputError(f"--set {key}: the spec has no table for {step!r}")
    if rest:
        _assign(parent[place], rest, value, key)
        return
    parent[place] = value
    if isinstance(parent, dict) and step in ("steps", "epochs") and not key.startswith("model."):
        parent.pop("epochs" if step == "steps" else "steps", None)
