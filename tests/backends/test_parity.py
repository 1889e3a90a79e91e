"""Faults are planted into the real adapters, inside their workers, and parity must say where they are."""

import re
from dataclasses import replace
from functools import partial

import pytest
from faults import CONTROLS, FAULTS, Bench, planted, problem_of

from stepmark.backends.session import Session
from stepmark.cli.parity_command import parity
from stepmark.runs import exporting
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import ExitCode
from stepmark.suite.storage.weights_file import save_weights, with_weights


@pytest.fixture(scope="module")
def bench():
    with Bench() as workers:
        yield workers


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: re.sub(r"\W+", "-", fault.name).strip("-"))
def test_a_fault_is_caught_and_placed(bench, fault):
    found = bench.parity(fault.cell, problem_of(fault.model), fault.planter)
    assert found.status == "mismatch"
    assert fault.is_placed_by(found.reason), found.reason
    assert not all(check.passed for check in found.checks)


@pytest.mark.parametrize(("cell", "model"), CONTROLS)
def test_the_same_cell_passes_without_the_fault(bench, cell, model):
    found = bench.parity(cell, problem_of(model))
    assert (found.status, found.reason) == ("ok", None)
    assert {"loss", "prediction"} < {check.quantity for check in found.checks}


def test_a_native_optimizer_passes_where_it_is_right(bench):
    """So the faults that hand gradients to MindSpore's optimizers are the optimizers' own."""
    found = bench.parity("mindspore eager", problem_of("saturated"), "planters.mindspore:Momentum.plant")
    assert (found.status, found.reason) == ("ok", None)


def test_a_stride_near_one_is_given_as_its_distance_from_one(bench):
    problem, named = problem_of("slow-sgd"), 0
    with bench.session("pytorch eager", problem) as (session, setup):

        def at_another_rate(factor, request):
            method, update, *rest = request.arguments
            if getattr(update, "rate", None):
                update = replace(update, rate=update.rate * factor)
            return session.send(request._replace(arguments=(method, update, *rest)))

        for excess in (sign * 2.0**-power for sign in (1, -1) for power in range(8, 19)):
            hurried = replace(session, send=partial(at_another_rate, 1 + excess))
            found = bench.judge(problem).judge(hurried, setup, [])
            assert "times as far" not in (found.reason or "")
            if said := re.search(r"moves ([\d.]+)% (further|less far) than it should", found.reason or ""):
                named += 1
                assert float(said[1]) == pytest.approx(100 * abs(excess), rel=0.1)
                assert (said[2] == "further") == (excess > 0)
    assert named >= 10


def test_a_check_tells_how_far_it_has_come(bench):
    building, checking = [], []
    judge = Judge(bench, problem_of("redrawn"), tell=building.append)
    with bench.session("pytorch eager", problem_of("redrawn")) as (session, setup):
        found = judge.judge(session, setup, session.call(Session.first_losses), tell=checking.append)
    assert found.status == "ok"
    assert building == ["starting", *(f"update {n}" for n in range(1, 5)), "update 4 (on redrawn points)"]
    assert checking == [*(f"update {number} of 5" for number in range(1, 6)), "evaluation mode"]


def test_a_thorough_check_lists_every_quantity(bench):
    found = bench.parity("pytorch eager", problem_of("tanh-pinn"), thorough=True)
    assert found.status == "ok"
    assert {check.quantity for check in found.checks} == {
        *("output", "u_xx in the equation", "residual 1 in the equation", "loss", "gradient"),
        *("weight", "bias", "momentum_buffer", "prediction"),
    }


def test_a_line_search_is_judged_by_its_loss_and_gradient(bench):
    found = bench.parity("mindspore compiled", problem_of("lbfgs"))
    assert found.status == "ok"
    assert {check.quantity for check in found.checks} == {"loss", "gradient", "prediction"}


def test_trained_weights_raise_no_alarm_where_gradients_cancel(bench):
    with bench.session("pytorch eager", problem_of("lbfgs")) as (session, _):
        trained = replace(problem_of("mlp"), weights=session.call(Session.train).weights)
    found = bench.parity("mindspore compiled", trained, thorough=True)
    assert (found.status, found.reason) == ("ok", None)


@pytest.fixture
def saturating_weights(tmp_path):
    problem, path = problem_of("normed"), tmp_path / "weights.safetensors"
    save_weights(problem, problem.weights | {"layer2.bias": problem.weights["layer2.bias"] + 5}, path)
    return path


def test_given_weights_show_a_fault_that_the_first_ones_do_not(bench, saturating_weights):
    problem, fault = problem_of("normed"), "planters.mindspore:native_tanh"
    assert bench.parity("mindspore compiled", problem, fault).status == "ok"
    found = bench.parity("mindspore compiled", with_weights(problem, saturating_weights), fault)
    assert re.search("layer 3 output: .* this tanh layer", found.reason)


def test_the_command_checks_at_given_weights(saturating_weights, capsys, monkeypatch):
    judged = []

    def judge(pool, problem, tell):
        judged.append(problem)
        return Judge(pool, problem, tell)

    monkeypatch.setattr("stepmark.cli.parity_command.Judge", judge)
    options = Options(["pytorch"], ["eager"], ["cpu"], threads=1)
    assert parity([problem_of("normed").spec], options, saturating_weights) == ExitCode.OK
    assert (judged[0].weights["layer2.bias"] == 5).all()
    assert "layer 2 running_var" in capsys.readouterr().out


def test_without_pytorch_the_status_is_unchecked(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    with WorkerPool(Options(environment={"PYTHONPATH": str(tmp_path)})) as pool:
        found = Judge(pool, problem_of("mlp")).judge(None, Setup("mindspore", "eager", "cpu", 1), [])
    assert (found.status, found.cause) == ("unchecked", "not_installed")
    assert "torch is not installed" in found.reason


@pytest.mark.parametrize(
    ("model", "planter", "layer"),
    [
        ("mlp", "planters.mindspore:exported_slope", "layer 4 (leaky_relu)"),
        ("uneven", "planters.mindspore:exported_uneven_padding", "layer 2 (conv2d)"),
    ],
)
def test_a_wrong_onnx_file_names_its_first_wrong_layer(bench, tmp_path, model, planter, layer):
    exporter, runner = bench.framework("mindspore"), bench.onnx_runtime("cpu", 1)

    def export():
        return exporting.export(bench, "mindspore", runner, problem_of(model), tmp_path / "model.onnx")

    with planted(exporter, planter, exporter.setup):
        wrong = export()
    assert wrong.status == "mismatch", wrong.reason
    assert wrong.reason.endswith(f"the first layer that differs is {layer}")
    assert export().status == "ok"
