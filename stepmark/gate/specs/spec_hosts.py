"""Keeps specs ready to be timed in a worker, for the gate and for the pytest plugin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stepmark.backends import launch
from stepmark.backends.process.calls import Remote
from stepmark.backends.process.scheduler import make_freezable
from stepmark.backends.process.worker import Worker
from stepmark.backends.registry import REFERENCE_BACKEND, backend_names
from stepmark.backends.session import Session
from stepmark.backends.user_code.loaded_files import ImportWatch
from stepmark.backends.user_code.own_code import Redirect, use_tree
from stepmark.gate.pairs.players import Player
from stepmark.gate.pairs.sides import OWN_PACKAGE, Side
from stepmark.gate.specs.checks import benchmark_name
from stepmark.runs.pool import SILENCE_SECONDS, WorkerPool
from stepmark.runs.selection import asked_slots
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.specs import load_specs
from stepmark.suite.spec import Spec
from stepmark.suite.spec.captured import CapturedNetwork, ModuleSource
from stepmark.suite.spec.problem import Problem

# So that an upgrade shows what the framework's users would get.
STOCK_MODES = ("eager",)


@dataclass(frozen=True)
class SpecBenchmark:
    """One benchmark, as one side's stepmark would run it."""

    problem: Problem
    setup: Setup
    environment: Mapping[str, str]

    @property
    def spec(self) -> Spec:
        return self.problem.spec


class _SideCapture:
    """Captures modules from one side's own code, wherever the spec that names them lies."""

    def __init__(self, pool: WorkerPool, side: Side) -> None:
        self._pool, self._side = pool, side
        self._imports: Remote[ImportWatch] | None = None

    def _own(self, path: str) -> str:
        trees = self._side.trees
        return (trees and trees[0] != trees[1] and Redirect(*trees).moved(path)) or path

    def __call__(self, source: ModuleSource) -> CapturedNetwork:
        side = self._side
        if side.trees and not self._imports:
            worker = self._pool.framework(REFERENCE_BACKEND)
            self._imports = worker.create(ImportWatch)
            worker.call(use_tree, *side.trees)
        place, _, name = source.target.rpartition(":")
        target = f"{self._own(place) if place.endswith('.py') else place}:{name}"
        weights = source.weights and self._own(source.weights)
        network = self._pool.capture(replace(source, target=target, folder=str(side.cwd), weights=weights))
        if self._imports:
            side.loaded.update(self._imports.call(ImportWatch.news))
        return network


@dataclass(frozen=True)
class Selection:
    options: Options
    full: bool = False
    data_dir: Path | None = None
    threads: int | None = None  # for timing; None: as `stepmark run` chooses

    @property
    def devices(self) -> Sequence[str]:
        return self.options.devices or ("cpu",)

    def on(self, side: Side) -> Selection:
        own = dict.fromkeys(self.options.backends or backend_names(), side.python) if side.python else {}
        return replace(self, options=replace(self.options, pythons={**self.options.pythons, **own}))

    def entries(self, sources: Sequence[str], side: Side | None = None) -> dict[str, SpecBenchmark]:
        """With no `side`, modules are captured as this process finds them."""
        slots = asked_slots(replace(self.options, devices=self.devices))
        entries = {}
        with WorkerPool(replace(self.options, environment=side.environment if side else {})) as pool:
            capture = _SideCapture(pool, side) if side else pool.capture
            specs = load_specs(sources, full=self.full, data_dir=self.data_dir, capture=capture)
            problems = [pool.draw(spec, 0) for spec in specs]
        for spec, problem in zip(specs, problems, strict=True):
            for backend, mode, device in slots:
                threads = launch.choose_threads(spec, backend, mode, self.threads)
                setup = Setup(backend, mode, device, threads, stock=mode in STOCK_MODES)
                entry = SpecBenchmark(problem, setup, launch.worker_environment(setup))
                entries[benchmark_name(spec.name, backend, mode, device)] = entry
        return entries


@dataclass(frozen=True)
class Sessions:
    """Benchmarks that have one Setup on each side."""

    entries: Mapping[str, Mapping[str, SpecBenchmark]]  # by side, then by name
    options: Options
    opens_at_once: bool = True

    @property
    def title(self) -> str:
        return ", ".join(next(iter(self.entries.values())))

    def start(self, side: Side, environment: Mapping[str, str]) -> SessionHost:
        return SessionHost(self.entries.get(side.name, {}), self.options, side, environment)


class SessionHost:
    def __init__(
        self,
        entries: Mapping[str, SpecBenchmark],
        options: Options,
        side: Side,
        environment: Mapping[str, str],
    ) -> None:
        self.versions: dict[str, str] = {}
        self._entries, self._side, self._timeout = entries, side, options.timeout or SILENCE_SECONDS
        self._worker: Worker | None = None
        self._imports: Remote[ImportWatch] | None = None
        if first := next(iter(entries.values()), None):
            python = side.python or options.python(first.setup.backend)
            self._worker = Worker(
                python, {**environment, **first.environment, **side.environment}, package=side.package
            )

    @property
    def alive(self) -> bool:
        return not self._worker or self._worker.alive

    def collect(self) -> list[str]:
        return list(self._entries)

    def plan(self, names: Sequence[str]) -> None:
        if self._worker:
            make_freezable(self._worker)
            if self._side.trees:  # a backend may come from the user's repository
                if self._side.package == OWN_PACKAGE:  # or else stepmark itself is under test
                    self._imports = self._worker.create(ImportWatch)
                self._worker.call(use_tree, *self._side.trees)

    def open_session(self, name: str) -> Remote[Session]:
        """Compiled, and ready to be timed."""
        assert self._worker
        entry = self._entries[name]
        session = self._worker.within(self._timeout).create(Session, entry.problem, entry.setup)
        facts = session.call(Session.warm_up)
        if self._imports:
            self._side.loaded.update(self._imports.call(ImportWatch.news))
        choices = {"threads": entry.setup.threads, **facts.choices}
        self.versions |= facts.versions | {f"{name}, {key}": str(value) for key, value in choices.items()}
        return session

    def open(self, name: str) -> Player | None:
        if not (self._worker and (entry := self._entries.get(name))):
            return None
        session = self.open_session(name)
        return Player(self._side.name, self._worker.pid, session, one_thread=entry.setup.threads == 1)

    def finish(self) -> None:
        """A session needs no ending: it goes with its worker."""

    def close(self, gently: bool = False) -> None:
        if self._worker:
            self._worker.close()
