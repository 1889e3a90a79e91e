"""Keeps a run's results.json up to date."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from stepmark import __version__
from stepmark.reports.analysis.comparisons import backend_ratios
from stepmark.runs import folders
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError
from stepmark.suite.records import machine
from stepmark.suite.records.results import Cell, Machine, Results
from stepmark.suite.spec import Spec
from stepmark.suite.storage.model_record import model_record
from stepmark.suite.storage.results_file import read_results, write_results


def is_of(cell: Cell, spec: Spec) -> bool:
    return (cell.model, cell.variant) == (spec.name, spec.variant)


class ResultsWriter:
    """results.json, written anew whenever a cell changes."""

    def __init__(self, folder: Path, specs: Sequence[Spec], options: Options) -> None:
        self._path = folder / folders.RESULTS
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        resumed = options.resume and self._path.exists()
        self.results = read_results(self._path) if resumed else Results(stepmark=__version__, created=now)
        # Options that are added on resuming are part of what repeats the run.
        if list(options.command[: len(self.results.command)]) == self.results.command:
            self.results.command = list(options.command)
        self._cells = {cell.key: cell for cell in self.results.cells}
        for spec in {id(spec): spec for spec in specs}.values():
            stored = {cell.spec_hash for cell in self._cells.values() if is_of(cell, spec)}
            if stored - {spec.hash}:
                raise InputError(
                    f"{self._path}: {spec.name} has changed since this run began; start a new run"
                )
            self.results.models.setdefault(spec.hash, model_record(spec))
        self.earlier = {
            key: replace(cell, onnx=None) if cell.onnx and cell.onnx.status == "failed" else cell
            for key, cell in self._cells.items()
        }
        self.results.complete = False
        write_results(self.results, self._path)

    def keep(self, *cells: Cell, machines: Mapping[str, Machine] | None = None) -> None:
        """`machines` describes those of cells that ran elsewhere."""
        self._cells.update((cell.key, cell) for cell in cells)
        self.results.machines.update(machines or {})
        if any(cell.machine not in self.results.machines for cell in cells):
            self.results.machines.update([machine.describe()])
        # The order of the run, and not that in which a cluster happens to finish.
        place = {spec_hash: number for number, spec_hash in enumerate(self.results.models)}
        self.results.cells = sorted(self._cells.values(), key=lambda c: (place.get(c.spec_hash, 0), c.seed))
        self.results.comparisons = backend_ratios(self.results)
        write_results(self.results, self._path)

    def complete(self) -> Results:
        self.results.complete = True
        self.keep()
        return self.results
