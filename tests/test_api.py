"""The Python API."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from toy_runs import LINE

import stepmark

pytest_plugins = ["toy_runs"]

TOY = {"backend": "toy", "mode": ["eager"], "device": "cpu", "inference": False, "processes": 1}


def test_importing_the_package_loads_nothing_else():
    script = "import sys, stepmark; print(*{'numpy', 'pandas', 'pydantic', 'typer'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
    assert all(getattr(stepmark, name) and name in dir(stepmark) for name in stepmark.__all__)
    assert not hasattr(stepmark, "nothing")


def test_a_dict_builds_the_same_spec_as_a_file(bench):
    tables = tomllib.loads(LINE) | {"model": {"mlp": (np.int64(1), 1)}}
    assert stepmark.build_spec("line", tables).hash == stepmark.load_spec(Path("line.toml")).hash
    wider = stepmark.build_spec("wider", {"extends": "mlp-function", "model": {"mlp": [2, 7, 1]}})
    assert wider.network.size == 29 and wider.stages == stepmark.load_spec("mlp-function").stages
    assert stepmark.load_spec("line.toml", variant={"batch": np.int32(4)}).stages[0].batch == 4


def test_a_run_gives_frames_a_folder_and_an_exit_code(bench, capsys):
    run = stepmark.run("line.toml", sweep={"lr": np.array([1e-6, 0.02])}, **TOY)
    assert run.exit_code == stepmark.ExitCode.CHECK_FAILED and run.report.is_file()
    assert run.cells["set.lr"].tolist() == [1e-6, 0.02] and run.cells["target_met"].tolist() == [False, True]
    assert stepmark.load_results(run.folder).history.equals(run.history)
    assert "exit code 1" in run._repr_html_() and "target missed" in capsys.readouterr().out


def test_a_built_specs_name_stays_inside_the_folder(bench, capsys):
    run = stepmark.run(stepmark.build_spec("../a/b", tomllib.loads(LINE)), out="out", progress=False, **TOY)
    (exported,) = Path("out/onnx").iterdir()
    assert run.exit_code == 0 and run.folder / run.cells["onnx_path"][0] == exported.absolute()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"seeds": 0}, "seeds: should be a whole number"),
        ({"seeds": None}, "seeds: should be a whole number"),
        ({"threads": 1.5}, "threads: should be a whole number"),
        ({"timeout": float("nan")}, "timeout: should be a number"),
        ({"checkpoint_every": -1}, "checkpoint_every: should be"),
        ({"backend": "pytorh"}, "did you mean 'pytorch'"),
        ({"mode": []}, "selects nothing"),
        ({"shard": "0/3"}, "write it as I/N"),
        ({"sweep": {"lr": 0.1}}, "needs a list of values"),
        ({"sweep": {"batch": range(1, 2000)}}, "the limit is 1,000"),
        ({"sweep": {"lr": [-1]}}, r"train\[1\].lr"),
        ({"python": {"toy": "/no/python"}}, "is not a program"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(bench, settings, words):
    with pytest.raises(stepmark.InputError, match=words):
        stepmark.run("line.toml", **settings)
    assert not Path("results").exists()


def test_bad_specs_are_refused(bench):
    spec, tables = stepmark.load_spec("line.toml"), tomllib.loads(LINE)
    for attempt, words in [
        (lambda: stepmark.run(spec, "line.toml"), "two specs are named 'line'"),
        (lambda: stepmark.run(spec, sweep={"lr": [1]}), "is built already"),
        (lambda: stepmark.run(tables), "what build_spec returns"),
        (lambda: stepmark.build_spec("mine", tables | {"loss": "mes"}), "mine: loss: unknown name"),
        (lambda: stepmark.build_spec("mine", tables | {"loss": print}), "mine: only numbers"),
    ]:
        with pytest.raises(stepmark.InputError, match=words):
            attempt()
