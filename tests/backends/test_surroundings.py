"""Interpreters, caches and versions that are not as stepmark would like them."""

import venv
from importlib.metadata import version
from pathlib import Path

from toy_runs import TOY, cells_in

from stepmark.backends.launch import start_worker
from stepmark.backends.process.calls import ByName
from stepmark.backends.registry import backend
from stepmark.suite.adapter import Setup

pytest_plugins = ["toy_runs"]

COMPILED = Setup("pytorch", "compiled", "cpu", 1)


def test_an_interpreter_without_numpy_is_named_as_such(bench):
    venv.create("bare", symlinks=True)
    code, printed = bench.stepmark("run", *TOY, "--python", "toy=bare/bin/python", "--out", "out")
    assert code == 2 and "has no NumPy" in printed and "memory" not in printed
    assert {cell.status for cell in cells_in("out")} == {"unsupported"}


def test_a_cache_that_cannot_be_written_to_gets_a_plain_message(bench):
    bench.set(TOY_MISSING="", STEPMARK_CACHE_DIR=Path("line.toml", "cache").absolute())
    code, printed = bench.stepmark("run", *TOY, "--backend", "pytorch")
    assert code == 2 and "the cache can't be written to" in printed and "STEPMARK_CACHE_DIR" in printed


def test_private_calls_work_with_a_cache_whose_path_needs_quotes(tmp_path, monkeypatch):
    cache = tmp_path / "Ann's cache"
    monkeypatch.setenv("STEPMARK_CACHE_DIR", str(cache))
    with start_worker(COMPILED) as worker:
        faults = worker.call(ByName(backend("pytorch").private_calls))
    assert len(faults) == 4 and set(faults.values()) == {None}
    assert list(cache.rglob("*.so"))


def test_doctor_names_the_version_that_breaks_a_private_call(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import torch\ndel torch.optim.lr_scheduler.StepLR._get_closed_form_lr\n"
    )
    variables = {"PYTHONPATH": str(tmp_path / "site"), "CXX": "no-such-compiler"}
    with start_worker(COMPILED, environment=variables) as worker:
        faults = worker.call(ByName(backend("pytorch").private_calls))
    assert faults["LRScheduler._get_closed_form_lr"].startswith(f"torch {version('torch')} breaks it")
    assert faults["torch._inductor.compile, with our options"].startswith("not tried: compiling needs")
