"""`stepmark run`: what it covers, where it writes, and what it does without."""

import json
import sys
import venv
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_runs import TOY, cells_in, outcome

from stepmark import runner
from stepmark.runs import folders
from stepmark.settings import sweeps
from stepmark.settings.options import Options
from stepmark.suite.storage.results_file import read_results

pytest_plugins = ["toy_runs"]


def test_a_backend_from_another_package_passes_every_check(bench):
    bench.set(TOY_MISSING="")
    code, printed = bench.stepmark("run", *TOY, "--inference", "--out", "out")
    eager, compiled = cells_in("out")
    assert code == 0, printed
    assert eager.parity.status == compiled.parity.status == "ok"
    assert compiled.target_met and compiled.onnx.status == "ok" and eager.metrics is None
    assert {timing.runtime for timing in compiled.inference} == {"toy", "onnxruntime"}


def test_a_backend_that_cannot_be_loaded_is_named(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_backend", None)
    code, printed = bench.stepmark("run", "line.toml")
    assert code == 2 and "the backend 'toy' can't be loaded" in printed


def test_missing_frameworks_are_unsupported_and_leave_parity_unchecked(bench):
    code, printed = bench.stepmark("run", "line.toml", "--mode", "eager", "--no-inference", "--out", "out")
    pytorch, mindspore, toy = cells_in("out")
    assert code == 0 and pytorch.status == mindspore.status == "unsupported"
    assert "torch is not installed; install stepmark's `pytorch` extra" in printed
    assert (toy.status, toy.parity.status) == ("ok", "unchecked") and "torch" in toy.parity.reason


def test_a_missing_framework_that_is_named_exits_2(bench):
    code, printed = bench.stepmark("run", "line.toml", "--backend", "toy,mindspore", "--mode", "eager")
    assert code == 2 and "no cell of --backend mindspore can run here: mindspore is not installed" in printed


def test_without_a_compiler_eager_trains_and_is_exported(bench):
    bench.set(TOY_MISSING="", CXX="no-such-compiler")
    code, printed = bench.stepmark("run", *TOY, "--backend", "pytorch", "--out", "out")
    eager, compiled = cells_in("out")
    assert code == 0, printed
    assert compiled.status == "unsupported" and "C++ compiler" in compiled.reason
    assert eager.target_met and eager.parity.status == eager.onnx.status == "ok"


def test_a_loss_that_is_not_finite_exits_1_and_names_the_step(bench):
    code, printed = bench.stepmark("run", *TOY, "--mode", "eager", "--set", "lr=3", "--out", "out")
    (cell,) = cells_in("out")
    assert code == 1 and cell.status == "failed" and 10 < cell.diverged_at_step < 200
    assert f"at step {cell.diverged_at_step};" in printed


def test_a_gpu_that_is_not_here_exits_2_with_each_cause(bench):
    bench.set(TOY_MISSING="mindspore", CUDA_VISIBLE_DEVICES="")
    code, printed = bench.stepmark("run", "line.toml", "--device", "gpu")
    assert code == 2 and "no usable GPU" in printed and "toy: the toy has no GPU" in printed
    assert "pytorch: torch" in printed and "CUDA" in printed
    assert not list(Path("results").iterdir())


def test_a_backend_runs_under_an_interpreter_that_has_only_numpy(bench):
    venv.create("bare", symlinks=True)
    (packages,) = Path("bare").glob("lib/*/site-packages")
    for folder in Path(numpy.__file__).parent.parent.glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    (packages / "proof.pth").write_text("import sys; print('this is', sys.prefix, file=sys.stderr)\n")
    Path("pyproject.toml").write_text('[tool.stepmark.python]\ntoy = "bare/bin/python"\n')
    code, printed = bench.stepmark("run", *TOY, "--mode", "eager", "--out", "out")
    (cell,) = cells_in("out")
    assert cell.target_met and f"this is {bench.folder / 'bare'}" in Path("out", cell.log).read_text()
    assert code == 1 and "No module named 'onnx'" in printed

    flag = f"toy={sys.executable}"
    assert bench.stepmark("run", "--resume", "--out", "out", "--python", flag)[0] == 0
    assert cells_in("out")[0].step_seconds == cell.step_seconds, "only the export was made again"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--python", "toy=/no/python"), "is not a program"),
        (("--python", "toi=python"), "did you mean 'toy'"),
        (("--python", "toy=python", "--cluster", "127.0.0.1:1"), "can't be used with --cluster"),
        (("--timeout", "nan"), "timeout"),
        (("--shard", "2/2"), "selects nothing"),
        (("--shard", ""), "write it as I/N"),
        (("--set", "lr=1,1"), "a value is given twice"),
        (("--set", "lr=1", "--set", "lr=2"), "the key is given twice"),
        (("--set", "lr=" + "[" * 5000), "nested too deeply"),
        (("--resume",), "there is no run"),
        (("--out", "line.toml"), "can't hold results"),
    ],
)
def test_bad_options_exit_2(bench, arguments, words):
    code, printed = bench.stepmark("run", *TOY, *arguments)
    assert code == 2 and words in printed
    assert not list(Path().glob("results/*"))


@pytest.mark.parametrize("text", ["tool = 1", "tool.stepmark = 1", "tool.stepmark.pyton = {}", "["])
def test_bad_settings_exit_2(bench, text):
    Path("pyproject.toml").write_text(text)
    code, printed = bench.stepmark("run", *TOY)
    assert code == 2 and "pyproject.toml" in printed


def test_runs_at_once_get_folders_of_their_own(bench):
    with folders.claimed(None, False) as first, folders.claimed(None, False) as second:
        assert first != second
        code, printed = bench.stepmark("run", *TOY, "--out", first)
        assert code == 2 and "another run is writing there" in printed


def test_three_shards_merge_into_the_unsharded_run(bench):
    variants = sweeps.variants(["batch=8,32"])
    whole = {"variants": variants, "seeds": 3, "modes": ["eager"]}
    bench.run("whole", **whole)
    for number in (1, 2, 3):
        cells = bench.run(
            f"shard{number}", shard=(number, 3), command=["run", f"--shard={number}/3"], **whole
        )
        assert len(cells) == 2 and len({cell.seed for cell in cells}) == 1
    assert bench.stepmark("report", "shard1", "shard2", "shard3", "--out", "merged")[0] == 0
    assert len(cells_in("merged")) == 6 and outcome("merged") == outcome("whole")
    assert read_results(Path("merged")).command == ["run"]

    before = Path("whole/results.json").read_bytes()
    for command in (("run", *TOY), ("report", "shard1"), ("report", "shard1", "shard2")):
        code, printed = bench.stepmark(*command, "--out", "whole")
        assert code == 2 and "already" in printed
    assert Path("whole/results.json").read_bytes() == before and not Path("whole/report.html").exists()


@given(models=st.integers(1, 3), seeds=st.integers(1, 6), data=st.data())
def test_shards_hold_every_job_once(models, seeds, data):
    names = ["linear-line", "linear-plane", "pinn-ode"][:models]
    specs = [SimpleNamespace(name=name, variant=variant) for name in names for variant in (1, 2)]
    count = data.draw(st.integers(1, models * seeds))
    shards = [runner.jobs(specs, Options(seeds=seeds, shard=(i + 1, count))) for i in range(count)]
    assert sorted(map(str, chain(*shards))) == sorted(map(str, runner.jobs(specs, Options(seeds=seeds))))
    assert sum(len({(spec.name, seed) for spec, seed in shard}) for shard in shards) == models * seeds


@given(st.lists(st.integers(-99, 99) | st.lists(st.integers(1, 9)), min_size=1, unique_by=str))
def test_a_sweep_reads_back_its_values(values):
    assert sweeps.variants([f"key={json.dumps(values)[1:-1]}"]) == [{"key": value} for value in values]
