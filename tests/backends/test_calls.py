"""Calls to workers: what mypy rejects, and that what it checks is what the worker is asked for."""

import ast
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from stepmark.backends import worker_only
from stepmark.backends.process.calls import ByName
from stepmark.backends.process.serving import emit
from stepmark.backends.process.worker import Worker, WorkerTimeout

ROOT = Path(__file__).parents[2]
# Each line with a comment must give that error, and no other line any.
CALLS = """
from stepmark.backends import worker_only
from stepmark.backends.process.worker import Worker
from stepmark.backends.session import Session, start
from stepmark.suite.adapter import Setup
from stepmark.suite.measure.parity import Examiner, Update
from stepmark.suite.spec.problem import Problem

def use(worker: Worker, problem: Problem, setup: Setup, update: Update) -> None:
    session = worker.within(5).create(Session, problem, setup)
    seconds: float = session.call(Session.time_steps, 5)
    session.call(Session.examine, Examiner.step, update)[0].passed
    worker.call(worker_only.trajectory.reference, problem)
    session.call(Session.time_step, 5)  # attr-defined
    session.call(Session.time_steps, "5")  # arg-type
    session.call(Session.time_steps)  # call-arg
    session.call(Examiner.step, update)  # arg-type
    session.call(Session.examine, Examiner.step, 5)  # arg-type
    session.reporting(print).call(Session.train).weight  # attr-defined
    session.call(Session.time_steps, 5).upper()  # attr-defined
    worker.create(Session, setup, setup)  # arg-type
    worker.call(start, problem)  # arg-type
    worker.call("stepmark.backends.session:start", setup)  # arg-type
    worker.call(worker_only.trajectory.probe, problem)  # attr-defined
    worker.call(worker_only.trajectory.reference, setup)  # arg-type
"""


def test_mypy_rejects_a_wrong_name_argument_or_use_of_the_result(tmp_path):
    (tmp_path / "stepmark").mkdir()
    (tmp_path / "stepmark" / "__init__.py").touch()
    for folder in ("backends", "suite"):
        (tmp_path / "stepmark" / folder).symlink_to(ROOT / folder)
    (tmp_path / "calls.py").write_text(CALLS)
    # Reading the installed packages' types would take most of the time.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "calls.py"], cwd=tmp_path, capture_output=True, text=True
    )
    found = set(re.findall(r"^calls.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE))
    lines = enumerate(CALLS.splitlines(), 1)
    expected = {(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line}
    assert found == expected, done.stdout + done.stderr


def test_each_stand_in_names_the_module_that_mypy_sees():
    [branch] = [n for n in ast.parse(Path(worker_only.__file__).read_text()).body if isinstance(n, ast.If)]
    seen = {
        alias.asname or alias.name: f"{node.module}.{alias.name}:f"
        for node in branch.body
        for alias in node.names
    }
    assert {name: getattr(worker_only, name).f.name for name in worker_only.__all__} == seen


def test_the_parent_loads_nothing_that_is_for_workers():
    script = (
        "import sys, stepmark.api, stepmark.cli.doctor_command, stepmark.gate.compare; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "stepmark.backends.worker_only" in loaded
    assert {"torch", "mindspore", "onnx", "onnxruntime", "pytest_benchmark"}.isdisjoint(loaded)


def test_keywords_events_and_time_limits_reach_the_worker():
    with Worker() as worker:
        assert worker.call(statistics.quantiles, [1, 2, 3], n=2) == [2]
        counter = worker.create(Counter, a=1, b=2)
        assert counter.call(Counter.most_common, n=1) == counter.call(ByName("most_common"), 1) == [("b", 2)]
        events = []
        worker.reporting(events.append).within(60).call(emit, "heard")
        worker.call(emit, "unheard")
        assert events == ["heard"]
        sleeper = worker.create(ByName("threading:Event"))
        assert sleeper.call(ByName("wait"), timeout=0) is False  # the method's own keyword
        with pytest.raises(WorkerTimeout):
            worker.within(0.05).reporting(print).call(time.sleep, 60)


@pytest.mark.parametrize("function", [lambda: 1, Counter().most_common, partial(int, 1), "os:getpid"])
def test_what_a_worker_could_not_import_is_refused(function):
    with Worker() as worker, pytest.raises(TypeError, match="can't import"):
        worker.call(function)
