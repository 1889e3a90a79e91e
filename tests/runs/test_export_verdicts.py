"""Right files pass, wrong ones don't, and an export that could not be made says why."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from toy_runs import TOY, cells_in

from stepmark.runs.exporting import expected_outputs, export, output_formulas
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.errors import WorkerError
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec

pytest_plugins = ["toy_runs"]
STEP = [{"optimizer": "sgd", "steps": 1}]


def regression(layers, high=1.0, outputs="y"):
    data = {"inputs": {"a": [0, high]}, "outputs": dict.fromkeys(outputs, "a"), "samples": 50}
    return draw(
        build_spec("fit", {"loss": "mse", "model": {"layers": layers}, "data": data, "train": STEP}), 0
    )


def changed(problem, name, change):
    return replace(
        problem, weights=problem.weights | {name: change(problem.weights[name]).astype(np.float32)}
    )


def small_values():
    """Outputs near 1e-4 that are sums of terms near 1."""
    problem = regression(
        [{"type": "linear", "out": 16}, {"type": "tanh"}, {"type": "linear", "out": 1}], 1e-4
    )
    weights = problem.weights
    return changed(
        problem, "layer3.bias", lambda _: -weights["layer3.weight"] @ np.tanh(weights["layer1.bias"])
    )


def large_weights():
    """Pairs of units that nearly cancel, as a quasi-Newton stage leaves them."""
    equation = {"domain": {"x": [-1, 1]}, "unknowns": "u", "residuals": "u_xx - u", "points": 8}
    model = {"mlp": [1, 16, 1], "activation": "tanh"}
    problem = draw(build_spec("stiff", {"model": model, "equation": equation, "train": STEP}), 0)
    problem = changed(problem, "layer1.weight", lambda w: np.vstack([w[:8], w[:8] * 1.0003]))
    problem = changed(problem, "layer1.bias", lambda b: np.tile(b[:8], 2))
    return changed(problem, "layer3.weight", lambda w: 1e4 * np.hstack([w[:, :8], -w[:, :8]]))


@pytest.fixture(scope="module")
def without_pytorch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-torch")
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    with WorkerPool(Options(environment={"PYTHONPATH": str(folder)})) as pool:
        yield pool


@pytest.fixture(params=["pool", "without_pytorch"])
def workers(request):
    return request.getfixturevalue(request.param)


def verdict(pool, path, problem, written=None, names=None):
    """On MindSpore's file of `written`, held against `problem`."""
    formulas, runner = names and output_formulas(problem.spec, names), pool.onnx_runtime("cpu", 1)
    expected = expected_outputs(pool, "mindspore", problem, formulas)
    return export(pool, "mindspore", runner, written or problem, path / "model.onnx", expected, formulas)


@pytest.mark.parametrize(
    ("build", "names"), [(small_values, None), (large_weights, None), (large_weights, ("u_x", "residual"))]
)
def test_rounding_in_a_sum_that_cancels_is_no_fault(workers, build, names, tmp_path):
    problem = build()
    right = verdict(workers, tmp_path, problem, names=names)
    assert right.status == "ok" and 1e-4 < right.max_error < right.allowed_error, right
    wrong = verdict(workers, tmp_path, problem, changed(problem, "layer1.weight", lambda w: 2 * w), names)
    assert wrong.status == "mismatch" and wrong.max_error > wrong.allowed_error


def test_a_small_fault_in_a_small_column_is_caught(workers, tmp_path):
    problem = regression([{"type": "linear", "out": 2, "bias": False}], outputs="pq")
    problem = changed(problem, "layer1.weight", lambda _: np.array([[1e3], [1.0]]))
    record = verdict(
        workers, tmp_path, problem, changed(problem, "layer1.weight", lambda w: w * [[1], [1.00003]])
    )
    assert record.status == "mismatch" and record.max_error == pytest.approx(3e-5, rel=0.1)


@pytest.mark.parametrize("activation", ["sigmoid", "silu", "softplus"])
def test_a_saturated_unit_is_no_fault(pool, activation, tmp_path):
    problem = regression([{"type": "linear", "out": 1}, {"type": activation}])
    problem = changed(problem, "layer1.bias", lambda b: b - 12)
    assert verdict(pool, tmp_path, problem).status == "ok"
    assert (
        verdict(pool, tmp_path, problem, changed(problem, "layer1.bias", lambda b: b + 3)).status
        == "mismatch"
    )


def test_a_reference_that_breaks_passes_no_file(pool, tmp_path):
    with patch.object(pool.framework("pytorch"), "call", side_effect=WorkerError("the worker crashed")):
        record = verdict(pool, tmp_path, small_values())
    assert (record.status, record.cause) == ("failed", "broke") and not list(tmp_path.iterdir())


def test_pytorchs_exporter_without_onnxscript_is_not_installed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['onnxscript'] = None\n")
    with WorkerPool(Options(environment={"PYTHONPATH": str(tmp_path)})) as pool:
        record = export(pool, "pytorch", pool.onnx_runtime("cpu", 1), small_values(), tmp_path / "m.onnx")
    assert record.cause == "not_installed" and record.reason.endswith("pip install onnxscript")


@pytest.mark.parametrize(
    ("variables", "cause", "code", "message"),
    [
        ({"TOY_FAULT": "export"}, "broke", 4, "killed"),
        ({"TOY_FAULT": "export-raises"}, "broke", 4, "exporter broke"),
        ({"TOY_FAULT": "export-refuses"}, "unsupported", 1, "told to refuse"),
        ({"TOY_MISSING": "torch mindspore onnxruntime"}, "not_installed", 1, "pip install onnxruntime"),
    ],
)
def test_each_cause_of_a_failed_export_has_its_exit_code(bench, variables, cause, code, message):
    bench.set(**variables)
    assert bench.stepmark("run", *TOY, "--mode", "eager", "--out", "out")[0] == code
    (cell,) = cells_in("out")
    assert (cell.onnx.status, cell.onnx.cause) == ("failed", cause)
    weights = f"out/{cell.weights}"
    found, printed = bench.stepmark("export", *TOY[:3], "--weights", weights, "--out", "line.onnx")
    assert found == code and message in printed and not (bench.folder / "line.onnx").exists()


def test_both_runtimes_are_timed_on_the_same_terms(bench):
    (cell,) = bench.run("out", modes=["eager"], threads=2, inference=True)
    terms = {
        runtime: [(one.batch, one.threads) for one in cell.inference if one.runtime == runtime and one.form]
        for runtime in ("toy", "onnxruntime")
    }
    assert terms["toy"] == terms["onnxruntime"] == [(1, 2), (16, 2), (128, 2)]
