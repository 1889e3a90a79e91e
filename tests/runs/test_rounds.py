"""A run times its cells in rounds of fresh processes, and states only what those measured."""

import json
import signal
from io import StringIO
from pathlib import Path
from statistics import fmean

import pytest
from rich.console import Console
from toy_runs import TOY, cells_in, wait_until

from stepmark.backends.launch import worker_environment
from stepmark.gate.specs.spec_hosts import Selection
from stepmark.reports.analysis.comparisons import against_eager
from stepmark.reports.analysis.workloads import workloads_of
from stepmark.runs import progress
from stepmark.runs.selection import exit_code
from stepmark.settings.options import Options
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.records.machine import has_avx512
from stepmark.suite.storage.results_file import read_results

pytest_plugins = ["toy_runs"]


def paced(bench, eager, compiled, **options):
    bench.set(TOY_PACE=json.dumps({"eager": eager, "compiled": compiled}))
    return bench.run("out", **{"processes": None, "export": False} | options)


def gain():
    [workload] = workloads_of(read_results(Path("out")))
    return against_eager(workload, workload.groups[-1])


def test_a_process_that_is_eight_times_slower_moves_neither_the_ratio_nor_the_step_time(bench):
    eager, compiled = paced(bench, [32e-3, 4e-3, 4e-3, 4e-3, 4e-3], [1e-3])
    assert [each.id for each in eager.rounds] == [each.id for each in compiled.rounds]
    assert [fmean(each.step_seconds) for each in eager.rounds] == pytest.approx([32e-3, *[4e-3] * 4])
    assert fmean(eager.step_seconds) == pytest.approx(4e-3)
    assert gain().ratio.ratio == pytest.approx(4) and gain().ratio.high < 4.1
    bench.assert_clean()


def test_a_wide_interval_gets_more_rounds(bench):
    paced(bench, [2e-3, 4e-3, 8e-3], [1e-3])
    assert gain().rounds == 9 and gain().ratio.low < 3 < 5 < gain().ratio.high


def test_seeds_share_out_the_rounds_and_never_a_process(bench):
    cells = paced(bench, [4e-3], [1e-3], seeds=3)
    assert {len(cell.rounds) for cell in cells} == {2} and gain().rounds == 6
    assert Path(f"{bench.mark}-eager").read_text() == "." * 6


def test_a_crash_in_a_later_round_fails_its_cell_alone(bench):
    cells = paced(bench, [4e-3, "crash", 4e-3], [1e-3], variants=[{"batch": 8}])
    assert [cell.status for cell in cells] == ["failed", "ok"] and "SIGABRT" in cells[0].reason
    assert len(cells[1].rounds) == 3 and exit_code(cells, Options()) == 4


def test_too_few_rounds_give_no_ratio_until_the_run_is_resumed(bench):
    paced(bench, [4e-3], [1e-3], processes=2)
    assert gain().ratio is None and "not measured: 2 rounds" in gain().remark
    bench.run("out", resume=True, processes=None, export=False)
    assert gain().rounds == 5


def test_an_interrupted_run_reports_what_it_has(bench):
    command = ("-m", "stepmark", "run", *TOY, "--seeds", "2", "--out", "out")
    parent = bench.start(*command, environment={"TOY_FAULT": "hang compiled 1"})
    bench.await_fault(parent)
    parent.send_signal(signal.SIGINT)
    assert parent.wait() == 130
    assert not read_results(Path("out")).complete
    assert "incomplete: the run was interrupted" in Path("out/report.html").read_text()
    assert bench.stepmark("run", "--resume", "--out", "out")[0] == 0
    assert "incomplete" not in Path("out/report.html").read_text()


def test_a_log_is_never_silent_for_long(monkeypatch):
    monkeypatch.setattr(progress, "TERMINAL_PERIOD", 0.01)
    monkeypatch.setattr(progress, "LOG_PERIOD", 0.02)
    log = StringIO()
    with progress.Terminal(Console(file=log)) as terminal:
        terminal.working("deep: checking parity")
        wait_until(lambda: log.getvalue().count("deep: checking parity") > 2, 30)


@pytest.mark.parametrize("mode", MODES)
def test_both_modes_of_mindspore_get_its_settings_unless_stock(mode, monkeypatch):
    names = {"MS_DEV_HOST_BLOCKING_RUN", *["ONEDNN_MAX_CPU_ISA"] * has_avx512()}
    for name in names:
        monkeypatch.delenv(name, raising=False)
    tuned, stock = (worker_environment(Setup("mindspore", mode, "cpu", 1, stock=s)) for s in (False, True))
    assert tuned.keys() - stock.keys() == names


def test_the_gates_eager_cells_stay_stock():
    entries = Selection(Options(["mindspore"])).entries(["linear-line"]).values()
    assert {entry.setup.mode: entry.setup.stock for entry in entries} == {"eager": True, "compiled": False}


def test_stock_is_recorded(bench):
    assert bench.stepmark("run", *TOY, "--stock", "--out", "out")[0] == 0
    assert all(cell.stock for cell in cells_in("out"))
    assert "stock settings" in Path("out/report.html").read_text()
