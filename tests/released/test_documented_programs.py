"""Programs that follow the first release's docs run unchanged."""

import inspect
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest

import stepmark
from stepmark.suite.storage.results_file import read_results

PROGRAMS = Path(__file__).parent / "programs"
# Each name that docs/backends.md showed, with the members that its tables listed.
NAMES = {
    "stepmark.backends.registry:Backend": "runtime package install environment one_thread_below",
    "stepmark.suite.adapter:Setup": "mode device threads tf32",
    "stepmark.suite.adapter:Runtime": "versions device_name adapter evaluator export profile "
    "reset_peak_device_memory peak_device_memory",
    "stepmark.suite.adapter:Adapter": "begin run gradient get_state set_state predict probe set_points "
    "set_masks reseed choices steps_per_call",
    "stepmark.suite.rendering:render": "",
    "stepmark.suite.programs:loss_program": "",
    "stepmark.suite.errors:Unsupported": "",
}


def command_line(*arguments, packages, folder):
    """Returns the exit code and all that was printed."""
    done = subprocess.run(
        [sys.executable, "-m", "stepmark", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def test_the_python_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = runpy.run_path(str(PROGRAMS / "python_api.py"))["run"]
    assert run.exit_code == stepmark.ExitCode.OK and run.report.is_file()
    assert run.cells["model"].tolist() == ["sine", "linear-line"]
    assert (run.cells["step_seconds"] > 0).all() and (run.cells["mse"] < 0.1).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_name_is_at_its_home(name):
    found = resolve_name(name)
    assert found.__module__ == name.partition(":")[0]
    assert set(NAMES[name].split()) <= {*dir(found), *inspect.get_annotations(found)}


def test_the_registration_example(tmp_path):
    [(group, points)] = tomllib.loads((PROGRAMS / "entry_points.toml").read_text())["project"][
        "entry-points"
    ].items()
    (installed := tmp_path / "stepmark_jax-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: stepmark-jax\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\njax = {points['jax']}\n")
    # The example shows no runtime, so the framework is to look absent even where it is installed.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['jax'] = None\n")
    code, printed = command_line(
        "run", "linear-line", "--backend=jax", "--mode=eager", packages=[PROGRAMS, tmp_path], folder=tmp_path
    )
    assert code == stepmark.ExitCode.BAD_INPUT and "pip install jax" in printed, printed


def test_the_toy_backend_holds_parity(tmp_path):
    code, printed = command_line(
        "parity", "linear-plane", "--backend=toy", packages=[PROGRAMS / "plugin"], folder=tmp_path
    )
    assert code == 0, printed


def test_the_toy_backend_takes_part_in_a_run(tmp_path):
    arguments = ("run", "linear-plane", "--backend=toy", "--processes=1", "--out=out")
    code, printed = command_line(*arguments, packages=[PROGRAMS / "plugin"], folder=tmp_path)
    assert code == 0, printed
    eager, compiled = read_results(tmp_path / "out").cells
    assert eager.parity.status == compiled.parity.status == compiled.onnx.status == "ok"
    assert compiled.target_met and compiled.inference and eager.step_seconds
