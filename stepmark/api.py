"""The Python API. Whatever the command line refuses with exit code 2 raises InputError here."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from stepmark.reports.analysis.frames import Frames
from stepmark.reports.analysis.frames import load_results as load_results
from stepmark.runner import run_and_report
from stepmark.runs import folders, selection
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Silent, Terminal
from stepmark.settings import config, sweeps
from stepmark.settings.options import Options, split_names
from stepmark.suite.adapter import MODES
from stepmark.suite.errors import ExitCode, InputError, at
from stepmark.suite.loading import spec_files
from stepmark.suite.loading import specs as loading
from stepmark.suite.spec import Spec

Place = str | os.PathLike[str]
Names = str | Sequence[str] | None


@dataclass(frozen=True, eq=False, repr=False)
class Run(Frames):
    """A run's DataFrames, with its folder and the code that the command line would have exited with."""

    folder: Path
    exit_code: ExitCode

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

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
    with WorkerPool(Options(pythons=config.interpreters())) as pool:
        return loading.load_spec(
            os.fspath(source),
            full=full,
            data_dir=_data_dir(data_dir),
            variant=_plain(dict(variant or {})),
            capture=pool.capture,
        )


def build_spec(
    name: str, tables: Mapping[str, Any], *, full: bool = False, data_dir: Place | None = None
) -> Spec:
    """Builds a spec from the tables that a file would hold. Paths are relative to the working directory."""
    if not (isinstance(name, str) and name.strip() and isinstance(tables, Mapping)):
        raise InputError("build_spec takes a name, and then a dict of the spec's tables")
    with at(name), WorkerPool(Options(pythons=config.interpreters())) as pool:
        tables = _plain(dict(tables))
        if isinstance(parent := tables.get("extends"), str):
            with at("extends"):
                tables = spec_files.merge(spec_files.read(spec_files.find(parent)), dict(tables))
        return loading.build_spec(name, tables, full=full, data_dir=_data_dir(data_dir), capture=pool.capture)


def _specs(
    given: Sequence[Spec | Place], full: bool, sweep: Mapping[str, Any], data_dir: Place | None
) -> list[Spec]:
    for item in given:
        if not isinstance(item, Spec | str | os.PathLike):
            raise InputError(f"a spec is a name, a path or what build_spec returns, not {repr(item)[:80]}")
    specs = [item for item in given if isinstance(item, Spec)]
    if specs and (full or sweep):
        raise InputError(f"{specs[0].name}: is built already, so `full` and `sweep` can't change it")
    sources = [os.fspath(item) for item in given if not isinstance(item, Spec)]
    if sources or not specs:
        variants = sweeps.combinations(_plain(dict(sweep)))
        specs += loading.load_specs(sources, full=full, data_dir=_data_dir(data_dir), variants=variants)
    seen = set()
    for spec in specs:
        if (key := (spec.name.casefold(), str(spec.variant))) in seen:
            raise InputError(f"two specs are named {spec.name!r}; rename or drop one")
        seen.add(key)
    return specs


def _names(given: Names) -> tuple[str, ...]:
    return split_names(given if given is None or isinstance(given, str) else ",".join(map(str, given)))


def run(
    *specs: Spec | Place,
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
    """Does what `stepmark run` does, with the same options. A failed check or cell sets `exit_code`."""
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
    built = _specs(specs, full, sweep or {}, data_dir)
    with (
        folders.claimed(options.out, resume) as folder,
        Terminal(Console(highlight=False)) if progress else nullcontext(Silent()) as listener,
    ):
        results = run_and_report(folder, built, options, listener)
    selection.require_named(results.cells, options)
    code = selection.exit_code(results.cells, options)
    return Run(**vars(Frames.of(results)), folder=folder.absolute(), exit_code=code)
