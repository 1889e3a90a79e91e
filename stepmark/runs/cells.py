"""One cell, from the parent's side: its worker, its clock, and its record."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

from stepmark.backends.process import scheduler
from stepmark.backends.process.calls import Remote, WorkerRequest
from stepmark.backends.process.worker import Worker, WorkerTimeout
from stepmark.backends.session import Session, start
from stepmark.runs.folders import cell_file
from stepmark.runs.parity_judge import Judge, Tell
from stepmark.runs.pool import SILENCE_SECONDS, WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import Diverged, Unsupported, WorkerError
from stepmark.suite.measure.exports import Expectation, expectation, inference_batches, sample_inputs
from stepmark.suite.records.machine import describe
from stepmark.suite.records.results import Cell, Progress, Round
from stepmark.suite.spec.problem import Problem
from stepmark.suite.stats.ratios import without_extremes
from stepmark.suite.storage.weights_file import save_weights


def setup_of(cell: Cell, options: Options) -> Setup:
    assert cell.threads
    return Setup(cell.backend, cell.mode, cell.device, cell.threads, options.tf32, cell.stock)


class _Clocked(scheduler.KeptStopped):
    """Only the time that the cell's own worker is busy counts against --timeout."""

    def __init__(self, worker: Worker, seconds: float | None) -> None:
        super().__init__(worker)
        self._seconds_left = seconds

    def send(self, request: WorkerRequest) -> Any:
        started = monotonic()
        try:
            return super().send(request._replace(timeout=self._seconds_left))
        finally:
            if self._seconds_left is not None:
                self._seconds_left = max(0.0, self._seconds_left - (monotonic() - started))


class CellRun:
    """Whatever goes wrong in a method ends up in the cell's status, and costs no other cell."""

    def __init__(
        self, pool: WorkerPool, cell: Cell, folder: Path | None, worker: Worker | None = None
    ) -> None:
        self.cell, self._options, self._folder = cell, pool.options, folder
        self._setup = setup_of(cell, self._options)
        if folder:
            cell.log = cell_file(cell, "logs", ".log")
        self._worker = worker or pool.start(self._setup, log=folder and folder / str(cell.log))
        self._clocked = _Clocked(self._worker, self._options.timeout)
        self._opened: Remote[Session] | None = None
        self._block_steps = 0
        self._blocks: list[float] = []

    @contextmanager
    def _guarded(self, doing: str) -> Iterator[None]:
        cell = self.cell
        try:
            yield
        except Unsupported as error:
            cell.status, cell.reason = "unsupported", str(error)
        except Diverged as error:
            cell.status, cell.reason, cell.diverged_at_step = "failed", str(error), error.args[0]
        except WorkerTimeout:
            limit = self._options.timeout or SILENCE_SECONDS
            cell.status, cell.reason = (
                "timeout",
                f"ran out of time ({limit:g} s) while {doing}; --timeout sets the limit",
            )
        except WorkerError as error:
            cell.status, cell.reason = "failed", f"while {doing}: {error}"

    @property
    def _session(self) -> Remote[Session]:
        assert self._opened
        return self._opened

    def start(self) -> None:
        with self._guarded("starting"):
            self.cell.versions, self.cell.device_name = self._start()

    def _start(self) -> tuple[dict[str, str], str | None]:
        scheduler.make_freezable(self._clocked)
        return self._clocked.call(start, self._setup)

    def reopen(self, problem: Problem) -> bool:
        """For a later round. Tells whether the worker can time what the first one did, which it can't if a
        run is resumed with other versions or on another machine."""
        cell = self.cell
        with self._guarded("starting another process to time"):
            if self._start() == (cell.versions, cell.device_name) and describe()[0] == cell.machine:
                self._opened = self._clocked.create(Session, problem, self._setup)
                return self._session.call(Session.warm_up).choices == cell.choices
        return False

    def release(self) -> None:
        """Frees the model's memory in a worker that goes on to others."""
        if self._opened and self.cell.status == "ok":
            with self._guarded("timing"):
                self._opened.release()

    def check(self, problem: Problem, judge: Judge, tell: Tell, thorough: bool = False) -> None:
        cell = self.cell
        with self._guarded("building the step"):
            self._opened = self._clocked.create(Session, problem, self._setup)
            facts = self._session.call(Session.warm_up)
            cell.choices, cell.compile_seconds = facts.choices, facts.compile_seconds
            cell.first_losses = self._session.call(Session.first_losses)
        if cell.status == "ok":
            with self._guarded("checking parity"):
                started = monotonic()
                cell.parity = judge.judge(self._session, self._setup, cell.first_losses, thorough, tell)
                cell.parity.seconds = monotonic() - started

    def start_timing(self) -> float:
        """Returns the seconds that a block takes, or 0 where the cell is not sound."""
        if self.cell.status == "ok":
            with self._guarded("timing"):
                self._session.call(Session.reset_peak_memory)
                self._block_steps, seconds = self._session.call(Session.size_block)
                return seconds
        return 0

    def time_block(self) -> None:
        if self.cell.status == "ok":
            with self._guarded("timing"):
                seconds = self._session.call(Session.time_steps, self._block_steps)
                self._blocks.append(seconds / self._block_steps)

    def end_timing(self, round_id: str) -> None:
        cell = self.cell
        if cell.status != "ok":
            return
        cell.rounds = [*cell.rounds, Round(round_id, self._block_steps, self._blocks)]
        typical = without_extremes(cell.rounds, lambda each: fmean(each.step_seconds))
        cell.step_seconds = [seconds for each in typical for seconds in each.step_seconds]
        if len(cell.rounds) == 1:  # a later round's process has held other models
            cell.steps_per_block = self._block_steps
            with self._guarded("timing"):
                cell.peak_memory_bytes = self._session.call(Session.peak_memory)
                cell.peak_device_memory_bytes = self._session.call(Session.peak_device_memory)

    def train(self, problem: Problem, on_progress: Callable[[Progress | None], None]) -> Expectation | None:
        """Returns what the trained model gives, for its export to be held against."""
        assert self._folder
        cell, spec = self.cell, problem.spec
        checkpoint = self.checkpoint(self._folder, cell)
        if not self._options.resume:
            checkpoint.unlink(missing_ok=True)
        with self._guarded("training"):
            trained = self._session.reporting(on_progress).call(
                Session.train, checkpoint, self._options.checkpoint_every
            )
            x = sample_inputs(problem)
            expected = expectation(problem, x, self._session.call(Session.predict, x))
            cell.picture = self._session.call(Session.picture, trained.weights)
            if self._options.inference:
                cell.inference = self._session.call(
                    Session.time_inference, trained.weights, inference_batches(x)
                )
            weights = cell_file(cell, "weights", ".safetensors")
            save_weights(problem, trained.weights, self._folder / weights)
            cell.weights, cell.metrics, cell.history = weights, trained.metrics, trained.record.history
            cell.train_seconds, cell.seconds_to_target = (
                trained.record.seconds,
                trained.record.seconds_to_target,
            )
            cell.residuals = trained.residuals
            cell.target_met = spec.meets_target(trained.metrics) if spec.target else None
            return expected
        return None

    @staticmethod
    def checkpoint(folder: Path, cell: Cell) -> Path:
        return (folder / cell_file(cell, "checkpoints", f"-{cell.spec_hash}.npz")).absolute()

    def close(self) -> None:
        self._worker.close()
