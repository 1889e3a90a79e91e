"""stepmark port writes source that reads like the module, runs alone, and is refused where it is wrong."""

import ast
import keyword
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepmark.backends import worker_only
from stepmark.backends.port.text.identifiers import Namespace
from stepmark.backends.port.text.source_layout import WIDTH
from stepmark.cli.port_command import port_with
from stepmark.runs import exporting
from stepmark.suite.errors import ExitCode, InputError
from stepmark.suite.loading.specs import build_spec, load_spec

SAMPLES = Path(__file__).parents[1] / "support" / "sample_modules.py"
DATA = {
    "Residual": {"x": [2, 8, 8], "classes": 3},
    "UNet": {"x": [1, 8, 8], "classes": 3},
    "LanguageModel": {"x": [6], "tokens": 11, "classes": 11},
    "Recurrent": {"x": [5, 3], "classes": 3},
    "Quirks": {"x": [5]},
}
AWKWARD = """
import torch
from torch import nn

class Fold(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), 2, -1).transpose(1, 2).flatten(1)

class Pair(nn.Module):
    def forward(self, a, b):
        return a * b, a - b

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.Linear(3, 20)
        self.add_module("x = 1; import os #", nn.Linear(20, 20))
        self.construct = nn.ModuleList(nn.Sequential(nn.Linear(20, 20), nn.Tanh()) for _ in range(3))
        self.fold, self.pair, self.compile_and_run = Fold(), Pair(), nn.Linear(20, 2)
        self.drop = nn.Dropout(0.05, inplace=True)
        self.register_buffer("order", torch.randperm(20))

    def forward(self, x):
        x = getattr(self, "x = 1; import os #")(self.cells(x))
        for layer in self.construct:
            x = layer(x)
        product, difference = self.pair(x, self.fold(x)[:, self.order])
        return self.fold(self.compile_and_run(self.drop(product + difference)))
"""
ALONE = """
import sys
sys.modules.update(stepmark=None, torch=None)
import mindspore as ms
import numpy as np
from model import Model

model, rows = Model(), np.load("rows.npz")
x, y = ms.Tensor(rows["x"]), ms.Tensor(rows["y"])
unloaded = model(x).asnumpy().copy()
assert ms.load_param_into_net(model, ms.load_checkpoint("model.ckpt")) == ([], [])
loaded = model(x).asnumpy().copy()
optimizer = ms.nn.Adam(model.set_train().trainable_params(), 1e-2)

def loss(x, y):
    return ((model(x) - y) ** 2).mean()

differentiated = ms.value_and_grad(loss, None, optimizer.parameters)

@ms.jit
def step(x, y):
    value, gradients = differentiated(x, y)
    optimizer(gradients)
    return value

np.savez("found.npz", unloaded=unloaded, loaded=loaded, losses=[float(step(x, y)) for _ in range(30)])
"""


def module_spec(pool, target, data, **more):
    tables = {
        "loss": "cross_entropy" if "classes" in data.get("random", ()) else "mse",
        "model": {"pytorch": target},
        "data": data,
        "train": [{"optimizer": "adam", "lr": 1e-3, "batch": 4, "steps": 2}],
    }
    return build_spec("net", tables | more, capture=pool.capture)


@pytest.fixture(scope="module")
def sample(pool):
    return lambda name: module_spec(pool, f"{SAMPLES}:{name}", {"random": DATA[name]})


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        (
            "Residual",
            [
                "class Block(nn.Cell)",
                "class BlockWithProject(nn.Cell)",
                'nn.Conv2d(2, 4, kernel_size=3, stride=1, pad_mode="pad", padding=1, has_bias=True)',
                "self.bn1 = nn.BatchNorm2d(4, eps=1e-05, momentum=0.9)",
                "self.drop = nn.Dropout(p=0.2)",
            ],
        ),
        ("UNet", ["self.down = nn.CellList([", "nn.Conv2dTranspose(", "ops.interpolate(", "nn.AvgPool2d("]),
        ("LanguageModel", ["self.head.weight = self.embed.weight", "np.tri(6)"]),
        ("Recurrent", ["nn.LSTM(", "x, (_, out) = self.lstm(x)"]),
        ("Quirks", ["if self.training:", "self.first.weight.requires_grad = False"]),
    ],
)
def test_a_sample_module_ports_to_source_under_its_own_names(pool, sample, tmp_path, name, wanted):
    assert port_with(pool, sample(name), tmp_path, None) == ExitCode.OK
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ckpt", "model.py"]
    source = (tmp_path / "model.py").read_text()
    assert [text for text in [f"class Model({name})", *wanted] if text not in source] == []
    assert ("self.training" in source) == (name == "Quirks")
    assert max(map(len, source.splitlines())) <= WIDTH


def test_a_port_with_awkward_names_and_scaling_runs_and_trains_alone(pool, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(50, 5, (40, 3)).astype(np.float32)
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, :2] * 3)
    (tmp_path / "awkward.py").write_text(AWKWARD)
    data = {"file": str(tmp_path / "rows.npz"), "standardize": True}
    spec, out = module_spec(pool, f"{tmp_path / 'awkward.py'}:Model", data), tmp_path / "out"
    assert port_with(pool, spec, out, None) == ExitCode.OK
    source = (out / "model.py").read_text()
    assert "import os" not in source
    assert "self.cells_ = nn.Dense(3, 20)" in source
    assert "self.drop = nn.Dropout(p=0.05)" in source
    assert "for _ in range(3)" in source
    assert "for layer in self.construct_:" in source
    classes = [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert classes == ["Fold", "Pair", "ModelCell", "Model", "Tanh"]

    expected = exporting.module_expectation(pool, pool.draw(spec, 0), None)
    np.savez(out / "rows.npz", x=expected.x, y=expected.x[:, :2] * 3)
    (out / "alone.py").write_text(ALONE)
    subprocess.run([sys.executable, "alone.py"], cwd=out, check=True, timeout=300)
    found = np.load(out / "found.npz")
    assert np.isnan(found["unloaded"]).all()
    np.testing.assert_allclose(found["loaded"], expected.outputs["y"], rtol=1e-5)
    assert found["losses"][-1] < found["losses"][0] / 2


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("momentum=0.9", "momentum=0.1", "blocks.0.bn1.running_mean"),
        ("nn.Dropout(p=0.2)", "nn.Dropout(p=0.21)", "layer drop dropout scaling"),
        ('pad_mode="pad", padding=1),', 'pad_mode="same"),', "layer stem.2 output"),
        ("self.project(x)", "self.project(ops.stop_gradient(x))", "the whole model in training mode"),
        ("self.fc = ", "self.spare = nn.Dense(1, 1)\n        self.fc = ", "the checkpoint, spare."),
    ],
)
def test_a_port_that_is_tampered_with_is_refused(
    pool, sample, tmp_path, monkeypatch, capsys, right, wrong, reason
):
    worker = pool.framework("mindspore")
    call = worker.call

    def tampering(function, *arguments):
        result = call(function, *arguments)
        if function == worker_only.port_saving.write:
            file = arguments[1] / "model.py"
            assert right in file.read_text()
            file.write_text(file.read_text().replace(right, wrong))
        return result

    monkeypatch.setattr(worker, "call", tampering)
    assert port_with(pool, sample("Residual"), tmp_path, None) == ExitCode.CHECK_FAILED
    assert reason in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten_and_a_list_of_layers_is_refused(pool, sample, tmp_path):
    spec, mine = sample("Quirks"), Path(shutil.copy(SAMPLES, tmp_path / "model.py"))
    with pytest.raises(InputError, match=r"already holds model\.py"):
        port_with(pool, spec, tmp_path, None)
    with pytest.raises(InputError, match="should be a folder"):
        port_with(pool, spec, mine / "inside", None)
    assert mine.read_bytes() == SAMPLES.read_bytes()
    with pytest.raises(InputError, match="has no PyTorch module"):
        port_with(pool, load_spec("linear-line"), tmp_path / "out", None)


@given(st.lists(st.text(max_size=6) | st.sampled_from(["class", "cells", "__x", "a", "a2", "1"])))
def test_any_names_become_distinct_plain_identifiers(wishes):
    names = list(map(Namespace({"cells"}).take, wishes))
    assert len(set(names)) == len(names)
    for name in names:
        assert name.isascii() and name.isidentifier() and not name.startswith("__")
        assert name not in ("cells", *keyword.kwlist)
