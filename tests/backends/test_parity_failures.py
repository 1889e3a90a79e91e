"""A reference that fails is never a pass, and never the fault of the cell that is being checked."""

import os

import pytest
from faults import Bench as Workers
from faults import problem_of
from toy_runs import PLUGIN, TOY, cells_in

from stepmark.backends import worker_only

pytest_plugins = ["toy_runs"]

PARITY = ("parity", "line.toml", "--backend", "toy", "--device", "cpu", "--mode", "eager")


@pytest.fixture
def break_reference(monkeypatch):
    def plant(fault):
        monkeypatch.setattr(worker_only, "trajectory", worker_only.NamesIn("planters.reference"))
        monkeypatch.setenv("REFERENCE_FAULT", fault)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (PLUGIN, PLUGIN.parent))))

    return plant


@pytest.mark.parametrize(
    ("how", "cause", "code"),
    [
        ("raises", "broke", 4),
        ("crashes", "broke", 4),
        ("misreads", "broke", 4),
        ("refuses", "unsupported", 0),
        ("lacks", "not_installed", 0),
    ],
)
def test_a_reference_that_cannot_be_built_gives_its_cause(bench, break_reference, how, cause, code):
    break_reference(f"reference {how}")
    bench.set(TOY_MISSING="")
    assert bench.stepmark("run", *TOY, "--mode", "eager", "--out", "out")[0] == code
    (cell,) = cells_in("out")
    assert (cell.status, cell.parity.status, cell.parity.cause) == ("ok", "unchecked", cause)
    found, printed = bench.stepmark(*PARITY)
    assert found == code and cell.parity.reason in printed


def test_a_reference_that_crashes_during_a_check_is_exit_4(bench, break_reference):
    break_reference("probes crashes")
    bench.set(TOY_MISSING="")
    code, printed = bench.stepmark(*PARITY)
    assert code == 4
    assert "unchecked" in printed and "the float64 reference broke: the worker was killed" in printed


def test_a_mismatch_stands_where_the_reference_breaks_while_placing_it(break_reference):
    break_reference("single_update raises")
    with Workers() as workers:
        found = workers.parity("pytorch eager", problem_of("long"), "planters.planting:RateCut.plant")
    assert (found.status, found.cause) == ("mismatch", "broke")
    assert found.reason.endswith("the float64 reference broke: RuntimeError: planted in the reference")
