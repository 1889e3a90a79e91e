import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from stepmark.runs.exporting import export, output_formulas
from stepmark.suite.errors import InputError
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec
from stepmark.suite.storage.weights_file import save_weights, with_weights

EXAMPLES = Path(__file__).parents[2] / "examples"
BACKENDS = pytest.mark.parametrize("backend", ["pytorch", "mindspore"])


def exported(pool, backend, problem, path, names=None):
    formulas = names and output_formulas(problem.spec, names)
    record = export(pool, backend, pool.onnx_runtime("cpu", 1), problem, path, formulas=formulas)
    assert record.status == "ok", record.reason
    session = onnxruntime.InferenceSession(path)
    return lambda x: dict(
        zip([y.name for y in session.get_outputs()], session.run(None, {"x": x}), strict=True)
    )


@BACKENDS
def test_derivatives_of_a_network_with_a_closed_form(pool, backend, tmp_path):
    """One sine unit makes u = t sin(2x + 3t), whose derivatives can be written down."""
    equation = {"domain": {"x": [0, 1], "t": [0, 1]}, "unknowns": "u", "transform": {"u": "t * u"}}
    tables = {"model": {"mlp": [2, 1, 1], "activation": "sin"}, "train": [{"optimizer": "adam", "steps": 1}]}
    spec = build_spec(
        "wave", tables | {"equation": equation | {"residuals": "u_xx + 4 * u - 1", "points": 8}}
    )
    weights = {"layer1.weight": [[2, 3]], "layer1.bias": [0], "layer3.weight": [[1]], "layer3.bias": [0]}
    problem = replace(draw(spec, 0), weights={name: np.float32(value) for name, value in weights.items()})
    model = exported(pool, backend, problem, tmp_path / "a b é.onnx", ("u", "u_t", "u_xxxt", "residual"))
    points = np.random.default_rng(0).random((11, 2), np.float32)
    t, phase = points[:, 1:], points @ [[2], [3]]
    expected = {
        "u": t * np.sin(phase),
        "u_t": np.sin(phase) + 3 * t * np.cos(phase),
        "u_xxxt": -8 * np.cos(phase) + 24 * t * np.sin(phase),
        "residual": -np.ones_like(t),
    }
    assert list(model(points)) == list(expected)
    for name, found in model(points).items():
        np.testing.assert_allclose(found, expected[name], atol=2e-5)


@BACKENDS
@pytest.mark.parametrize(
    ("example", "names"),
    [("plate", ("w", "w_xxyy", "w_xxxx", "residual")), ("oscillator", ("q", "p_t", "residual"))],
)
def test_derivatives_match_float64_autograd(pool, backend, example, names, tmp_path):
    problem = draw(load_spec(EXAMPLES / f"{example}.toml"), 1)
    outputs = exported(pool, backend, problem, tmp_path / "model.onnx", names)(problem.train.x[:5])
    assert list(outputs) == [*names[:-1], *problem.spec.equation.residuals]


@BACKENDS
def test_derivatives_that_are_constant_keep_a_free_batch(pool, backend, tmp_path):
    spec = load_spec(EXAMPLES / "heat.toml", variant={"model.mlp": [2, 1]})
    problem = draw(spec, 0)
    found = exported(pool, backend, problem, tmp_path / "model.onnx", ("u_t", "u_xx", "u_tt"))(
        problem.train.x[:4]
    )
    assert found["u_t"].tolist() == [[problem.weights["layer1.weight"][0, 1]]] * 4
    assert found["u_xx"].tolist() == found["u_tt"].tolist() == [[0]] * 4


@BACKENDS
def test_a_file_takes_the_users_units_and_stands_alone(pool, backend, tmp_path):
    problem = draw(load_spec(EXAMPLES / "table.toml"), 0)
    model, w = exported(pool, backend, problem, tmp_path / "model.onnx"), problem.weights
    x, train = problem.test.x.astype(np.float32), problem.train
    hidden = np.maximum((x - train.x.mean(0)) / train.x.std(0) @ w["layer1.weight"].T + w["layer1.bias"], 0)
    expected = (hidden @ w["layer3.weight"].T + w["layer3.bias"]) * train.y.std() + train.y.mean()
    np.testing.assert_allclose(model(x)["y"], expected, rtol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [value.type.tensor_type.shape.dim[0].dim_param for value in (*graph.input, *graph.output)] == [
        "batch"
    ] * 2
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()


def test_weights_trained_under_one_framework_export_under_the_other(tmp_path):
    def stepmark(*arguments):
        subprocess.run([sys.executable, "-m", "stepmark", *arguments], cwd=tmp_path, check=True)

    # The second seed has another split, so its weights are right only with the scaling stored beside them.
    spec = EXAMPLES / "table.toml"
    stepmark(
        "run",
        spec,
        "--backend=mindspore",
        "--mode=compiled",
        "--device=cpu",
        "--seeds=2",
        "--processes=1",
        "--shard=2/2",
        "--out=run",
    )
    (weights,), (own,) = (tmp_path / "run" / "weights").iterdir(), (tmp_path / "run" / "onnx").iterdir()
    stepmark("export", spec, "--backend=pytorch", "--weights", weights, "--out=other.onnx")
    x = {"x": np.float32([[134.7, 54.8, 951], [68.6, 39.2, 1058]])}
    first, second = (
        onnxruntime.InferenceSession(path).run(None, x)[0] for path in (own, tmp_path / "other.onnx")
    )
    np.testing.assert_allclose(first, second, rtol=1e-5)
    np.testing.assert_allclose(second[:, 0], [25.68, 10.27], rtol=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layer1.weight": np.zeros((3, 16))},
            r"layer1.weight has the shape \[3, 16\], but table needs \[16, 3\]",
        ),
        ({"layer1.weigth": np.zeros(1)}, "did you mean 'layer1.weight'"),
        ({"layer3.bias": np.full(1, np.nan)}, "not finite"),
        ({"input_scaling.mean": None}, "lacks input_scaling.mean"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, message):
    problem, path = draw(load_spec(EXAMPLES / "table.toml"), 0), tmp_path / "w.safetensors"
    save_weights(problem, problem.weights, path)
    save_file({name: array for name, array in (load_file(path) | change).items() if array is not None}, path)
    with pytest.raises(InputError, match=message):
        with_weights(problem, path)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("cnn", "u", "has no equation"),
        ("pinn-ode", "f_y", "did you mean 'f_x'"),
        ("pinn-ode", "x", "x is the input"),
    ],
)
def test_unknown_outputs_are_refused(source, name, message):
    with pytest.raises(InputError, match=message):
        output_formulas(load_spec(source), (name,))
