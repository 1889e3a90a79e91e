"""What the capture makes of a user's module, and how it refuses one."""

import re
import textwrap
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from stepmark.backends.worker_only import building, tracing
from stepmark.suite.errors import InputError
from stepmark.suite.spec.captured import ModuleSource

SAMPLES = Path(__file__).parents[1] / "support" / "sample_modules.py"
X = np.random.default_rng(0).standard_normal((2, 5)).astype(np.float32)
NET = """import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 3)
        {held}

    def forward(self, x):
        h = self.fc(x)
{body}
"""
FIRST_LINE = 12  # of the body


@pytest.fixture
def source(tmp_path):
    folders = count()

    def write(body="return h", held="", text=None, **settings):
        folder = tmp_path / str(next(folders))
        folder.mkdir()
        (folder / "nets.py").write_text(text or NET.format(held=held, body=textwrap.indent(body, " " * 8)))
        return ModuleSource(f"{folder / 'nets.py'}:Net", str(folder), X, **settings)

    return write


@pytest.fixture
def capture(pool):
    return lambda source: pool.reference().call(tracing.capture, source)


@pytest.fixture
def refusal(capture):
    def message(source):
        with pytest.raises(InputError) as caught:
            capture(source)
        return str(caught.value)

    return message


def test_layers_and_weights_have_the_modules_names(capture):
    network = capture(ModuleSource(f"{SAMPLES}:Quirks", str(SAMPLES.parent), X))
    assert [layer.name for layer in network.of_type("dense")] == ["first", "shared.0", "shared.0#2", "out"]
    assert set(network.parameters) == {
        "gain",
        *(f"{layer}.{part}" for layer in ("shared.0", "shared.1", "out") for part in ("weight", "bias")),
    }
    assert {"first.weight", "unused.bias", "level", "shared.1.running_var"} <= set(network.statistics)
    assert [len(network.in_mode(mode).of_type("dropout", "store")) for mode in (True, False)] == [2, 0]


def test_a_tied_weight_is_one_weight(capture, source):
    held = "self.other = nn.Linear(5, 3, bias=False); self.other.weight = self.fc.weight"
    network = capture(source("return h + self.other(x * x)", held))
    assert list(network.parameters) == ["fc.weight", "fc.bias"]
    assert [list(layer.parameters)[0] for layer in network.of_type("dense")] == ["fc.weight"] * 2  # noqa: RUF015


@pytest.mark.parametrize(
    "body",
    [
        "return h + self.other(x).detach()",
        "with torch.no_grad():\n    g = self.other(x)\nreturn h + g",
        "return h * (self.other(x) > 0)",
    ],
)
def test_a_weight_that_no_gradient_reaches_is_not_trained(capture, source, body):
    assert list(capture(source(body, "self.other = nn.Linear(5, 3)")).parameters) == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    ("result", "shape"),
    [("h, x", (3,)), ("{'hidden': x, 'logits': h}", (3,)), ("[None, (h, x)]", (3,)), ("h.sum(1)", (1,))],
)
def test_the_output_is_the_logits_or_the_first_tensor(capture, source, result, shape):
    assert capture(source(f"return {result}")).layers[-1].out_shape == shape


def test_a_weight_may_be_named_as_the_input_is(capture, source):
    network = capture(source("return h * self.x", "self.x = nn.Parameter(torch.ones(3))"))
    assert "self.x" in network.parameters


def test_a_layer_that_is_named_by_a_keyword_is_refused(refusal, source):
    held = "self.parts = nn.ModuleDict({'in': nn.Linear(3, 3)})"
    assert "parts.in.weight" in refusal(source("return self.parts['in'](h)", held))


def test_a_mask_that_hides_nothing_leaves_no_op(capture, source):
    network = capture(source("return (h + torch.zeros(len(h), 3)) * torch.ones(3)"))
    assert [layer.name for layer in network] == ["fc"]


def test_a_slice_of_a_list_of_layers_keeps_their_names(capture, source):
    held = "self.stack = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))"
    network = capture(source("for each in self.stack[1:2]:\n    h = each(h)\nreturn self.stack[2:](h)", held))
    assert [layer.name for layer in network] == ["fc", "stack.1", "stack.2"]


def test_every_op_that_is_left_is_listed_with_its_line(refusal, source):
    body = "a = h.sort(1).values\nb = a.lgamma()\nunneeded = h.digamma()\nreturn b + torch.randn_like(b)"
    listed = re.findall(r"nets\.py:(\d+): (\S+)", refusal(source(body)))
    assert [(int(line) - FIRST_LINE, op) for line, op in listed] == [
        (0, "aten.sort"),
        (1, "aten.lgamma"),
        (3, "aten.randn_like"),
    ]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "return h if h.sum() > 0 else -h",
            f"nets.py:{FIRST_LINE}: what the module does here depends on the data",
        ),
        ("return h * h[h > 0].sum()", f"nets.py:{FIRST_LINE}: aten.index"),
        ("return h * h.max().item()", f"nets.py:{FIRST_LINE}: "),
        ("return h - h[0]", f"nets.py:{FIRST_LINE}: aten.select along the batch axis"),
        ("return h + torch.arange(len(h))[:, None]", "depend on a row's place in the batch"),
        ("return (h @ h.T) @ h", "two axes that grow with the batch"),
        ("return torch.stack([row * 2 for row in h])", "depends on the batch size"),
        ("return h if len(h) > 4 else -h", "depends on the batch size"),
        ("return h if len(h) % 2 else -h", "depends on the batch size"),
        ("import random\nreturn h if random.random() < 0.99 else -h", "Python's or NumPy's generator"),
        ("return h.T", "the batch as its first axis"),
        ("return h.argmax(1)", "must hold floats"),
        ("return 'h'", "holds no tensor"),
        ("return self.fc.bias.expand(len(x), 3)", "does not depend on its input"),
        ("return nn.functional.dropout(h)", "draws random numbers in evaluation mode"),
    ],
)
def test_what_can_not_be_captured_is_refused(refusal, source, body, words):
    assert words in refusal(source(body))


@pytest.mark.parametrize(
    ("settings", "doing", "last"),
    [
        ({"text": "import no_such_package"}, "importing", "ModuleNotFoundError"),
        ({"text": "def Net(:"}, "importing", "SyntaxError"),
        ({"text": "import sys\nsys.exit(3)"}, "importing", "SystemExit"),
        ({"held": "1 / 0"}, "being built", "ZeroDivisionError"),
        ({"body": "return self.fc(h)"}, "running in training mode", "RuntimeError: mat1 and mat2"),
    ],
)
def test_a_failure_shows_the_users_traceback_alone(refusal, source, settings, doing, last):
    message = refusal(source(**settings))
    assert f"failed while {doing}" in message
    assert message.splitlines()[-1].startswith(last)
    files = re.findall(r'File "(.+?)"', message)
    assert files[0].endswith("nets.py")
    assert all(file.endswith("nets.py") or "/torch/" in file for file in files)


def test_weights_that_do_not_fit_are_listed(refusal, source, tmp_path):
    path = tmp_path / "trained.safetensors"
    save_file({"fc.weight": np.zeros((4, 5), np.float32), "head.bias": np.zeros(3, np.float32)}, path)
    message = refusal(source(weights=str(path)))
    assert all(words in message for words in ("lacks fc.bias", "head.bias", "fc.weight ([4, 5], not [3, 5])"))


def test_weights_load_into_a_module_that_asks_for_their_version(pool, source, tmp_path, capture):
    held = "self.register_load_state_dict_pre_hook(lambda _, __, ___, facts, *____: facts['version'])"
    weights = {"fc.weight": np.full((3, 5), 2, np.float32), "fc.bias": np.ones(3, np.float32)}
    save_file(weights, tmp_path / "trained.safetensors")
    made = source(held=held, weights=str(tmp_path / "trained.safetensors"))
    assert capture(made).size == 18
    assert pool.reference().call(building.first_weights, made, 0)["fc.weight"].tolist() == [[2] * 5] * 3


def test_a_pickled_object_is_never_loaded(refusal, source, tmp_path):
    path, sign = tmp_path / "trained.pt", tmp_path / "ran"
    path.write_bytes(f"cos\nmkdir\n(V{sign}\ntR.".encode())
    assert "state_dict" in refusal(source(weights=str(path)))
    assert not sign.exists()


def test_the_digest_follows_the_code_and_what_it_imports(capture, source):
    def digest(factor):
        made = source("from factors import FACTOR\nreturn h * FACTOR")
        Path(made.folder, "factors.py").write_text(f"FACTOR = {factor}")
        network = capture(made)
        assert network.layers[-1].operands[1] == factor
        return network.digest

    assert digest(2) == digest(2) != digest(3)


def test_first_weights_follow_the_seed(pool, source):
    made = source()
    one, again, other = (pool.reference().call(building.first_weights, made, seed) for seed in (1, 1, 2))
    assert np.array_equal(one["fc.weight"], again["fc.weight"])
    assert not np.array_equal(one["fc.weight"], other["fc.weight"])
