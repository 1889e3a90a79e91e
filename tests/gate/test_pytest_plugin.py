"""Specs as pytest-benchmark tests."""

import json
import os
import subprocess
import sys

EAGER = ["--stepmark", "linear-line", "--stepmark-backend", "pytorch", "--stepmark-mode", "eager"]


def pytest_in(folder, *arguments):
    # pytest-benchmark turns itself off where it finds the variables of an xdist worker.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")}
    command = [sys.executable, "-m", "pytest", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_specs_are_saved_grouped_and_compared(tmp_path):
    (tmp_path / "test_other.py").write_text("def test_other(): assert False")
    code, output = pytest_in(tmp_path, *EAGER, "--benchmark-json=out.json")
    assert code == 0, output
    saved = json.loads((tmp_path / "out.json").read_text())
    [benchmark] = saved["benchmarks"]
    assert (benchmark["name"], benchmark["group"]) == ("linear-line/pytorch/eager/cpu", "linear-line")
    assert benchmark["stats"]["rounds"] >= 5
    assert benchmark["stats"]["min"] > 0
    assert "torch" in benchmark["extra_info"]

    benchmark["stats"]["mean"] /= 1000
    (tmp_path / "fast.json").write_text(json.dumps(saved))
    code, output = pytest_in(
        tmp_path, *EAGER, "--benchmark-compare=fast.json", "--benchmark-compare-fail=mean:50%"
    )
    assert code != 0
    assert "Performance has regressed" in output


def test_tests_are_picked_with_k_beside_named_files(tmp_path):
    (tmp_path / "test_other.py").write_text("def test_eager(): pass")
    _, output = pytest_in(tmp_path, "test_other.py", "--stepmark", "linear-line", "-k", "eager", "--co", "-q")
    assert output.splitlines()[:4] == [
        "test_other.py::test_eager",
        "stepmark::linear-line/pytorch/eager/cpu",
        "stepmark::linear-line/mindspore/eager/cpu",
        "",
    ]


def test_a_wrong_name_is_a_usage_error(tmp_path):
    code, output = pytest_in(tmp_path, "--stepmark", "linear-lime")
    assert code == 4
    assert "did you mean 'linear-line'" in output


def test_other_runs_import_nothing_more(tmp_path):
    (tmp_path / "test_modules.py").write_text(
        "import sys\ndef test_modules():\n"
        "    ours = {name for name in sys.modules if name.startswith(('stepmark', 'numpy', 'torch'))}\n"
        "    assert ours == {'stepmark', 'stepmark.pytest_plugin'}"
    )
    code, output = pytest_in(tmp_path)
    assert code == 0, output
