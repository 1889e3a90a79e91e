"""Parity layer by layer: planted faults are caught and placed, and right models raise no alarm."""

import gc
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from faults import MOMENTUM, Bench

from stepmark.backends.session import Session
from stepmark.runs.layer_judge import LISTED_CHECKS
from stepmark.runs.parity_judge import Judge
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.measure.layer_cases import checked_state, deviation, magnitude

MODULES = Path(__file__).parents[1] / "support" / "parity_modules.py"
ADAMW = {"optimizer": "adamw", "lr": 1e-3, "batch": 8, "steps": 30}
WIDE, RELU = {"type": "linear", "out": 1024}, {"type": "relu"}


def _module(name, x, *stages, loss="mse", **args):
    # Two full batches and a short one.
    data = {"random": {"x": x, "rows": 20} | ({"classes": 3} if loss == "cross_entropy" else {})}
    model = {"pytorch": f"{MODULES}:{name}", "args": args}
    return {"loss": loss, "model": model, "data": data, "train": list(stages or [ADAMW])}


MODELS = {
    "resnet": _module(
        *("ResNet18", [3, 16, 16], ADAMW, MOMENTUM | {"batch": 8, "steps": 3}),
        loss="cross_entropy",
        classes=3,
        width=4,
        strides=[2],
        dropout=0.25,
    ),
    "reversing": _module("Reversing", [3]),
    "hooked": _module("Hooked", [3]),
    **{
        f"masked by {fill}": _module(
            *("MaskedScores", [4, 4]),
            {"optimizer": "sgd", "lr": 1e-7, "batch": 8, "steps": 8, "schedule": "step", "step_size": 5},
            {"optimizer": "lbfgs", "steps": 2},
            loss="mae",
            fill=fill,
        )
        for fill in ("-inf", "-3.4e38", "-1e4")
    },
    "steep": _module("Steep", [3]),
    "large spec": {
        "loss": "mse",
        "model": {
            "layers": [WIDE, {"type": "dropout"}, {"type": "leaky_relu"}, WIDE, RELU, WIDE | {"out": 1}]
        },
        "data": {"random": {"x": [2], "rows": 16}},
        "train": [ADAMW],
    },
}


@pytest.fixture(scope="module")
def bench():
    with Bench() as workers:
        spec = cache(lambda model: build_spec("model", MODELS[model], capture=workers.capture))
        workers.problem = cache(lambda model, seed=0: workers.draw(spec(model), seed))
        yield workers


def judged(bench, cell, model, planter=None, seed=0):
    return bench.parity(cell, bench.problem(model, seed), planter and f"planters.{planter}")


LAYER = "its inputs are the reference's, so look at this"
OPTIMIZER = "look at the optimizer"
HANDED_ON = "what one step hands to the next"
# fmt: off
FAULTS = [
    ("pytorch eager", "resnet", "layers:first_convolution_gradient", "conv1",
     f"layer by layer, conv1.weight gradient: .*{LAYER} convolution layer$"),
    ("mindspore eager", "resnet", "layers:first_convolution_gradient", "conv1",
     f"layer by layer, conv1.weight gradient: .*{LAYER} convolution layer$"),
    ("pytorch eager", "resnet", "layers:first_gradient_in_the_step", "conv1",
     "update 1, conv1.weight exp_avg: .*the gradient inside the step"),
    ("mindspore compiled", "resnet", "layers:first_gradient_in_the_step", "conv1",
     "update 1, conv1.weight exp_avg: .*the gradient inside the step"),
    ("pytorch eager", "resnet", "layers:norm_eps", "bn1",
     f"layer by layer, layer bn1 output: .*{LAYER} batch_norm layer; 3 more layers differ"),
    ("pytorch eager", "resnet", "layers:frozen_norm_eps", "bn1", "in evaluation mode, layer bn1 output"),
    ("pytorch eager", "resnet", "layers:running_variance", "bn1", "layer by layer, bn1.running_var: "),
    ("pytorch eager", "resnet", "layers:unscaled_dropout", "drop", "layer drop dropout scaling"),
    ("pytorch eager", "resnet", "planting:ReseededEachStep.plant", None, "mask renewal between steps"),
    ("pytorch eager", "resnet", "layers:OtherEps.plant", ..., f"update 1, .*{OPTIMIZER}"),
    ("pytorch eager", "steep", "layers:OtherEps.plant", "first", f"shrunk to near eps.*{OPTIMIZER}"),
    ("pytorch eager", "resnet", "layers:OtherMomentum.plant", ..., f"stage 2, update 2, .*{OPTIMIZER}"),
    ("pytorch eager", "resnet", "planting:RateSlightlyHigh.plant", "conv1", "moves 0.1% further"),
    ("pytorch eager", "resnet", "planting:DroppedShortBatch.plant", ..., r"update 3 \(a short batch\)"),
    ("pytorch eager", "resnet", "planting:ShiftedRows.plant", None, "how the step takes its batch"),
    ("pytorch eager", "resnet", "planting:MeanRateOfEachPlan.plant", ..., "its own rate"),
    ("pytorch eager", "resnet", "planting:FirstBatchOfEachCall.plant", None, f"update 4 of .*{HANDED_ON}"),
    ("pytorch eager", "resnet", "layers:StaleWeights.plant", None, f"update 2 of .*{HANDED_ON}"),
    ("pytorch eager", "resnet", "pytorch:summed_cross_entropy", None, "the whole model, loss: "),
    ("pytorch eager", "masked by -1e4", "layers:first_gradient_in_the_step", "scores", "a magnified rate"),
    *(("pytorch eager", f"masked by {fill}", "layers:slightly_wrong_sum", "add", "layer add output")
      for fill in ("-inf", "-3.4e38", "-1e4")),
    ("pytorch eager", "large spec", "layers:first_linear_gradient", "1",
     f"layer 1 weight gradient: .*{LAYER} linear layer$"),
]
# fmt: on


@pytest.mark.parametrize(("cell", "model", "planter", "layer", "reason"), FAULTS)
def test_a_fault_is_caught_and_placed(bench, cell, model, planter, layer, reason):
    found = judged(bench, cell, model, planter)
    assert found.status == "mismatch"
    assert re.search(reason, found.reason), found.reason
    assert layer is ... or layer in {check.layer for check in found.checks if not check.passed}


@pytest.mark.parametrize(
    ("cell", "model", "seed"),
    [
        *(("pytorch eager", "resnet", seed) for seed in range(3)),
        *(("mindspore eager", model, 0) for model in MODELS if model not in ("reversing", "hooked")),
        ("mindspore compiled", "resnet", 1),
        ("mindspore compiled", "large spec", 0),
        ("pytorch eager", "large spec", 0),
    ],
)
def test_a_right_cell_raises_no_alarm(bench, cell, model, seed):
    found = judged(bench, cell, model, seed=seed)
    assert (found.status, found.reason) == ("ok", None)
    quantities = {check.quantity for check in found.checks}
    assert quantities >= {"output", "input gradient", "gradient", "loss", "weight", "prediction"}
    assert len(found.checks) <= LISTED_CHECKS + len(quantities)


@pytest.mark.parametrize(("model", "weight"), [("reversing", "second.weight"), ("hooked", "second.weight")])
def test_a_backward_pass_that_the_capture_misses_is_every_cells_mismatch(bench, model, weight):
    for cell in ("pytorch eager", "mindspore eager"):
        found = judged(bench, cell, model)
        assert found.status == "mismatch"
        assert f"capture differs from the module at {weight} gradient in training mode" in found.reason
        assert "custom autograd.Function's backward or a tensor hook" in found.reason


def test_an_adapter_without_single_layers_gets_the_whole_model_checks(bench):
    found = judged(bench, "pytorch eager", "large spec", "layers:ThirdParty.plant")
    assert found.status == "ok"
    assert {"loss", "gradient", "exp_avg", "prediction"} <= {check.quantity for check in found.checks}
    assert not any("layer by layer" in check.where for check in found.checks)


def test_no_tensor_of_the_checked_state_is_even(bench):
    problem = bench.problem("resnet")
    for name, value in checked_state(problem).items():
        assert np.ptp(value) > 0
        assert (value is problem.weights[name]) == (np.ptp(problem.weights[name]) > 0)
        assert not name.endswith("running_var") or value.min() > 0


def test_the_files_are_made_again_if_lost_and_go_with_the_judge(bench):
    judge = Judge(bench, problem := bench.problem("masked by -inf"))
    shutil.rmtree(judge.layered.folder)
    with bench.session("pytorch eager", problem) as (session, setup):
        assert judge.judge(session, setup, session.call(Session.first_losses)).status == "ok"
    folder = judge.layered.folder
    assert any(folder.iterdir())
    del judge
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize("fill", [-np.inf, -3e38, -1e4])
def test_masked_entries_hide_nothing_beside_them(fill):
    value = np.array([fill, 1, -2], np.float32)
    assert magnitude(value)[0] == 2
    assert deviation(value, value).tolist() == [0, 0]
    assert deviation(value + np.float32([0, 0.5, 0]), value)[0] == 0.5
    assert deviation(np.float32([0, 1, -2]), value)[1] >= 1e4
    assert np.isnan(deviation(np.float32([fill, np.nan, -2]), value)).all()
