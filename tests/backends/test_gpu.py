"""What needs a GPU. Each test skips, with the cause, where its backend has none."""

from pathlib import Path

import numpy as np
import pytest
from test_resuming import DROPOUT, SEARCH, bits

from stepmark.backends.session import Session
from stepmark.runner import run
from stepmark.runs.parity_judge import Judge
from stepmark.runs.selection import exit_code, has_gpu_driver, obstacle
from stepmark.settings.options import Options
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(not has_gpu_driver(), reason="this machine has no NVIDIA driver")


@pytest.fixture(scope="module", params=["pytorch", "mindspore"])
def backend(request, pool):
    if why := obstacle(pool, Setup(request.param, "eager", "gpu", 1)):
        pytest.skip(why)
    return request.param


def session(pool, backend, mode, source, tf32=False):
    problem, setup = draw(load_spec(source), 0), Setup(backend, mode, "gpu", 1, tf32)
    return problem, setup, pool.start(setup).create(Session, problem, setup)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("example", ["images", "oscillator", "table"])
def test_trains_as_the_reference_does_and_exports(backend, mode, example, tmp_path):
    options = Options((backend,), (mode,), ("gpu",), threads=2, out=tmp_path)
    (cell,) = run([load_spec(EXAMPLES / f"{example}.toml")], options).cells
    assert cell.status == "ok", cell.reason
    assert cell.parity.status == "ok", cell.parity.reason
    assert cell.target_met, cell.metrics
    assert exit_code([cell], options) == 0
    assert cell.device_name and cell.peak_device_memory_bytes > 0 and cell.choices["tf32"] is False
    assert cell.onnx.status == "ok"
    # ONNX Runtime may lack its CUDA provider, and must then say so.
    on_gpu = cell.onnx.provider == "CUDAExecutionProvider"
    assert on_gpu or "CPU" in cell.onnx.reason
    assert {entry.provider for entry in cell.inference} == {"gpu", cell.onnx.provider}


@pytest.mark.parametrize("mode", MODES)
def test_convolutions_keep_float32_precision_unless_tf32_is_asked_for(pool, backend, mode):
    losses = {}
    for tf32 in (False, True):
        problem, setup, cell = session(pool, backend, mode, "cnn", tf32)
        assert cell.call(Session.warm_up).choices["tf32"] is tf32
        losses[tf32] = cell.call(Session.first_losses)
        parity = Judge(pool, problem).judge(cell, setup, losses[tf32])
        assert parity.status == ("unchecked" if tf32 else "ok"), parity.reason
    assert losses[True] != losses[False]


def test_a_replayed_graph_draws_new_dropout_masks(pool, backend, tmp_path):
    # With a rate of almost zero and full batches, only the masks can make two losses differ.
    (tmp_path / "noisy.toml").write_text(
        'loss = "mse"\n'
        'model.layers = [{type = "linear", out = 64}, {type = "dropout"}, {type = "linear", out = 1}]\n'
        'data = {inputs = {a = [0, 1]}, outputs = {y = "a"}, samples = 8}\n'
        'train = [{optimizer = "sgd", lr = 1e-30, steps = 1600}]\n'
    )
    *_, cell = session(pool, backend, "compiled", tmp_path / "noisy.toml")
    means = [point.loss for point in cell.call(Session.train).record.history]
    assert len(np.unique(means)) == len(means) == 100


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("tables", "every"), [(DROPOUT, 11), (SEARCH, 15)], ids=["dropout", "search"])
def test_resumed_weights_equal_those_of_an_unbroken_run(pool, backend, mode, tables, every, tmp_path):
    problem, setup = draw(build_spec("resumed", tables), 0), Setup(backend, mode, "gpu", 1)
    endings, seen = [], []
    for _ in ("unbroken", "resumed"):
        with pool.start(setup) as worker:
            seen.clear()
            cell = worker.create(Session, problem, setup)
            endings.append(
                bits(cell.reporting(seen.append).call(Session.train, tmp_path / "last.npz", every))
            )
    assert seen[0].step > every
    assert endings[0] == endings[1]
