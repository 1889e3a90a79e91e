"""The cells of one spec and seed. They share data and a reference, and are compared with each other."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from stepmark.backends import worker_only
from stepmark.backends.launch import choose_threads
from stepmark.backends.process.worker import cause_of
from stepmark.runs import exporting
from stepmark.runs.cells import CellRun
from stepmark.runs.folders import cell_file
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import SharedWorker, WorkerPool
from stepmark.runs.progress import Listener, name, teller
from stepmark.runs.rounds import take_turns
from stepmark.runs.selection import Slot
from stepmark.settings.options import Options
from stepmark.suite.errors import Unsupported, WorkerError
from stepmark.suite.measure.exports import Expectation, inference_batches, sample_inputs
from stepmark.suite.records.machine import describe
from stepmark.suite.records.results import Cell, Onnx
from stepmark.suite.spec import Spec
from stepmark.suite.spec.problem import Problem
from stepmark.suite.storage.weights_file import with_weights

UNFINISHED = "the run ended before this cell did; `stepmark run --resume` finishes it"


def blank_cell(spec: Spec, seed: int, slot: Slot, options: Options) -> Cell:
    threads = choose_threads(spec, slot.backend, slot.mode, options.threads)
    stock = slot.mode in options.stock_modes
    return Cell(spec.name, dict(spec.variant), *slot, seed, spec.hash, describe()[0], threads, stock)


def is_final(cell: Cell) -> bool:
    return cell.status == "ok" or bool(cell.diverged_at_step)


def _untrained(cell: Cell) -> Cell:
    figures: dict[str, Any] = dict.fromkeys(("metrics", "target_met", "seconds_to_target", "train_seconds"))
    return replace(
        cell, **figures, residuals={}, history=[], picture=None, onnx=None, inference=[], weights=None
    )


class CellGroup:
    """`prepare` and `export` are untimed and may overlap with another group's. The rest runs alone."""

    def __init__(
        self,
        pool: WorkerPool,
        spec: Spec,
        seed: int,
        slots: Sequence[Slot],
        folder: Path,
        earlier: Mapping[Any, Cell],
        keep: Callable[[Cell], None],
        listener: Listener,
    ) -> None:
        self._pool, self._spec, self._seed, self._folder = pool, spec, seed, folder
        self._keep, self._listener = keep, listener
        self._cells: list[Cell] = []
        self._due: list[Cell] = []
        for slot in slots:
            cell = blank_cell(spec, seed, slot, pool.options)
            before = earlier.get(cell.key)
            if before and is_final(before):
                self._cells.append(before)
                continue
            # Other threads would round differently from the checkpoint's.
            cell.threads = before.threads if before else cell.threads
            self._cells.append(cell)
            self._due.append(cell)
        for modes in self._pairs():
            # A run of both modes left its eager cell untrained, and is now resumed with that mode alone.
            if (last := modes[-1]).status == "ok" and not last.weights and last not in self._due:
                self._due.append(last)
        self._runs: dict[Any, CellRun] = {}
        self._preparing: list[Future[Any]] = []
        self._expected: dict[Any, Expectation] = {}
        self._exports: list[tuple[Cell, Future[Onnx]]] = []
        self._problem: Problem

    @property
    def cells(self) -> Sequence[Cell]:
        return self._cells

    @property
    def is_done(self) -> bool:
        return not self._due and not self._unexported()

    def _pairs(self) -> list[list[Cell]]:
        """The cells of each backend and device, eager first."""
        return [list(both) for _, both in groupby(self._cells, key=lambda cell: (cell.backend, cell.device))]

    def _awaits_export(self, cell: Cell) -> bool:
        return bool(cell.weights) and cell.onnx is None and self._pool.options.export

    def _unexported(self) -> list[Cell]:
        return [cell for cell in self._cells if self._awaits_export(cell)]

    def prepare(self) -> None:
        self._listener.working(f"{self._cells[0].title}: starting workers")
        self._runs = {cell.key: CellRun(self._pool, cell, self._folder) for cell in self._due}
        self._preparing = [self._pool.meanwhile(run.start) for run in self._runs.values()]
        self._preparing.append(self._pool.meanwhile(self._draw))

    def _draw(self) -> None:
        self._problem = self._pool.draw(self._spec, self._seed)
        if self._due:
            tell = teller(self._listener, f"{self._cells[0].title}: computing the reference")
            self._judge = Judge(self._pool, self._problem, tell)

    def wait(self) -> None:
        for future in self._preparing:
            future.result()

    def measure(self) -> None:
        self.wait()
        self._check_and_time(list(self._runs.values()))
        for modes in self._pairs():
            for cell in modes:
                if run := self._runs.get(cell.key):
                    self._complete(run, trains=cell is modes[-1])
            # Eager trains where compiled could not. Its worker has slept until now.
            stand_in = modes[0]
            if modes[-1].status != "ok" and stand_in.status == "ok" and not stand_in.weights:
                self._train_instead(stand_in)
            elif stand_in is not modes[-1] and stand_in.weights and modes[-1].weights:
                # It had stood in before the run was resumed.
                self._cells[self._cells.index(stand_in)] = relieved = _untrained(stand_in)
                self._keep(relieved)
            for cell in modes:
                if run := self._runs.pop(cell.key, None):
                    run.close()

    def _train_instead(self, cell: Cell) -> None:
        if run := self._runs.get(cell.key):
            self._complete(run, trains=True)
        elif self._due:
            # It was timed before the run was resumed, and its worker is gone.
            self._runs[cell.key] = run = CellRun(self._pool, cell, self._folder)
            run.start()
            self._check_and_time([run])
            self._complete(run, trains=True)

    def _check_and_time(self, runs: Sequence[CellRun]) -> None:
        for run in runs:
            if run.cell.status == "ok":
                tell = teller(self._listener, f"{name(run.cell)}: compiling and checking parity")
                run.check(self._problem, self._judge, tell)
        self._listener.working(f"{self._cells[0].title}: timing")
        take_turns(runs)

    def _complete(self, run: CellRun, trains: bool) -> None:
        if trains and run.cell.status == "ok":
            self._train(run)
        self._finish(run.cell)

    def _train(self, run: CellRun) -> None:
        cell = run.cell
        self._listener.working(f"{name(cell)}: training")
        self._keep(replace(cell, status="failed", reason=UNFINISHED))
        if expected := run.train(self._problem, partial(self._listener.progress, cell, self._spec.steps)):
            self._expected[cell.key] = expected

    def _finish(self, cell: Cell) -> None:
        # Until its file is verified, a trained cell must not pass for a good one.
        self._keep(
            replace(cell, onnx=Onnx("failed", reason=UNFINISHED)) if self._awaits_export(cell) else cell
        )
        if is_final(cell):
            CellRun.checkpoint(self._folder, cell).unlink(missing_ok=True)
        self._listener.finished(cell)

    def _runner(self, cell: Cell) -> SharedWorker:
        return self._pool.onnx_runtime(cell.device, cell.threads or 1)

    def export(self) -> None:
        self._exports = [(cell, self._pool.meanwhile(self._export, cell)) for cell in self._unexported()]

    def _export(self, cell: Cell) -> Onnx:
        problem, path = (
            with_weights(self._problem, self._folder / str(cell.weights)),
            cell_file(cell, "onnx", ".onnx"),
        )
        expected = self._expected.get(cell.key)
        record = exporting.export(
            self._pool, cell.backend, self._runner(cell), problem, self._folder / path, expected
        )
        return replace(record, path=None if record.status == "failed" else path)

    def finish(self) -> None:
        self._listener.working(f"{self._cells[0].title}: exporting and verifying")
        records = [future.result() for _, future in self._exports]
        for (cell, _), record in zip(self._exports, records, strict=True):
            cell.onnx = record
            if record.status == "ok" and self._pool.options.inference:
                trained = with_weights(self._problem, self._folder / str(cell.weights))
                runner, batches = self._runner(cell), inference_batches(sample_inputs(trained))
                path = (self._folder / str(record.path)).absolute()
                try:
                    cell.inference += runner.call(
                        worker_only.running.time_inference, path, batches, runner.setup
                    )
                except (WorkerError, Unsupported) as error:
                    record.status, record.reason = "failed", f"while timing inference: {error}"
                    record.cause = cause_of(error)
            self._keep(cell)
            self._listener.exported(cell)
        with suppress(OSError):
            (self._folder / "checkpoints").rmdir()
