"""Runs a user's pytest-benchmark tests in a worker, and hands each benchmarked call over to the gate.

pytest keeps the main thread, as tests expect, so it can't answer the worker's own requests. The gate's orders
come through a named pipe instead, and each is answered with one event.
"""

from __future__ import annotations

import cProfile
import os
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import IO, Any

import pytest
from _pytest.mark import deselect_by_keyword
from pytest_benchmark.fixture import BenchmarkFixture

from stepmark.backends.process import wire
from stepmark.backends.process.serving import emit
from stepmark.backends.user_code.loaded_files import ImportWatch
from stepmark.backends.user_code.own_code import label, use_tree
from stepmark.backends.user_code.pytest_items import (
    ItemRun,
    admitting_benchmarks,
    is_marked,
    may_ask_for_fixture,
    takes_fixture,
)
from stepmark.backends.user_code.pytest_messages import (
    Agenda,
    Collected,
    Measured,
    Order,
    OutsideTest,
    Proceed,
    Ready,
    Reply,
    TakeTurn,
    TurnTaken,
)

# Settings in a user's addopts that would turn benchmarks off, move them elsewhere, trace them or save them.
_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(["benchmark_skip", "benchmark_disable", "benchmark_autosave", "benchmark_save"], False),
    **dict.fromkeys(["benchmark_json", "benchmark_histogram", "benchmark_compare_fail", "xmlpath"]),
    "benchmark_compare": [],
    "benchmark_only": False,
    "numprocesses": 0,
    "dist": "no",
    "no_cov": True,
    "maxfail": 0,
    "timeout": 0,
}


@dataclass
class Subject:
    """A benchmarked call. A step is one of pytest-benchmark's rounds."""

    fixture: Any
    target: Callable[..., Any]
    args: Any
    kwargs: Any
    setup: Callable[[], Any] | None = None
    teardown: Callable[..., Any] | None = None
    iterations: int = 1
    result: Any = None

    def time_steps(self, steps: int, profiler: cProfile.Profile | None = None) -> float:
        if self.setup or self.teardown:
            seconds = sum(self._time_calls(self.iterations, profiler) for _ in range(steps))
        else:
            seconds = self._time_calls(steps * self.iterations, profiler)
        self.fixture.stats.update(seconds / steps)
        return seconds

    def _time_calls(self, calls: int, profiler: cProfile.Profile | None) -> float:
        args, kwargs = (self.setup and self.setup()) or (self.args, self.kwargs)
        # The fixture's runner keeps to the test's own timer and `disable_gc`.
        runner = self.fixture._make_runner(self.target, args, kwargs)
        if profiler:
            profiler.enable()
        try:
            seconds = runner(range(calls - 1)) if calls > 1 else 0.0
            last, self.result = runner(None)
        finally:
            if profiler:
                profiler.disable()
        if self.teardown:
            self.teardown(*args, **kwargs)
        return float(seconds + last)

    def profile(self, steps: int) -> dict[str, float]:
        """Each function's own seconds, with those of the built-ins that it calls."""
        profiler = cProfile.Profile(builtins=False)
        self.time_steps(steps, profiler)
        # Lines move and folders differ between the sides; modules' names stay.
        modules = {getattr(module, "__file__", None): name for name, module in list(sys.modules.items())}
        seconds: defaultdict[str, float] = defaultdict(float)
        for entry in profiler.getstats():
            code: Any = entry.code
            module = modules.get(code.co_filename, Path(code.co_filename).stem)
            name = f"{module}.{getattr(code, 'co_qualname', code.co_name)}"
            # Where a built-in is benchmarked, the function that calls it is the fixture's.
            seconds[_name_of(self.target) if module == BenchmarkFixture.__module__ else name] += (
                entry.inlinetime
            )
        return dict(seconds)


def _name_of(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return ".".join(filter(None, (getattr(named, "__module__", None), named.__qualname__)))


def _outcome(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str]:
    if isinstance(report.longrepr, tuple):
        return report.outcome, report.longrepr[2].removeprefix("Skipped: ")
    lines = report.longreprtext.splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return report.outcome, (errors or lines[-1:] or ["no reason given"])[0][:600]


def _versions() -> dict[str, str]:
    """Of Python, and of the packages that the tests have imported."""
    found = {
        name: getattr(module, "__dict__", {}).get("__version__")
        for name, module in list(sys.modules.items())
        if "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names
    }
    versions = {name: str(version) for name, version in found.items() if isinstance(version, str)}
    return {"python": platform.python_version(), **versions}


class GatePlugin:
    """A pytest plugin."""

    def __init__(
        self, orders: IO[bytes], trees: tuple[Path, Path] | None, watch: ImportWatch, has_keyword: bool
    ) -> None:
        self._orders, self._trees, self._cwd = orders, trees, Path.cwd()
        self._watch, self._has_keyword = watch, has_keyword
        self._asked_for: list[pytest.Item] = []
        self._uncollected: dict[str, tuple[str, str]] = {}
        self._trial = ItemRun("", "")

    def _name(self, node: pytest.Item | pytest.Collector) -> str:
        """Its id from the working directory, since pytest's root may differ between the sides."""
        return label(node.path, self._cwd, self._trees) + "".join(node.nodeid.partition("::")[1:])

    def _answer(self, reply: Reply) -> Order:
        """Answers the last order, and waits for the next."""
        if not isinstance(reply, TurnTaken):
            emit(self._watch.news())
        emit(reply)
        return wire.receive(self._orders)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, Any]:
        vars(early_config.known_args_namespace).update(_OVERRIDES)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OVERRIDES, markexpr=admitting_benchmarks(config.option.markexpr))
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, Any, Any]:
        collected = list(items)
        result = yield
        if self._has_keyword:  # the gate's own -k, which replaces one in addopts
            deselect_by_keyword(collected, config)
        self._asked_for = collected
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.argname == "benchmark":
            self._trial.fixture = value
        return value

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed:
            self._uncollected[self._name(collector)] = _outcome(report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._trial.outcomes.append(_outcome(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {
            self._name(item): item
            for item in session.items
            if takes_fixture(item) or is_marked(item) or may_ask_for_fixture(item)
        }
        benchmarks = [self._name(item) for item in self._asked_for if takes_fixture(item) or is_marked(item)]
        deselected = [name for name in benchmarks if name not in items]
        order = self._answer(Collected(list(items), deselected, self._uncollected, _versions()))
        plan = order.runs if isinstance(order, Agenda) else []
        order = self._answer(OutsideTest())
        for (test, name), (following, _) in zip(plan, [*plan[1:], ("", "")], strict=False):
            if order is not Proceed.START_TEST:
                break
            item, self._trial = items[test], ItemRun(test, name)
            # A test that runs again needs its fixtures torn down first.
            nextitem = None if following == test else items.get(following)
            item.ihook.pytest_runtest_protocol(item=item, nextitem=nextitem)
            order = self._answer(OutsideTest(*self._trial.outcome(item)))
        return True

    def serve(self, subject: Subject, rounds: int | None, repeatable: bool) -> Any:
        """Stands in for the fixture's own measuring, until the gate lets the test go on."""
        subject.fixture._make_stats(subject.iterations)
        name = self._trial.add_measurement(subject.fixture)
        if self._trial.timed == self._trial.test:
            emit(Measured(name))
        if name == self._trial.timed:
            order = self._answer(Ready(rounds, repeatable))
            while isinstance(order, TakeTurn):
                order = self._answer(TurnTaken(getattr(subject, order.method)(order.steps)))
        if not subject.fixture.stats.stats.data:
            subject.time_steps(rounds or 1)
        return subject.result


def _call(fixture: Any, host: GatePlugin, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return host.serve(Subject(fixture, target, args, kwargs), None, True)


def _pedantic(
    fixture: Any, host: GatePlugin, target: Any, rounds: int, warmup_rounds: int, **call: Any
) -> Any:
    call["kwargs"] = call["kwargs"] or {}
    subject = Subject(fixture, target, **call)
    for _ in range(warmup_rounds):
        subject._time_calls(subject.iterations, None)
    # One call with no setup may use its input up, as sorting in place does.
    repeatable = bool(subject.setup) or (rounds + warmup_rounds) * subject.iterations > 1
    return host.serve(subject, rounds, repeatable)


def run(arguments: list[str], pipe: Path, trees: tuple[Path, Path] | None, has_keyword: bool) -> int:
    """`trees` are the working tree and this side's, where the sides are revisions."""
    sys.dont_write_bytecode = True  # the working tree stays as it is
    watch = ImportWatch()
    sys.path.append(os.getcwd())
    if trees:
        use_tree(*trees)
    with pipe.open("rb") as orders:
        host = GatePlugin(orders, trees, watch, has_keyword)
        BenchmarkFixture._raw = partialmethod(_call, host)  # type: ignore[method-assign,assignment]
        BenchmarkFixture._raw_pedantic = partialmethod(_pedantic, host)  # type: ignore[method-assign,assignment]
        return int(pytest.main(arguments, plugins=[host]))
