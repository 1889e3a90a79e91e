import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from stepmark.suite.errors import InputError
from stepmark.suite.loading import spec_files
from stepmark.suite.loading.schema import json_schema
from stepmark.suite.loading.specs import load_spec, load_specs

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"


def edited(folder, example, old="", new=""):
    text = (EXAMPLES / f"{example}.toml").read_text()
    assert old in text
    (folder / "pumps.csv").write_bytes((EXAMPLES / "pumps.csv").read_bytes())
    (folder / "mine.toml").write_text(text.replace(old, new, 1))
    return folder / "mine.toml"


MISTAKES = [
    ("function", "activation =", "activaton =", "model: unknown key 'activaton'; did you mean 'activation'?"),
    ("function", '"tanh"', '"Tanh"', "model.activation: unknown name 'Tanh'; did you mean 'tanh'?"),
    ("function", "xavier_normal", "xavier_nromal", "did you mean 'xavier_normal'?"),
    ("function", "lr =", "Lr =", "train[1]: unknown key 'Lr'; did you mean 'lr'?"),
    ("function", "lr = 1e-2", 'lr = "fast"', "train[1].lr: should be a valid number, not 'fast'"),
    ("function", "lr = 1e-2", "lr = nan", "train[1].lr: should be a finite number"),
    ("function", "lr = 1e-2", "momentum = 0.9", "train[1].momentum: has no meaning for adam"),
    ("function", "lr = 1e-2", "gamma = 0.9", "train[1].gamma: has no meaning for the constant schedule"),
    ("function", "epochs = 100", "", "train[1]: give either steps or epochs"),
    ("function", "[[train]]", "[train]", "write each as [[train]]"),
    ("function", "[2, 16", "[3, 16", "model.mlp: starts with 3 inputs, but the data has 2"),
    ("function", "16, 1]", "16, 2]", "model: has 2 outputs, but the number of outputs is 1"),
    ("function", "16, 16", "20000, 20000", "it needs from 1 to 100,000,000"),
    ("function", "exp(-a)", "exp(-aa)", "data.outputs.y: unknown name 'aa'; did you mean 'a'?"),
    ("function", "exp(-a)", "log(b)", "data.outputs.y: the formula is not finite at a = 0, b = -1"),
    ("function", "exp(-a)", "1 / b", "not finite at a = 0, b = 0"),
    ("function", "[0, 2]", "[2, 0]", "data.inputs.a: the range [2, 0] is empty"),
    (
        "function",
        "samples = 2000",
        "samples = 1e12",
        "data.samples: should be less than or equal to 10000000",
    ),
    ("function", "samples = 2000", "sample = 2000", "data: unknown key 'sample'; did you mean 'samples'?"),
    ("function", "mse = 5e-4", "accuracy = 0.9", "target.accuracy: can't be measured"),
    ("function", "mse = 5e-4", "mes = 1", "target.mes: unknown name 'mes'; did you mean 'mse'?"),
    ("function", 'loss = "mse"', "", "loss: missing"),
    ("function", "[model]", "[model", "can't be read as TOML"),
    ("function", "[model]", "a = " + "[" * 5000 + "]" * 5000 + "\n[model]", "nested more than 24 deep"),
    ("function", "[model]", 'extends = "mine.toml"\n[model]', "extend each other in a circle"),
    ("function", "[model]", 'extends = "cnnn"\n[model]', "did you mean 'cnn'?"),
    ("function", "[target]", "[full]\ndata.sampels = 1\n[target]", "[full]: data: unknown key 'sampels'"),
    ("heat", '"tanh"', '"relu"', "layer 2 (relu): a second derivative is needed"),
    ("heat", "a * u_xx", "b * u_xx", "equation.residuals: unknown name 'b'"),
    ("heat", "a * u_xx", "u_xx / x", "not finite at x = 0, t = 0; if it is singular on an edge"),
    ("heat", "{ x = 1 }\nresidual", "{ x = 2 }\nresidual", "conditions[3].at: x = 2.0 is outside the domain"),
    ("heat", "{ t = 0 }", "{ tt = 0 }", "conditions[1].at: 'tt' is not a variable; did you mean 't'?"),
    ("heat", "u - sin(k * x)", "sin(k * x)", "conditions[1].residual: uses no unknown"),
    ("heat", "points = 50\nweight", "weight", "conditions[1].points: missing"),
    ("heat", "a = 0.4", "x = 0.4", "the name 'x' is already taken"),
    ("heat", "steps = 3000", "steps = 9\nbatch = 8", "train[1].batch: an equation trains on all its points"),
    (
        "plate",
        "12, 12",
        "200, 200",
        "ssbfgs keeps a dense Hessian, which for 41,001 parameters takes 12.5 GiB",
    ),
    (
        "images",
        '  { type = "flatten" },\n',
        "",
        "model.layers[8] (linear): gets the shape [8, 7, 7]; put a flatten",
    ),
    (
        "images",
        "out = 8, kernel = 3, padding = 1, bias",
        "out = 4, kernel = 3, padding = 1, bias",
        "[5] (residual)",
    ),
    (
        "images",
        "kernel = 3, padding = 1 }",
        "kernel = 30 }",
        "its kernel spans 30, but its input is only 28×28",
    ),
    ("images", "kernel = 3, padding = 1 }", "kernel = 3, groups = 2 }", "groups = 2 must divide"),
    ("images", "kernel = 3, padding = 1 }", "kernal = 3 }", "model.layers[1]: unknown key 'kernal'"),
    ("images", '"gelu"', '"gleu"', "model.layers[5].layers[3]: unknown type 'gleu'; did you mean 'gelu'?"),
    ("images", "out = 10", "out = 9", "model: has 9 outputs, but the number of classes is 10"),
    ("images", "momentum = 0.9", "", "nesterov: needs a momentum"),
    ("images", "fashion-mnist-sample", "fashion-mnist-smaple", "did you mean 'fashion-mnist-sample'?"),
    ("table", '["power_kw"]', '["power"]', "did you mean 'power_kw'?"),
    ("table", 'pumps.csv"', 'pump.csv"', "data.file: "),
]


@pytest.mark.parametrize(("example", "old", "new", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named_with_its_place(tmp_path, example, old, new, message):
    path = edited(tmp_path, example, old, new)
    with pytest.raises(InputError) as error:
        load_spec(path)
    assert str(error.value).startswith(f"{path}: ")
    assert message in str(error.value)


def test_the_command_line_exits_2_without_a_traceback(tmp_path):
    path = edited(tmp_path, "function", "lr =", "rate =")
    done = subprocess.run(
        [sys.executable, "-m", "stepmark", "run", path], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "results").exists()


def test_check_prints_shapes_and_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "stepmark", "check", "cnn"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "[64, 4, 4]" in done.stdout and "145,578" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "mindspore", "onnxruntime"}


def test_a_spec_from_windows_is_the_same_spec(tmp_path):
    path = edited(tmp_path, "table", 'pumps.csv"', '.\\\\pumps.csv"')
    path.write_bytes(b"\xef\xbb\xbf# caf\xc3\xa9\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_spec(path).hash == load_spec(EXAMPLES / "table.toml").hash
    path.write_text(path.read_text("utf-8-sig"), "utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        load_spec(path)


def test_the_hash_follows_the_data_and_the_recipe_but_not_the_prose(tmp_path):
    original = load_spec(EXAMPLES / "table.toml").hash
    assert load_spec(edited(tmp_path, "table", "Regression on", "Fitting")).hash == original
    assert load_spec(edited(tmp_path, "table", "lr = 1e-2", "lr = 2e-2")).hash != original
    path = edited(tmp_path, "table")
    (tmp_path / "pumps.csv").write_text((EXAMPLES / "pumps.csv").read_text().replace("25.68", "25.69"))
    assert load_spec(path).hash != original


def test_extends_merges_tables_and_reads_paths_from_the_file_that_names_them(tmp_path):
    (tmp_path / "child.toml").write_text(
        f'extends = "{EXAMPLES / "table.toml"}"\n'
        'model = { layers = [{ type = "linear", out = 1 }], init = { normal = 1 } }\n'
        "[full]\ntarget = {}\nmodel.init = { constant = 2 }\n"
    )
    spec, full = (load_spec(tmp_path / "child.toml", full=full) for full in (False, True))
    assert (spec.network.size, spec.standardize, spec.target) == (4, True, {"relative_l2": 0.05})
    assert (full.target, full.network.init.kind) == ({}, "constant")
    assert load_spec(EXAMPLES / "padded.toml").network.in_shape == (3, 32, 32)


def test_an_epoch_counts_its_short_batch():
    assert load_spec(EXAMPLES / "table.toml").steps == 100 * 8


def test_two_specs_of_one_name_are_refused(tmp_path):
    (tmp_path / "cnn.toml").write_text('extends = "cnn"')
    with pytest.raises(InputError, match="both named 'cnn'"):
        load_specs(["cnn", tmp_path / "cnn.toml"])


def test_the_json_schema_is_current_and_fits_every_spec():
    schema = json.loads((ROOT / "docs" / "spec.schema.json").read_text())
    assert schema == json_schema(), "run: stepmark schema > docs/spec.schema.json"
    for path in (*EXAMPLES.glob("*.toml"), *spec_files.MODELS.glob("*.toml")):
        jsonschema.validate(tomllib.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": {"activation": "tan"}}, schema)


def test_the_burgers_reference_is_the_cole_hopf_solution():
    reference = load_spec("pinn-burgers").equation.reference
    x, t = (np.unique(column) for column in reference.x.T)
    cole_hopf = runpy.run_path(ROOT / "tools" / "burgers_reference.py")["cole_hopf"]
    rows = np.lexsort(reference.x.T[::-1])
    u = reference.y[rows].reshape(256, 100)
    np.testing.assert_allclose(u, cole_hopf(x, t, nodes=150), atol=1e-6)
    np.testing.assert_allclose(u[:, 0], -np.sin(np.pi * x), atol=1e-6)
    # The slope at the shock, as Basdevant and others (1986) give it.
    assert cole_hopf(np.array([1e-7]), np.array([1.6037 / np.pi]))[0, 0] / 1e-7 == pytest.approx(
        -152.005, abs=0.01
    )
