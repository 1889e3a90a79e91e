"""The Python API. Whatever the command line refuses with exit code 2 raises InputError here."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from safetensors.numpy import load_file

from stepmark.reports.analysis.frames import Frames
from stepmark.reports.analysis.frames import load_results as load_results
from stepmark.runner import run_and_report
from stepmark.runs import folders, selection
from stepmark.runs.pool import capturing
from stepmark.runs.progress import Silent, Terminal
from stepmark.settings import config, python_objects, sweeps
from stepmark.settings.options import Options, split_names
from stepmark.settings.python_objects import is_module
from stepmark.suite.adapter import MODES
from stepmark.suite.aliases import Arrays
from stepmark.suite.errors import ExitCode, InputError, at, nearest
from stepmark.suite.loading import spec_files
from stepmark.suite.loading import specs as loading
from stepmark.suite.loading.networks import Capture, remembering
from stepmark.suite.spec import Spec
from stepmark.suite.storage.results_file import read_results
from stepmark.suite.storage.weights_file import SCALINGS

Place = str | os.PathLike[str]
Names = str | Sequence[str] | None
_CELL_KEYS = ("model", "variant", "backend", "mode", "device", "seed")


@dataclass(frozen=True, eq=False, repr=False)
class Run(Frames):
    """A run's DataFrames, with its folder and the code that the command line would have exited with."""

    folder: Path
    exit_code: ExitCode

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def load_weights(self, module: Any, **which: Any) -> Arrays:
        """Puts a trained cell's weights into a torch.nn.Module. `which` picks the cell, as `seed=1`.

        Returns the means and deviations that the module was trained with, if the spec has `standardize`.
        """
        for key in which.keys() - set(_CELL_KEYS):
            raise InputError(f"load_weights: unknown keyword {key!r}; {nearest(key, _CELL_KEYS)}")
        trained = [cell for cell in read_results(self.folder).cells if cell.weights]
        found = [cell for cell in trained if all(getattr(cell, key) == which[key] for key in which)]
        if len(found) != 1:
            choices = {key: {str(getattr(cell, key)) for cell in found or trained} for key in _CELL_KEYS}
            listed = [
                f"{key}: {' or '.join(sorted(each))}"
                for key, each in choices.items()
                if len(each) > bool(found)
            ]
            hint = f"; choose by {', '.join(listed)}" if trained else ""
            raise InputError(f"load_weights: {len(found)} trained cells match{hint}")
        weights = load_file(self.folder / str(found[0].weights))
        scaling = {name: weights.pop(name) for name in list(weights) if name.partition(".")[0] in SCALINGS}
        python_objects.copy_weights(weights, module)
        return scaling

    def __repr__(self) -> str:
        return f"Run({len(self.cells):,} cells, exit code {self.exit_code:d}: {self.exit_code.name})"


def _plain(value: Any) -> Any:
    """A copy made of what a TOML file would give, so that tuples, ranges, paths and NumPy's numbers serve."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        return list(item) if isinstance(item, range) else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"only numbers, text, paths, lists and dicts can be given: {error}") from None


def _data_dir(given: Place | None) -> Path | None:
    return Path(place) if (place := given or os.environ.get("STEPMARK_DATA_DIR")) else None


def load_spec(
    source: Place,
    *,
    full: bool = False,
    variant: Mapping[str, Any] | None = None,
    data_dir: Place | None = None,
) -> Spec:
    """Loads a reference model by name, or a .toml file. `variant` gives keys one value, as `--set` does."""
    with capturing() as capture:
        loader = _Loader(full, [_plain(dict(variant or {}))], _data_dir(data_dir), capture)
        return loader.load([os.fspath(source)])[0]


def build_spec(
    name: str, tables: Mapping[str, Any], *, full: bool = False, data_dir: Place | None = None
) -> Spec:
    """Builds a spec from the tables that a file would hold. Paths are relative to the working directory.

    `model.pytorch` may be a module itself, and `data` may hold arrays.
    """
    if not (isinstance(name, str) and name.strip() and isinstance(tables, Mapping)):
        raise InputError("build_spec takes a name, and then a dict of the spec's tables")
    with capturing() as capture:
        return _Loader(full, [{}], _data_dir(data_dir), capture).build(name, dict(tables))[0]


@dataclass(frozen=True)
class _Loader:
    """Gives a spec for each variant."""

    full: bool
    variants: Sequence[Mapping[str, Any]]
    data_dir: Path | None
    capture: Capture

    def load(self, sources: Sequence[str]) -> list[Spec]:
        return loading.load_specs(sources, **vars(self))

    def build(self, name: str, tables: dict[str, Any]) -> list[Spec]:
        with at(name):
            pickled = arrays = None
            if isinstance(model := tables.get("model"), Mapping) and is_module(
                module := model.get("pytorch")
            ):
                pickled = python_objects.pickled(module)
                tables["model"] = {**model, "pytorch": type(module).__name__}
            if tables.get("data") is not None:
                tables["data"], arrays = python_objects.split_data(tables["data"])
            tables = _plain(tables)
            if isinstance(parent := tables.get("extends"), str):
                with at("extends"):
                    inherited = spec_files.read(spec_files.find(parent))
                # An object stands alone: nothing of the table that it replaces applies to it.
                for key in ["model"] * bool(pickled) + ["data"] * bool(arrays):
                    inherited.pop(key, None)
                tables = spec_files.merge(inherited, tables)
            build = partial(
                loading.build_spec,
                name,
                tables,
                full=self.full,
                data_dir=self.data_dir,
                capture=remembering(self.capture),
                pickled=pickled,
                arrays=arrays,
            )
            return [build(variant=variant) for variant in self.variants]


def _specs(given: Sequence[Any], recipe: Mapping[str, Any], loader: _Loader) -> list[Spec]:
    """`recipe` holds the tables that modules among `given` are trained with."""
    modules = list(filter(is_module, given))
    for item in given:
        if not (isinstance(item, Spec | str | os.PathLike) or is_module(item)):
            raise InputError(
                "a spec is a name, a path or what build_spec returns, or a torch.nn.Module, "
                f"not {repr(item)[:80]}"
            )
    if recipe and not modules:
        raise InputError(f"`{next(iter(recipe))}` goes with a module; a spec has its own")
    if modules and (missing := [key for key in ("data", "loss", "train") if key not in recipe]):
        raise InputError(f"a module needs data, loss and train; `{missing[0]}` is missing")
    specs = [item for item in given if isinstance(item, Spec)]
    if specs and (loader.full or any(loader.variants)):
        raise InputError(f"{specs[0].name}: is built already, so `full` and `sweep` can't change it")
    for module in modules:
        specs += loader.build(type(module).__name__, {"model": {"pytorch": module}, **recipe})
    sources = [os.fspath(item) for item in given if isinstance(item, str | os.PathLike)]
    if sources or not specs:
        specs += loader.load(sources)
    seen = set()
    for spec in specs:
        if (key := (spec.name.casefold(), str(spec.variant))) in seen:
            raise InputError(f"two specs are named {spec.name!r}; rename or drop one")
        seen.add(key)
    return specs


def _names(given: Names) -> tuple[str, ...]:
    return split_names(given if given is None or isinstance(given, str) else ",".join(map(str, given)))


def run(
    *specs: Spec | Place | Callable[..., Any],
    data: Sequence[Any] | Mapping[str, Any] | None = None,
    loss: str | None = None,
    train: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    target: Mapping[str, float] | None = None,
    backend: Names = None,
    mode: Names = None,
    device: Names = None,
    threads: int | None = None,
    seeds: int = 1,
    full: bool = False,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    out: Place | None = None,
    resume: bool = False,
    timeout: float | None = None,
    checkpoint_every: int | None = None,
    processes: int | None = None,
    stock: bool = False,
    inference: bool = True,
    tf32: bool = False,
    shard: str | None = None,
    cluster: str | None = None,
    python: Mapping[str, Place] | None = None,
    data_dir: Place | None = None,
    progress: bool = True,
) -> Run:
    """Does what `stepmark run` does, with the same options. A failed check or cell sets `exit_code`.

    A torch.nn.Module may stand for a spec. `data`, `loss`, `train` and `target` are then the rest of it.
    """
    interpreters = [f"{name}={os.fspath(path)}" for name, path in (python or {}).items()]
    options = Options(
        _names(backend),
        _names(mode),
        _names(device),
        threads=_plain(threads),
        seeds=_plain(seeds),
        timeout=_plain(timeout),
        out=None if out is None else Path(out),
        resume=resume,
        checkpoint_every=_plain(checkpoint_every),
        processes=_plain(processes),
        stock_modes=MODES if stock else (),
        tf32=tf32,
        inference=inference,
        shard=None if shard is None else sweeps.shard(str(shard)),
        cluster=cluster,
        pythons=config.interpreters_for_run(interpreters, cluster),
    )
    selection.asked_slots(options)
    stages = [train] if isinstance(train, Mapping) else train
    recipe = {"data": data, "loss": loss, "train": stages, "target": target}
    with capturing(interpreters) as capture:
        loader = _Loader(full, sweeps.combinations(_plain(dict(sweep or {}))), _data_dir(data_dir), capture)
        built = _specs(specs, {key: value for key, value in recipe.items() if value is not None}, loader)
    with (
        folders.claimed(options.out, resume) as folder,
        Terminal(Console(highlight=False)) if progress else nullcontext(Silent()) as listener,
    ):
        results = run_and_report(folder, built, options, listener)
    selection.require_named(results.cells, options)
    code = selection.exit_code(results.cells, options)
    return Run(**vars(Frames.of(results)), folder=folder.absolute(), exit_code=code)
