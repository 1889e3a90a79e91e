"""Where ONNX Runtime can't use a GPU, nothing that it did is labelled GPU.

These need no framework. They hold for onnxruntime, which has no CUDA provider, and for onnxruntime-gpu,
which offers one and falls back without an error: `tox -e onnxruntime-gpu` runs them with that.
"""

import numpy as np
import pytest
from toy_runs import cells_in

from stepmark.exporting import RUNNING
from stepmark.options import Options
from stepmark.services import Services
from stepmark.suite.exports import Expectation

pytest_plugins = ["toy_runs", "toy_gpu"]
CPU = "CPUExecutionProvider"
X = np.linspace(-1, 1, 16, dtype=np.float32)[:, None]


@pytest.fixture
def negation(tmp_path):
    import onnx

    text = '<ir_version: 8, opset_import: ["": 18]> g (float[N, 1] x) => (float[N, 1] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "negation.onnx")
    return tmp_path / "negation.onnx"


def finish(path, wanted, device, tf32=False):
    with Services(Options(tf32=tf32, environment={"CUDA_VISIBLE_DEVICES": ""})) as services:
        runner = services.onnx_runtime(device, 1)
        return runner.call(f"{RUNNING}:finish", path, {}, Expectation(X, wanted, {"y": 1.0}), runner.setup)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_record_names_the_provider_that_ran(negation, device):
    record = finish(negation, {"y": -X}, device)
    assert (record.status, record.provider, record.max_error) == ("ok", CPU, 0)
    fallback = "verified on the CPU: ONNX Runtime could not use its CUDA provider"
    assert record.reason == (fallback if device == "gpu" else None)


@pytest.mark.parametrize("tf32", [False, True])
def test_falling_back_hides_no_mismatch(negation, tf32):
    record = finish(negation, {"y": 0.05 - X}, "gpu", tf32)
    assert (record.status, record.provider) == ("mismatch", CPU)
    assert "y is off by 5.0e-02" in record.reason


def test_a_gpu_cell_says_that_its_file_ran_on_the_cpu(gpu_bench):

    code, printed = gpu_bench.stepmark(
        "run", "line.toml", "--backend", "card", "--device", "gpu", "--out", "out"
    )
    assert code == 0, printed
    (cell,) = [cell for cell in cells_in("out") if cell.weights]
    assert (cell.device_name, cell.onnx.status, cell.onnx.provider) == ("Toy card", "ok", CPU)
    assert {(one.runtime, one.provider) for one in cell.inference} == {("card", "gpu"), ("onnxruntime", CPU)}
    page = (gpu_bench.folder / "out" / "report.html").read_text()
    assert CPU in page and "CUDAExecutionProvider" not in page


def test_doctor_finds_the_fallback_and_gives_the_fix(gpu_bench):
    gpu_bench.set(COLUMNS=400)
    code, printed = gpu_bench.stepmark("doctor")
    on_cpu, on_gpu = (" ".join(line.split()) for line in printed.splitlines() if line.startswith("ONNX"))
    assert code == 0
    assert on_cpu.startswith("ONNX Runtime on the CPU ok") and on_cpu.endswith(CPU)
    assert on_gpu.startswith("ONNX Runtime on the GPU no") and "falls back to the CPU" in on_gpu
    assert "onnxruntime-gpu" in on_gpu
