"""Loading specs that name a module, with the data that only modules take."""

from textwrap import dedent

import numpy as np
import pytest
from safetensors.numpy import save_file

from stepmark.suite.errors import InputError
from stepmark.suite.loading import spec_files
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec, load_specs
from stepmark.suite.storage.model_record import model_record

NETS = """
    from torch import nn

    def mlp(inputs=3, width=4, outputs=2):
        return nn.Sequential(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.Linear(width, outputs))

    def pixels(classes):
        return nn.Conv2d(1, classes, 1)

    class Tied(nn.Module):
        def __init__(self, tokens):
            super().__init__()
            self.embed, self.head = nn.Embedding(tokens, 4), nn.Linear(4, tokens, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, x):
            return self.head(self.embed(x).transpose(1, 2).tanh().transpose(1, 2))
"""
SPEC = """
    loss = "mse"
    model = { pytorch = "nets.py:mlp" }
    data = { random = { x = [3] } }
    train = [{ optimizer = "sgd", batch = 4, steps = 2 }]
"""
TRAIN = [{"optimizer": "sgd", "batch": 4, "steps": 2}]
RANDOM = np.random.default_rng(0)


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(dedent(text))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("specs"), {"nets.py": NETS, "net.toml": SPEC})


@pytest.fixture
def build(pool, folder, tmp_path):
    def build(name, args, loss, data=None, **arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        model = {"pytorch": f"{folder}/nets.py:{name}", "args": args}
        data = (data or {}) | ({"file": str(tmp_path / "data.npz")} if arrays else {})
        return build_spec(
            "net", {"loss": loss, "model": model, "data": data, "train": TRAIN}, capture=pool.capture
        )

    return build


def test_the_hash_covers_the_code_and_the_arguments_and_no_path(pool, folder, tmp_path):
    calls = []

    def capture(source):
        calls.append(source)
        return pool.capture(source)

    variants = [{}, {"lr": 0.5}, {"model.args.width": 5}]
    plain, faster, wider = load_specs([folder / "net.toml"], variants=variants, capture=capture)
    assert len(calls) == 2 and wider.network.parameters["0.weight"] == (5, 3)
    moved, edited = (
        load_spec(write(tmp_path / name, {"nets.py": code, "net.toml": SPEC}) / "net.toml", capture=capture)
        for name, code in {"moved": NETS, "edited": NETS.replace("BatchNorm1d", "LayerNorm")}.items()
    )
    assert moved.hash == plain.hash and len({spec.hash for spec in (plain, faster, wider, edited)}) == 4


def test_a_seed_decides_the_first_weights_and_the_random_rows(pool, folder, tmp_path):
    spec = load_spec(folder / "net.toml", capture=pool.capture)
    first, again, other = (pool.draw(spec, seed) for seed in (0, 0, 1))
    assert first.train.x.shape == (16, 3) and first.train.y.shape == (16, 2)
    assert set(first.weights) == set(spec.network.parameters | spec.network.statistics)
    for part in (lambda p: p.weights["0.weight"], lambda p: p.train.x, lambda p: p.test.y):
        assert np.array_equal(part(first), part(again)) and not np.array_equal(part(first), part(other))
    save_file(other.weights | {"1.num_batches_tracked": np.array(3)}, path := tmp_path / "state.safetensors")
    np.testing.assert_equal(pool.draw(spec, 0, path).weights, other.weights)


def test_a_file_is_beside_the_spec_that_names_it(pool, folder, tmp_path):
    child = f'extends = "{folder}/net.toml"\n[full]\nmodel = {{ pytorch = "own.py:mlp" }}'
    path = write(tmp_path, {"child.toml": child, "own.py": NETS}) / "child.toml"
    settings = [{}, {"full": True}, {"variant": {"model.pytorch": "own.py:mlp"}}]
    specs = [load_spec(path, capture=pool.capture, **each) for each in settings]
    targets = [spec.module.source.target for spec in specs]
    assert targets == [f"{folder}/nets.py:mlp", *[f"{tmp_path}/own.py:mlp"] * 2]
    assert specs[2].variant == {"model.pytorch": "own.py:mlp"}


def test_a_module_and_layers_replace_each_other_and_arguments_mean_nothing():
    layers = {"model": {"mlp": [1, 1], "init": "zeros"}}
    module = {"model": {"pytorch": "a:B", "args": {"mlp": 1, "activation": "x", "steps": 1, "epochs": 1}}}
    assert spec_files.merge(layers, module) == module and spec_files.merge(module, layers) == layers
    changed = spec_files.merge(module, {"model": {"args": {"layers": 2}}})
    changed = spec_files.override(changed, {"model.args.steps": 3})
    assert changed["model"]["args"] == module["model"]["args"] | {"layers": 2, "steps": 3}


def test_tokens_stay_whole_and_have_their_classes_last(pool, build):
    x = RANDOM.integers(5, size=(20, 5), dtype=np.uint8)
    spec = build("Tied", {"tokens": 5}, "cross_entropy", x=x, y=x)
    rows = pool.draw(spec, 0).training_rows()
    assert spec.class_axis == 2 and rows.x.dtype == rows.y.dtype == np.int64
    np.testing.assert_array_equal(rows.x, rows.y)
    listed = [(row.type, row.parameters) for row in model_record(spec).layers]
    assert listed == [("embedding", 20), ("tanh", 0), ("dense", 0)]

    larger = x.copy()
    larger[13, 2] = 5
    with pytest.raises(InputError, match=r"(?s)^model.pytorch: .*nets.py\", line .*IndexError"):
        build("Tied", {"tokens": 5}, "cross_entropy", x=x, y=x, x_test=larger, y_test=x)
    with pytest.raises(InputError, match=r"y\[13, 2\]: the label '5' is not a whole number from 0 to 4"):
        build("Tied", {"tokens": 5}, "cross_entropy", x=x, y=larger)
    for data in ({"standardize": True}, {"pad": 1}):
        with pytest.raises(InputError, match=f"^data.{next(iter(data))}: "):
            build("Tied", {"tokens": 5}, "cross_entropy", data, x=x, y=x)
    with pytest.raises(InputError, match="IndexError"):
        build("Tied", {"tokens": 5}, "cross_entropy", {"random": {"x": [2], "tokens": 6, "classes": 5}})


def test_targets_at_each_pixel(pool, build):
    x, y = RANDOM.integers(256, size=(10, 3, 3), dtype=np.uint8), RANDOM.integers(3, size=(10, 1, 3, 3))
    spec = build("pixels", {"classes": 3}, "cross_entropy", x=x, y=y)
    assert spec.class_axis == 1 and spec.data.train.y.shape == (10, 3, 3)
    np.testing.assert_allclose(spec.module.source.example, x[:4, None] / 255, rtol=1e-6)
    assert build("pixels", {"classes": 1}, "mse", x=x, y=y[:, 0]).data.train.y.shape == (10, 1, 3, 3)
    made_up = build("pixels", {"classes": 3}, "cross_entropy", {"random": {"x": [1, 2, 3], "classes": 3}})
    labels = pool.draw(made_up, 0).train.y
    assert labels.shape == (16, 2, 3) and set(labels.ravel()) == {0, 1, 2}
    with pytest.raises(InputError, match=r"^model: .* \[3, 3, 3\], but a row has one label"):
        build("pixels", {"classes": 3}, "cross_entropy", x=x, y=y[:, 0, 0, 0])
    with pytest.raises(InputError, match=r"^model: .* \[3, 3, 3\], but the targets have \[1, 3, 3\]"):
        build("pixels", {"classes": 3}, "mse", x=x, y=y)


def test_tables_and_formulas(build, tmp_path):
    rows = "".join(f"{1000 + a},{b},{'ab'[int(a > b)]}\n" for a, b in RANDOM.random((20, 2)))
    table = {"file": str(write(tmp_path, {"t.csv": f"u,v,kind\n{rows}"}) / "t.csv"), "targets": "kind"}
    spec = build("mlp", {"inputs": 2, "outputs": 3}, "cross_entropy", table | {"standardize": True})
    assert spec.data.output_names == ("a", "b", "(unused 2)") and abs(spec.module.source.example).max() < 5
    formulas = {"inputs": {"t": [0, 1]}, "outputs": {"u": "t", "v": "2 * t"}, "samples": 8}
    assert build("mlp", {"inputs": 1}, "mse", formulas).network.in_shape == (1,)
    with pytest.raises(InputError, match=r"a batch of one row, which layer 1 \(batch_norm\)"):
        build("mlp", {"inputs": 1}, "mse", formulas | {"samples": 9})


def test_layers_take_random_rows():
    tables = {"model": {"mlp": [6, 4]}, "data": {"random": {"x": [2, 3], "classes": 4, "rows": 9}}}
    rows = draw(build_spec("net", tables | {"loss": "cross_entropy", "train": TRAIN}), 0).training_rows()
    assert (rows.x.shape, rows.y.shape, rows.y.dtype) == ((9, 2, 3), (9,), np.int64)


EQUATION = {"domain": {"x": [0, 1]}, "unknowns": "u", "residuals": "u", "points": 4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"pytorch": "nets.py"}}, "model.pytorch: write FILE.py:NAME"),
        ({"model": {"pytorch": "a:B", "init": "zeros"}}, "model.init: has no meaning beside `pytorch`"),
        ({"model": {"pytorch": "a:B", "weights": "gone.pt"}}, "model.weights: gone.pt: no such file"),
        ({"model": {"mlp": [3, 1], "args": {}}}, "model.args: goes with `pytorch`"),
        ({"data": None, "equation": EQUATION}, "model.pytorch: a module can't solve"),
        ({"target": {"mse": 1}}, "target: nothing can be learnt"),
        ({"loss": "cross_entropy"}, "data.random.classes: missing"),
        ({"data": {"random": {"x": [3], "classes": 2}}}, "data.random.classes: goes with cross_entropy"),
        ({"data": {"random": {"x": [3]}, "pad": 1}}, "data: 'pad' has no meaning beside `random`"),
        ({"data": {"random": {"x": [10**5, 10**5]}}}, "data.random: 16 rows hold"),
        ({"model": {"mlp": [3, 1]}, "data": {"random": {"x": [3], "tokens": 2}}}, "only a module takes"),
    ],
)
def test_mistakes_are_named_before_any_code_runs(change, message):
    tables = {"loss": "mse", "model": {"pytorch": "a:B"}, "data": {"random": {"x": [3]}}, "train": TRAIN}
    with pytest.raises(InputError, match=message):
        build_spec("net", tables | change, capture=lambda _: pytest.fail("it was captured"))


@pytest.mark.parametrize(("name", "op"), [("resnet", "batch_norm"), ("transformer", "softmax")])
def test_the_reference_modules_load(pool, name, op):
    spec = load_spec(name, capture=pool.capture)
    assert spec.network.of_type(op) and name not in spec_files.default_suite()
    assert sum(row.parameters for row in model_record(spec).layers) == spec.network.size
