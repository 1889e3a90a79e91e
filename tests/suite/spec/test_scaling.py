"""No column is lost to float32: in training, in a weights file or in an ONNX file."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from stepmark.backends.session import Session
from stepmark.runs.exporting import export
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import InputError
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.measure.exports import expectation, sample_inputs
from stepmark.suite.spec.scaling import fit_scaling, input_type, output_type
from stepmark.suite.storage.weights_file import save_weights, with_weights

EPOCH = 1_700_000_000
SECONDS = np.random.default_rng(0).integers(0, 200, 200)
OTHER = np.random.default_rng(1).random(200)
Y = SECONDS / 200 + OTHER
LINE = {"layers": [{"type": "linear", "out": 1}]}
SETUP = Setup("pytorch", "eager", "cpu", 1)


@pytest.fixture(scope="module")
def trainer(pool):
    with pool.start(SETUP) as worker:
        yield worker


def spec_of(data, model=LINE):
    train = [{"optimizer": "sgd", "lr": 0.2, "steps": 60}]
    return build_spec(
        "stamp", {"loss": "mse", "model": model, "data": {"standardize": True} | data, "train": train}
    )


def table(folder, x_offset=EPOCH, y_offset=0):
    rows = np.column_stack([x_offset + SECONDS, OTHER, y_offset + Y])
    np.savetxt(folder / "stamp.csv", rows, "%.17g", ",", header="time,other,y", comments="")
    return {"file": str(folder / "stamp.csv"), "targets": "y"}


def arrays(folder, x):
    np.savez(folder / "stamp.npz", x=x, y=Y)
    return {"file": str(folder / "stamp.npz")}


@settings(max_examples=60)
@given(st.floats(-30, 30), st.floats(0, 10), st.sampled_from([input_type, output_type]))
def test_a_scaled_column_is_the_same_at_any_offset_and_in_any_unit(size, digits, choose):
    column = 10**size * (1 + OTHER[:, None] / 10**digits)
    dtype = choose(column)
    scaled = fit_scaling(column.astype(dtype), dtype).apply(column.astype(dtype))
    np.testing.assert_allclose(scaled[:, 0], (OTHER - OTHER.mean()) / OTHER.std(), atol=3e-4)


@pytest.mark.parametrize("constant", [[EPOCH + 1.0] * 2, [0.3, 0.1 + 0.2], [1e30] * 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_column_stays_zero_and_asks_for_no_float64(constant, dtype):
    column = np.resize(constant, (99, 1))
    assert input_type(column) is output_type(column) is np.float32
    assert np.abs(fit_scaling(column.astype(dtype), dtype).apply(column.astype(dtype))).max() < 1e-15


def test_whole_numbers_that_float32_holds_are_too_coarse_only_as_outputs():
    column = 16e6 + SECONDS[:, None]
    assert (input_type(column), output_type(column)) == (np.float32, np.float64)


@pytest.mark.parametrize("source", ["table", "integers", "images", "formula"])
def test_every_source_keeps_a_unix_time_or_is_refused(source, tmp_path):
    data = {
        "table": lambda: table(tmp_path),
        "integers": lambda: arrays(tmp_path, EPOCH + SECONDS),
        "images": lambda: arrays(tmp_path, (EPOCH + SECONDS).reshape(-1, 1, 1).astype(float)),
        "formula": lambda: {
            "inputs": {"t": [EPOCH, EPOCH + 200]},
            "outputs": {"y": "sin(t)"},
            "samples": 200,
        },
    }[source]()
    model = {"layers": [{"type": "flatten"}, *LINE["layers"]]}
    problem = draw(spec_of(data, model), 0)
    time = problem.train.x.reshape(len(problem.train.x), -1)[:, 0]
    assert len(np.unique(time)) > 100
    scaled = problem.training_rows().x.reshape(len(time), -1)[:, 0]
    np.testing.assert_allclose(scaled, (time - time.mean()) / time.std(), atol=1e-6)
    with pytest.raises(InputError, match=r"float32 can't hold .*; set standardize = true"):
        spec_of(data | {"standardize": False}, model)


def test_a_target_that_float32_loses_needs_standardizing(tmp_path):
    with pytest.raises(InputError, match="float32 can't hold the column 'y'"):
        spec_of(table(tmp_path, 0, EPOCH) | {"standardize": False})


@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
@pytest.mark.parametrize(("x_offset", "y_offset"), [(EPOCH, 0), (0, EPOCH), (EPOCH, EPOCH)])
def test_the_file_keeps_the_column(pool, trainer, backend, x_offset, y_offset, tmp_path):
    problem = draw(spec_of(table(tmp_path, x_offset, y_offset)), 0)
    session = trainer.create(Session, problem, SETUP)
    trained, x = session.call(Session.train), sample_inputs(problem)
    assert trained.metrics["mae"] < 1e-5
    picture = session.call(Session.picture, trained.weights)
    assert len(set(picture["outputs"][0]["true"])) == len(problem.test.y)

    save_weights(problem, trained.weights, tmp_path / "w.safetensors")
    stored, path = with_weights(problem, tmp_path / "w.safetensors"), tmp_path / "model.onnx"
    expected = expectation(problem, x, session.call(Session.predict, x))
    record = export(pool, backend, pool.onnx_runtime("cpu", 1), stored, path, expected)
    assert record.status == "ok" and record.allowed_error < 1e-4, record.reason

    rows = np.array([[x_offset + 50, 0.5], [x_offset + 51, 0.5]], np.float64 if x_offset else np.float32)
    (y,) = onnxruntime.InferenceSession(path).run(["y"], {"x": rows})
    assert y.dtype == (np.float64 if y_offset else np.float32)
    np.testing.assert_allclose(y[:, 0] - y_offset, [0.75, 0.755], atol=1e-5)


def test_a_float32_scaling_in_a_weights_file_keeps_its_meaning(pool, tmp_path):
    """As the first release stored it, and trained with it."""
    problem, path = draw(spec_of(table(tmp_path)), 0), tmp_path / "w.safetensors"
    save_weights(problem, problem.weights, path)
    old = {name: array.astype(np.float32) for name, array in load_file(path).items()}
    save_file(old, path)
    runner, out = pool.onnx_runtime("cpu", 1), tmp_path / "model.onnx"
    assert export(pool, "mindspore", runner, with_weights(problem, path), out).status == "ok"
    x = problem.test.x.astype(np.float32)
    y = (x - old["input_scaling.mean"]) / old["input_scaling.deviation"] @ old["layer1.weight"].T
    y = (y + old["layer1.bias"]) * old["output_scaling.deviation"] + old["output_scaling.mean"]
    np.testing.assert_allclose(onnxruntime.InferenceSession(out).run(None, {"x": x})[0], y, atol=1e-6)
