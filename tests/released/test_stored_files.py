"""Results, a gate's file, weights and specs that the first release wrote still open, whole."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from pydantic import TypeAdapter

import stepmark
from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.specs.baseline import NOT_MEASURED, judge_against
from stepmark.reports.render.gate_report import write_gate
from stepmark.reports.render.write import write_reports
from stepmark.suite.storage.gate_results import Gate
from stepmark.suite.storage.results_file import read_results, write_results

STORED = Path(__file__).parent / "stored"
EXAMPLES = Path(__file__).parents[2] / "examples"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


RESULTS = read(STORED / "run/results.json")
HASHES = read(STORED / "hashes.json")
PREDICTIONS = read(STORED / "predictions.json")


def lost(old, new, place=""):
    """The places of the values in `old` that `new` lacks or has changed. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}/{key}" for key in old if key not in new]
        return gone + [p for key in old if key in new for p in lost(old[key], new[key], f"{place}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), place)
    return [] if old == new else [place]


def command_line(*arguments, folder):
    command = [sys.executable, "-m", "stepmark", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_lost_value_is_noticed():
    old = {"a": [{"b": 1, "c": None}], "d": [1, 2], "e": 0}
    assert lost(old, {"a": [{"b": 2}], "d": [1], "e": 0, "f": 0}) == ["/a/0/c", "/a/0/b", "/d"]


def test_results_lose_nothing_when_read_and_written(tmp_path):
    write_results(read_results(STORED / "run"), tmp_path / "results.json")
    assert lost(RESULTS, read(tmp_path / "results.json")) == []


def test_their_report_states_no_ratio(tmp_path):
    write_reports([("run", read_results(STORED / "run"))], tmp_path)
    for name in ("report.html", "summary.md"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "No ratio was measured" in text and "equation" in text


def test_they_load_as_dataframes():
    frames, cells = stepmark.load_results(STORED / "run"), RESULTS["cells"]
    assert len(frames.cells) == 8 and set(frames.cells["status"]) == {"ok"}
    assert frames.steps["seconds"].tolist() == [each for cell in cells for each in cell["step_seconds"]]
    assert frames.history["step"].tolist() == [point["step"] for cell in cells for point in cell["history"]]
    errors = [cell["metrics"]["relative_l2"] for cell in cells if cell["metrics"]]
    assert frames.cells["relative_l2"].dropna().tolist() == errors and len(errors) == 4
    assert len(frames.inference) == sum(len(cell["inference"]) for cell in cells) > 0
    assert len(frames.parity) > 0 and frames.parity["passed"].all()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "same"), (10, "slower")])
def test_they_serve_as_a_baseline(factor, verdict):
    gate, fresh = Gate(), read_results(STORED / "run")
    for cell in fresh.cells:
        cell.spec_hash = stepmark.load_spec(STORED / f"specs/{cell.model}.toml").hash
        cell.step_seconds = [factor * seconds for seconds in cell.step_seconds]
    judge_against(gate, read_results(STORED / "run"), fresh, Thresholds.parse(300, [], {}), lambda cell: True)
    assert [(each.verdict, each.reason) for each in gate.benchmarks] == [(verdict, NOT_MEASURED)] * 8
    assert [each.ratio for each in gate.benchmarks] == pytest.approx([factor] * 8)
    checks = [check for each in gate.benchmarks for check in each.checks]
    assert {check.subject for check in checks if check.passed} == {"memory", "accuracy", "parity", "export"}
    assert all(check.passed for check in checks)


def test_an_unfinished_run_is_resumed_by_its_stored_command(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    [undone] = [
        cell
        for cell in RESULTS["cells"]
        if (cell["model"], cell["backend"], cell["mode"]) == ("table", "pytorch", "eager")
    ]
    unfinished = RESULTS | {"cells": [cell for cell in RESULTS["cells"] if cell is not undone]}
    (tmp_path / "run/results.json").write_text(json.dumps(unfinished))
    command_line("run", "--resume", "--out", "run", "--processes", "1", folder=tmp_path)
    *kept, added = read(tmp_path / "run/results.json")["cells"]
    assert lost(unfinished["cells"], kept) == []
    assert (added["spec_hash"], added["parity"]["status"]) == (undone["spec_hash"], "ok")
    assert added["first_losses"] == pytest.approx(undone["first_losses"], rel=1e-4)


def test_a_gates_file_loses_nothing_and_renders(tmp_path):
    stored = read(STORED / "gate.json")
    write_gate(TypeAdapter(Gate).validate_python(stored), tmp_path)
    assert lost(stored, read(tmp_path / "gate.json")) == []
    [benchmark] = stored["benchmarks"]
    assert benchmark["pairs"] and benchmark["checks"]
    for name in ("gate.html", "gate.md", "gate.xml"):
        assert benchmark["name"] in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("model", "backend"), [("equation", "mindspore"), ("table", "pytorch"), ("images", "mindspore")]
)
def test_weights_predict_what_they_did_under_the_other_framework(model, backend, tmp_path):
    stored, out = PREDICTIONS[model], tmp_path / "model.onnx"
    options = ("--backend", backend, "--weights", STORED / stored["weights"], "--out", out)
    command_line("export", STORED / f"specs/{model}.toml", *options, folder=tmp_path)
    [y] = onnxruntime.InferenceSession(out).run(["y"], {"x": np.float32(stored["x"])})
    np.testing.assert_allclose(y, stored["y"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("kind", "folder"), [("specs", STORED / "specs"), ("examples", EXAMPLES)])
def test_spec_files_keep_their_hashes(kind, folder):
    assert {name: stepmark.load_spec(folder / name).hash for name in HASHES[kind]} == HASHES[kind]


def test_reference_models_keep_their_hashes():
    assert {name: stepmark.load_spec(name).hash for name in HASHES["models"]} == HASHES["models"]
