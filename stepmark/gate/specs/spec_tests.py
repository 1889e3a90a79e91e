"""The tests that `pytest --stepmark SPEC` adds."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest

from stepmark.backends.session import Session
from stepmark.gate.pairs.sides import Side
from stepmark.gate.specs.spec_hosts import Selection, SessionHost, SpecBenchmark
from stepmark.settings import config as settings
from stepmark.settings.options import Options, split_names
from stepmark.suite.errors import InputError, Unsupported


def _time_step(benchmark: Any, name: str, entry: SpecBenchmark, options: Options) -> None:
    with closing(SessionHost({name: entry}, options, Side("head", Path.cwd()), {})) as host:
        try:
            session = host.open_session(name)
        except Unsupported as error:
            setup = entry.setup
            named = {setup.backend, setup.device} & {*options.backends, *options.devices}
            (pytest.fail if named else pytest.skip)(str(error))
        benchmark.extra_info.update(host.versions, spec_hash=entry.spec.hash)
        if not benchmark.enabled:
            benchmark(lambda: session.call(Session.time_steps, 1))
            return
        # The worker's own clock leaves out the pipe. pytest-benchmark reads it as a timer that each round
        # moves on by one block's mean step time.
        blocks, steps = session.call(Session.step_times)
    clock = [0.0]
    remaining = iter(blocks)
    benchmark.extra_info["steps_per_round"] = steps
    benchmark._timer = lambda: clock[0]
    benchmark.cprofile = False
    benchmark.pedantic(lambda: clock.insert(0, clock[0] + next(remaining)), rounds=len(blocks))


class Models(pytest.Collector):
    def __init__(self, *, entries: dict[str, SpecBenchmark], options: Options, **node: Any) -> None:
        super().__init__(**node)
        self._entries, self._options = entries, options

    def _test(self, name: str, entry: SpecBenchmark) -> pytest.Function:
        def test(benchmark: Any) -> None:
            _time_step(benchmark, name, entry, self._options)

        item = pytest.Function.from_parent(self, name=name, callobj=test)
        item.add_marker(pytest.mark.benchmark(group=entry.spec.name))
        return item

    def collect(self) -> Iterator[pytest.Function]:
        return (self._test(name, entry) for name, entry in self._entries.items())


class SpecTests:
    """A pytest plugin."""

    def __init__(self, config: pytest.Config) -> None:
        if not config.pluginmanager.hasplugin("benchmark"):
            raise pytest.UsageError("--stepmark needs pytest-benchmark; install stepmark's `pytest` extra")
        given = config.option
        if given.stepmark_threads is not None and given.stepmark_threads < 1:
            raise pytest.UsageError("--stepmark-threads: must be at least 1")
        try:
            filters = map(split_names, (given.stepmark_backend, given.stepmark_mode, given.stepmark_device))
            backends, modes, devices = filters
            self._options = Options(
                backends, modes, devices, given.stepmark_threads, pythons=settings.interpreters()
            )
            self._entries = Selection(self._options, threads=given.stepmark_threads).entries(given.stepmark)
        except InputError as error:
            raise pytest.UsageError(str(error)) from error
        # Specs alone, unless files are named too.
        if config.args_source != pytest.Config.ArgsSource.ARGS:
            config.args = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        # Before the other plugins, so that -k and --benchmark-skip apply to these too.
        models = Models.from_parent(
            session, name="stepmark", nodeid="stepmark", entries=self._entries, options=self._options
        )
        items.extend(session.genitems(models))
        return (yield)
