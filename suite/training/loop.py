"""The training loop: stages, learning curves, redrawn points and checkpoints."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from math import ceil, inf, isfinite
from pathlib import Path
from time import perf_counter
from zipfile import BadZipFile

import numpy as np

from stepmark.suite.adapter import LONGEST_PLAN, Adapter
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import Diverged, InputError
from stepmark.suite.files import replacing
from stepmark.suite.records.results import Progress
from stepmark.suite.spec.problem import Problem, generator
from stepmark.suite.training.scoring import Scorer
from stepmark.suite.training.stepping import Stepper

CURVE_POINTS = 100
CHECKPOINTS = 10
CANDIDATES_PER_POINT = 8


def check_finite(losses: Array, steps_before: int) -> None:
    if not (finite := np.isfinite(losses)).all():
        first = int(finite.argmin())
        raise Diverged(
            steps_before + first + 1, f"the loss became {'NaN' if np.isnan(losses[first]) else 'infinite'}"
        )


@dataclass
class Record:
    """How far training has come. With the arrays of a checkpoint, it is all that resuming needs."""

    step: int = 0
    seconds: float = 0.0
    seconds_to_target: float | None = None
    best_score: float = inf
    history: list[Progress] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Trained:
    weights: Arrays
    metrics: dict[str, float]
    record: Record
    compile_seconds: float
    residuals: dict[str, float] = field(default_factory=dict)  # the metric `residual` is their largest


class Training:
    def __init__(
        self,
        problem: Problem,
        adapter: Adapter,
        scorer: Scorer,
        checkpoint: Path | None = None,
        checkpoint_every: int | None = None,
        on_progress: Callable[[Progress | None], None] = lambda _: None,  # None: only a sign of life
    ) -> None:
        self._problem, self._spec, self._adapter, self._scorer = problem, problem.spec, adapter, scorer
        self._checkpoint, self._on_progress = checkpoint, on_progress
        self._curve_every = ceil(self._spec.steps / CURVE_POINTS)
        self._checkpoint_every = checkpoint_every or self._curve_every * CURVE_POINTS // CHECKPOINTS
        # Score as often as costs about a tenth of the training, by a count that no clock can change.
        affordable = 0.3 * self._spec.steps * self._spec.rows_per_step() / len(problem.test.x)
        self._score_every = self._curve_every * ceil(CURVE_POINTS / min(max(affordable, 4), 50))
        if self._spec.work_per_step / self._spec.rows_per_step() * len(problem.test.x) < 1e7:
            self._score_every = self._curve_every
        self._record = Record()
        self._points = problem.train.x
        self._best: Arrays = {}
        self._losses: list[float] = []
        self._compile_seconds = 0.0

    def run(self) -> Trained:
        weights, start = self._problem.weights, 0
        saved = self._load()
        for number, stage in enumerate(self._spec.stages):
            if self._record.step < start + stage.steps:
                stepper = Stepper(self._adapter, self._problem, number, saved or weights)
                if saved and self._record.step > start:
                    stepper.set_state(saved, self._record.step - start)
                weights, saved = self._run_stage(stepper, start), {}
            start += stage.steps
        residuals = self._scorer.relative_residuals(weights)
        metrics = self._scorer.metrics(residuals)
        if not all(map(isfinite, metrics.values())):
            raise Diverged(self._spec.steps, "the predictions stopped being finite")
        return Trained(
            {name: weights[name] for name in self._problem.weights},
            metrics,
            self._record,
            self._compile_seconds,
            residuals,
        )

    def _run_stage(self, stepper: Stepper, start: int) -> Arrays:
        record, stage = self._record, stepper.stage
        if self._spec.equation:
            self._adapter.set_points(self._points)
        self._warm_up(stepper)
        self._reseed(stepper)
        while stepper.step < stage.steps:
            redraw_every = stage.redraw_every or stage.steps
            pauses = [every - record.step % every for every in (self._curve_every, self._checkpoint_every)]
            count = min(
                *pauses, LONGEST_PLAN, redraw_every - stepper.step % redraw_every, stage.steps - stepper.step
            )
            started = perf_counter()
            losses = stepper.advance(count)
            check_finite(losses, record.step)
            record.step = start + stepper.step
            if stage.redraw_every and (stepper.step % redraw_every == 0 or stepper.step == stage.steps):
                self._redraw(stepper)
            record.seconds += perf_counter() - started
            self._losses.extend(losses.tolist())
            if record.step % self._curve_every == 0 or record.step == self._spec.steps:
                self._report(stepper)
            else:
                self._on_progress(None)
            if record.step % self._checkpoint_every == 0 and record.step < self._spec.steps:
                self._save(stepper)
                if stepper.step < stage.steps:
                    self._reseed(stepper)
        return stepper.settle()

    def _warm_up(self, stepper: Stepper) -> None:
        started = perf_counter()
        stepper.warm_up()
        self._compile_seconds += perf_counter() - started

    def _reseed(self, stepper: Stepper) -> None:
        """Not every framework can save its generator, so each checkpoint starts a stream of its own."""
        if self._spec.network.of_type("dropout"):
            self._adapter.reseed(
                int(generator(self._problem.seed, "dropout", self._record.step).integers(1, 2**31))
            )
            stepper.warm_up()

    def _redraw(self, stepper: Stepper) -> None:
        """Moves the equation's points to where the residual is large; at the end, keeps the best weights.

        The error jumps about after a redraw. So weights are judged by their loss with the residual on points
        that they never train on, and the known solution has no say.
        """
        assert self._spec.equation
        term, state = self._spec.equation.terms[0], stepper.settle()
        many = CANDIDATES_PER_POINT * term.points

        def squares(points: Array) -> Array:
            return self._scorer.residuals(state, points) ** 2 @ term.weights

        score = squares(self._problem.fresh_points(many, "judging")).mean() + self._scorer.condition_loss(
            state
        )
        if score < self._record.best_score:
            self._record.best_score, self._best = (
                float(score),
                {name: state[name] for name in self._problem.weights},
            )
        if stepper.step == stepper.stage.steps:
            stepper.set_state(state | self._best, stepper.step)
            self._record.best_score, self._best = inf, {}
            return
        candidates = self._problem.fresh_points(many, "candidates", self._record.step)
        size = np.sqrt(squares(candidates))
        check_finite(size.max(keepdims=True), self._record.step - 1)
        odds = size / (size.mean() or 1) + 1
        random = generator(self._problem.seed, "redraw", self._record.step)
        chosen = random.choice(many, term.points, replace=False, p=odds / odds.sum())
        self._points = np.vstack([candidates[chosen], self._points[term.points :]])
        stepper.set_points(self._points)

    def _report(self, stepper: Stepper) -> None:
        record, spec, metric = self._record, self._spec, None
        if record.step % self._score_every == 0 or record.step == spec.steps:
            weights, wanted = stepper.settle(), "residual" in (spec.metric, *spec.target)
            metrics = self._scorer.metrics(self._scorer.relative_residuals(weights) if wanted else {})
            metric = value if isfinite(value := metrics.get(spec.metric, inf)) else None
            if spec.target and record.seconds_to_target is None and spec.meets_target(metrics):
                record.seconds_to_target = record.seconds
        record.history.append(Progress(record.step, record.seconds, float(np.mean(self._losses)), metric))
        self._losses = []
        self._on_progress(record.history[-1])

    def _save(self, stepper: Stepper) -> None:
        if self._checkpoint:
            arrays = stepper.get_state() | {f"best.{name}": array for name, array in self._best.items()}
            arrays |= {
                "record": np.array(json.dumps(asdict(self._record)).encode()),
                "losses": np.array(self._losses),
            }
            arrays["every"] = np.array(self._checkpoint_every)
            if self._spec.equation:
                arrays["points"] = self._points
            with replacing(self._checkpoint) as draft:
                np.savez(draft, **arrays)  # type: ignore[arg-type]

    def _load(self) -> Arrays:
        if not (self._checkpoint and self._checkpoint.exists()):
            return {}
        try:
            with self._checkpoint.open("rb") as stream, np.load(stream) as file:
                saved = dict(file)
            record = json.loads(saved["record"].item())
            # Dropout's streams start at the checkpoints, so another interval would give other weights.
            self._checkpoint_every = int(saved["every"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise InputError(
                f"{self._checkpoint}: damaged ({type(error).__name__}); delete it to train from the start"
            ) from None
        self._record = Record(**record | {"history": [Progress(**point) for point in record["history"]]})
        self._points, self._losses = saved.get("points", self._points), saved["losses"].tolist()
        self._best = {name.removeprefix("best."): saved[name] for name in saved if name.startswith("best.")}
        return saved
