"""Where ONNX Runtime can't use a GPU, nothing that it did is labelled GPU.

These need no framework. They hold for onnxruntime, which has no CUDA provider, and for onnxruntime-gpu,
which offers one and falls back without an error: `tox -e onnxruntime-gpu` runs them with that.
"""

import numpy as np
import pytest
from toy_runs import cells_in

from stepmark.backends import worker_only
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import NotInstalled
from stepmark.suite.measure.exports import Expectation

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
    with WorkerPool(Options(tf32=tf32, environment={"CUDA_VISIBLE_DEVICES": ""})) as pool:
        runner = pool.onnx_runtime(device, 1)
        return runner.call(
            worker_only.running.finish, path, {}, Expectation(X, wanted, {"y": 1.0}), runner.setup
        )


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


@pytest.fixture
def without_cudnn(monkeypatch):
    """A CUDA provider that loads, computes as the CPU's does, and fails at any convolution."""
    import onnx
    import onnxruntime

    from stepmark.backends.onnx import running

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, [CPU])
            graph = (onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)).graph
            self.on_cuda, self.convolves = providers != [CPU], any(n.op_type == "Conv" for n in graph.node)

        def get_providers(self):
            return [running.CUDA, CPU] if self.on_cuda else [CPU]

        def run(self, *arguments):
            if self.on_cuda and self.convolves:
                raise RuntimeError("[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED : Non-zero status code")
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [running.CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return running


def test_a_lack_of_cudnn_is_no_verdict_on_the_file(without_cudnn, negation, tmp_path):
    import onnx

    running, setup, path = without_cudnn, Setup("pytorch", "eager", "gpu", 1), tmp_path / "conv.onnx"
    text = """<ir_version: 8, opset_import: ["": 18]> g (float[N, 1, 1, 1] x) => (float[N, 1] y)
        <float[1, 1, 1, 1] w = {-1}> {h = Conv(x, w)  y = Flatten(h)}"""
    onnx.save(onnx.parser.parse_model(text), path)
    images = X[:, :, None, None]

    record = running.finish(path, {}, Expectation(images, {"y": -X}, {"y": 1.0}), setup)
    assert (record.status, record.provider) == ("ok", CPU)
    assert record.reason.startswith("verified on the CPU") and "onnxruntime-gpu[cuda,cudnn]" in record.reason
    assert running.finish(path, {}, Expectation(images, {"y": X}, {"y": 1.0}), setup).status == "mismatch"
    assert [timing.provider for timing in running.time_inference(path, [images], setup)] == [CPU]
    with pytest.raises(NotInstalled, match="cuDNN"):
        running.describe(setup)

    # A file with no convolution stays on the GPU, and one that fails for its own reasons is not excused.
    assert running.finish(negation, {}, Expectation(X, {"y": -X}, {"y": 1.0}), setup).provider == running.CUDA
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        running.time_inference(negation, [images], setup)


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
