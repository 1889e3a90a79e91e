"""Modules from the command line, from a script and in the gate."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from stepmark.cli.parity_command import show
from stepmark.suite.records.results import Cell, Check, Parity

sys.path.insert(0, str(Path(__file__).parents[1] / "gate"))
from test_gate_pytest import commit, gate, repo, write  # noqa: F401

EAGER = ["--backend", "pytorch", "--mode", "eager"]
NETS = """
    import os
    from torch import nn

    def language(tokens):
        return nn.Sequential(nn.Embedding(tokens, 3), nn.Linear(3, 3))

    def broken():
        return 1 / 0

    def fatal():
        os._exit(7)
"""
SCRIPT = """
    import numpy as np, stepmark, torch
    from parts import Scale

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line, self.scale = torch.nn.Linear(2, 1), Scale()

        def forward(self, x):
            return self.scale(self.line(x))

    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(40, 2)
    y, before = x @ torch.tensor([1.0, -2.0]), net(x).detach()
    run = stepmark.run(
        net, data={"x": x, "y": y, "x_test": x.numpy(), "y_test": y.tolist()}, loss="mse",
        train={"optimizer": "sgd", "lr": 0.05, "steps": 100}, target={"mse": 1e-6},
        backend="pytorch", mode="eager", device="cpu", processes=1, inference=False, progress=False,
    )
    assert run.exit_code == 0, run.cells.iloc[0]
    assert torch.equal(net(x), before) and not net.training
    [cell] = stepmark.suite.storage.results_file.read_results(run.folder).cells
    assert np.isclose(cell.first_losses[0], (before[:, 0] - y).square().mean(), rtol=1e-5)
    for wrong, which in ((net.line, {}), (net, {"seed": 1})):
        try:
            run.load_weights(wrong, **which)
        except stepmark.InputError as error:
            print(error)
    assert run.load_weights(net, backend="pytorch") == {}
    assert torch.allclose(net(x)[:, 0], y, atol=1e-2)
"""
PARTS = """
    from torch import nn

    class Scale(nn.Module):
        def forward(self, x):
            return 2 * x
"""
SPEC = """
    loss = "mse"
    model = {{ pytorch = "{}:net" }}
    data = {{ random = {{ x = [4] }} }}
    train = [{{ optimizer = "sgd", batch = 64, steps = 2 }}]
"""
GATED = """
    from torch import nn
    from sizes import WIDTH

    def net():
        return nn.Sequential(nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def parity(folder, *arguments):
    write(folder, {"nets.py": NETS})
    return python(folder, "-m", "stepmark", "parity", *EAGER, *arguments)


def test_parity_needs_no_spec(tmp_path):
    given = ["--input", "5", "--tokens", "7", "--batch", "3", "--args", "{ tokens = 7 }"]
    done = parity(tmp_path, "--pytorch", "nets.py:language", *given)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "language pytorch eager: ok" in done.stdout


def test_a_long_table_keeps_the_first_failure_and_the_worst(capsys):
    checks = [Check("output", str(number), f"layer {number}.", number / 100, 1) for number in range(300)]
    cell = Cell("net", {}, "pytorch", "eager", "cpu", 0, "", "", parity=Parity("mismatch", checks=checks))
    show(cell, Console())
    printed = capsys.readouterr().out
    assert re.findall(r"layer (\d+)\.", printed) == list(map(str, [101, *range(281, 300)]))
    assert "of 300 checks, of which 199 failed" in printed


def test_a_bad_module_shows_the_users_traceback_alone(tmp_path):
    done = parity(tmp_path, "--pytorch", "nets.py:broken", "--input", "5")
    frames = [line for line in done.stderr.splitlines() if line.startswith("  File")]
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr
    assert frames == [f'  File "{tmp_path}/nets.py", line 9, in broken']


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--pytorch", "nets.py:fatal", "--input", "5"], 4, "nets.py:fatal: the worker exited with code 7"),
        (["--pytorch", "a:B", "--input", "3x2"], 2, "--input: give the shape of one row"),
        (["--pytorch", "a:B", "--input", "3", "--args", "[1]"], 2, "--args [1]: write a table"),
        (["cnn", "--tokens", "3"], 2, "go with --pytorch"),
    ],
)
def test_what_ends_parity_early(tmp_path, arguments, code, message):
    done = parity(tmp_path, *arguments)
    assert done.returncode == code and message in done.stderr and "Traceback" not in done.stderr


def test_a_module_needs_pytorch_in_its_interpreter(tmp_path):
    python(tmp_path, "-m", "venv", "--without-pip", "bare")
    done = python(tmp_path, "-m", "stepmark", "check", "resnet", "--python", "pytorch=bare/bin/python")
    assert done.returncode == 2 and "a module needs PyTorch" in done.stderr


def test_a_scripts_own_module_trains_and_takes_its_weights_back(tmp_path):
    write(tmp_path, {"code/script.py": SCRIPT, "code/parts.py": PARTS})
    done = python(tmp_path, "code/script.py")
    assert done.returncode == 0, done.stderr
    assert "differ in bias, line.bias" in done.stdout and "0 trained cells match" in done.stdout


def test_each_side_of_the_gate_runs_its_own_code(repo):  # noqa: F811
    """The spec is in no revision, and what differs is a file that the module's file imports."""
    commit(repo, {"models/nets.py": GATED, "sizes.py": "WIDTH = 4"})
    write(repo, {"sizes.py": "WIDTH = 1000", "../net.toml": SPEC.format(repo / "models/nets.py")})
    record, benchmarks = gate(
        repo, "../net.toml", "--base-ref", "HEAD", "--time-only", "--min-time", "0.01", *EAGER
    )
    net = benchmarks["net/pytorch/eager/cpu"]
    assert (record["verdict"], net["verdict"], net["redefined"]) == ("regression", "slower", True)
    origins = {each["module"]: each for each in record["origins"]}
    assert all(origins[name]["base"] != origins[name]["head"] for name in ("nets", "sizes"))
