"""Specs as the gate's benchmarks: one for each model, backend, mode and device."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepmark.backends.process.worker import part_of
from stepmark.backends.user_code.own_code import use_tree
from stepmark.gate.pairs.hosts import BenchmarkGroup
from stepmark.gate.pairs.sides import OWN_PACKAGE, Side
from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.specs.baseline import judge_against
from stepmark.gate.specs.checks import add_checks, by_benchmark
from stepmark.gate.specs.spec_hosts import STOCK_MODES, Selection, Sessions, SpecBenchmark
from stepmark.runner import run
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError, at
from stepmark.suite.loading import spec_files
from stepmark.suite.records.results import Cell, Results
from stepmark.suite.spec import Spec
from stepmark.suite.storage.gate_results import Gate
from stepmark.suite.storage.results_file import read_results


def run_in(trees: tuple[Path, Path] | None, specs: list[Spec], options: Options) -> None:
    """In a side's own process."""
    if trees:
        use_tree(*trees)
    run(specs, options)


def _sources(side: Side, given: Sequence[str]) -> list[str | None]:
    """Each as this side knows it, or None if it has no such spec."""
    models = part_of(side.package, f"suite/{spec_files.MODELS.name}")

    def locate(source: str) -> str | None:
        if source in {path.stem for path in models.glob("*.toml")}:
            return source
        return str(path) if (path := side.locate(Path(source).expanduser())).is_file() else None

    return [locate(source) for source in given]


class SpecSuite:
    def __init__(self, given: Sequence[str], sides: Sequence[Side], selection: Selection) -> None:
        self._given, self._sides, self._selection = given, sides, selection
        located = [_sources(side, given) for side in sides]
        for source, *found in zip(given, *located, strict=True):
            if not any(found):
                spec_files.find(source)  # raises, with the nearest name
        self._entries = {
            side.name: self._load(side, list(filter(None, found))) if any(found) or not given else {}
            for side, found in zip(sides, located, strict=True)
        }

    def _load(self, side: Side, sources: list[str]) -> dict[str, SpecBenchmark]:
        with at(f"on the {side.name}"):
            if side.package == OWN_PACKAGE:
                return self._selection.on(side).entries(sources, side)
            return side.call(Selection.entries, self._selection.on(side), sources)

    def groups(self) -> list[BenchmarkGroup]:
        """A process has one backend and one thread count for life."""
        grouped: dict[object, dict[str, dict[str, SpecBenchmark]]] = {}
        for name in self._entries["head"] | self._entries["base"]:
            present = {side: entries[name] for side, entries in self._entries.items() if name in entries}
            group = grouped.setdefault(tuple((side, entry.setup) for side, entry in present.items()), {})
            for side, entry in present.items():
                group.setdefault(side, {})[name] = entry
        return [Sessions(entries, self._selection.options) for entries in grouped.values()]

    def review(self, gate: Gate) -> None:
        """Marks what was redefined, and refuses a filter that left nothing to run."""
        base, head = self._entries["base"], self._entries["head"]
        for benchmark in gate.benchmarks:
            if benchmark.name in base and benchmark.name in head:
                hashes = [
                    {f"spec {e[benchmark.name].spec.name}": e[benchmark.name].spec.hash} for e in (base, head)
                ]
                benchmark.redefined = hashes[0] != hashes[1]
                gate.note_differences(*hashes)
        self._require_named(gate)

    def _require_named(self, gate: Gate) -> None:
        options = self._selection.options
        entries = {name: entry for entries in self._entries.values() for name, entry in entries.items()}
        for kind, named in (
            ("backend", options.backends),
            ("mode", options.modes),
            ("device", options.devices),
        ):
            for value in named:
                names = [name for name, entry in entries.items() if getattr(entry.setup, kind) == value]
                if names and all(name in gate.skipped for name in names):
                    raise InputError(f"--{kind} {value}: nothing runs there: {gate.skipped[names[0]]}")

    def _run(self, side: Side, names: Sequence[str], out: Path, **settings: Any) -> Results:
        entries = [entry for name, entry in self._entries[side.name].items() if name in names]
        if not entries:
            return Results()
        folder = Path(tempfile.mkdtemp(prefix=f"{side.name}-", dir=out.absolute()))
        options = replace(
            self._selection.on(side).options,
            devices=self._selection.devices,
            inference=False,
            out=folder,
            **settings,
        )
        specs = list({entry.spec.name: entry.spec for entry in entries}.values())
        side.call(run_in, side.trees, specs, options)
        # From the file, since the side may have another stepmark.
        return read_results(folder)

    def check(self, gate: Gate, out: Path) -> None:
        """Trains on both sides, for everything but time."""
        live = {each.name: each for each in gate.benchmarks if each.verdict not in ("failed", "missing")}
        runs = (
            self._run(side, list(live), out, processes=1, stock_modes=STOCK_MODES) for side in self._sides
        )
        base, head = (by_benchmark(results.cells) for results in runs)
        for name in live.keys() & head.keys():
            add_checks(live[name], base.get(name, []), head[name])

    def check_against(self, gate: Gate, baseline: Path, thresholds: Thresholds, out: Path) -> None:
        stored, entries = read_results(baseline), self._entries["head"]
        setups = {(e.setup.backend, e.setup.mode, e.setup.device) for e in entries.values()}
        models = {entry.spec.name for entry in entries.values()}

        def asked_for(cell: Cell) -> bool:
            named = cell.model in models or not self._given
            return named and not cell.variant and (cell.backend, cell.mode, cell.device) in setups

        stock_modes = {cell.mode for cell in stored.cells if cell.stock and asked_for(cell)}
        fresh = self._run(self._sides[-1], list(entries), out, stock_modes=tuple(stock_modes))
        judge_against(gate, stored, fresh, thresholds, asked_for)
        self._require_named(gate)
