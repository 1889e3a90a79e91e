"""The main job: every spec, seed, backend, mode and device, with the results saved after each cell."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from stepmark import __version__, folders, selection
from stepmark.groups import Group
from stepmark.options import Options
from stepmark.progress import Listener, Silent
from stepmark.reports.comparisons import backend_ratios
from stepmark.rounds import LaterRounds
from stepmark.services import Services
from stepmark.suite import machine
from stepmark.suite.errors import InputError
from stepmark.suite.results import Cell, Machine, Results
from stepmark.suite.results_file import read_results, write_results
from stepmark.suite.spec import Spec
from stepmark.suite.summary import model_record

Job = tuple[Spec, int]


def jobs(specs: Sequence[Spec], options: Options) -> list[Job]:
    """Shards share out models and seeds, so cells that are compared with each other stay together."""
    units = list(dict.fromkeys((spec.name, seed) for spec in specs for seed in range(options.seeds)))
    number, count = options.shard or (1, 1)
    if not (own := set(sorted(units)[number - 1 :: count])):
        raise InputError(
            f"--shard {number}/{count}: selects nothing; there are {len(units)} models times seeds"
        )
    return [(spec, seed) for spec in specs for seed in range(options.seeds) if (spec.name, seed) in own]


def is_of(cell: Cell, spec: Spec) -> bool:
    return (cell.model, cell.variant) == (spec.name, spec.variant)


class Ledger:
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


def run_here(
    work: Sequence[Job],
    options: Options,
    folder: Path,
    earlier: Mapping[Any, Cell],
    keep: Callable[..., None],
    listener: Listener,
) -> None:
    """One group's exports overlap with the next one's start. Nothing runs beside what is timed."""
    with Services(options) as services:
        slots = selection.slots(services)
        later_rounds, previous = LaterRounds(services, keep, listener), None
        for spec, seed in work:
            group = Group(services, spec, seed, slots, folder, earlier, keep, listener)
            if not group.is_done:
                group.prepare()
                group.wait()
                if previous:
                    previous.finish()
                group.measure()
                group.export()
                previous = group
            later_rounds.add(spec, seed, group.cells)
        if previous:
            previous.finish()
        later_rounds.run()


def run_into(folder: Path, specs: Sequence[Spec], options: Options, listener: Listener) -> Results:
    work = jobs(specs, options)
    ledger = Ledger(folder, [spec for spec, _ in work], options)
    try:
        if options.cluster is not None:
            from stepmark.cluster import run_there

            run_there(work, options, folder, ledger, listener)
        else:
            run_here(work, options, folder, ledger.earlier, ledger.keep, listener)
    except InputError:
        # A refusal must not leave an empty run in the way of the corrected command.
        if not ledger.results.cells:
            (folder / folders.RESULTS).unlink()
        raise
    return ledger.complete()


def run_and_report(folder: Path, specs: Sequence[Spec], options: Options, listener: Listener) -> Results:
    """A run that is interrupted reports what it has."""

    def report(results: Results) -> None:
        from stepmark.reports.write import write_reports  # its libraries take seconds to import

        listener.working("writing the report")
        write_reports([(folder.name, results)], folder)

    try:
        results = run_into(folder, specs, options, listener)
    except KeyboardInterrupt:
        if (folder / folders.RESULTS).exists() and (stored := read_results(folder)).cells:
            report(stored)
        raise
    report(results)
    return results


def run(specs: Sequence[Spec], options: Options, listener: Listener | None = None) -> Results:
    selection.asked_slots(options)
    with folders.claimed(options.out, options.resume) as folder:
        return run_into(folder, specs, options, listener or Silent())
