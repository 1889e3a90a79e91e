"""Random modules: both frameworks in both modes, and both ONNX files, agree with the float64 module.

The modules of one seed hold every op between them. STEPMARK_RANDOM_MODULES sets how many seeds are drawn.
Compiling under PyTorch takes long, so one module in four is.
"""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from stepmark.backends.session import Session
from stepmark.runs.exporting import export
from stepmark.runs.parity_judge import Judge
from stepmark.suite.adapter import Setup
from stepmark.suite.graph.captured_ops import CAPTURED_OPS
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.measure.exports import expectation, sample_inputs

DRAWN = f"{Path(__file__).parents[1] / 'support' / 'random_modules.py'}:dealt"
SEEDS, HANDS = int(os.environ.get("STEPMARK_RANDOM_MODULES", 1)), 4
OPTIMIZERS = [
    {"optimizer": "sgd", "lr": 1e-4},
    {"optimizer": "adam", "lr": 1e-3},
    {"optimizer": "sgd", "lr": 1e-4, "momentum": 0.9, "weight_decay": 0.01},
    {"optimizer": "adamw", "lr": 1e-3},
]


@pytest.fixture(scope="module")
def random_spec(pool):
    @cache
    def build(seed, hand):
        tables = {
            "loss": "cross_entropy",
            "model": {"pytorch": DRAWN, "args": {"seed": seed, "hand": hand, "hands": HANDS}},
            "data": {"random": {"x": [4, 6, 7], "classes": 3}},
            "train": [OPTIMIZERS[(seed + hand) % 4] | {"batch": 4, "steps": 4}],
        }
        return build_spec("drawn", tables, capture=pool.capture)

    return build


@pytest.fixture(scope="module")
def workers(pool):
    started = {name: pool.start(Setup(name, "compiled", "cpu", 1)) for name in ("mindspore", "pytorch")}
    yield started
    for worker in started.values():
        worker.close()


@pytest.mark.parametrize("hand", range(HANDS))
@pytest.mark.parametrize("seed", range(SEEDS))
def test_frameworks_and_files_agree(seed, hand, random_spec, pool, workers, tmp_path):
    problem = pool.draw(random_spec(seed, hand), seed)
    judge, cells = (
        Judge(pool, problem),
        [("mindspore", "eager"), ("mindspore", "compiled"), ("pytorch", "eager")],
    )
    for backend, mode in [("pytorch", "compiled")] * (hand == seed % HANDS) + cells:
        setup = Setup(backend, mode, "cpu", 1)
        session = workers[backend].create(Session, problem, setup)
        parity = judge.judge(session, setup, session.call(Session.first_losses))
        assert parity.status == "ok", parity.reason

    # Both exporters get what the module itself trained, and both files must give what it gives.
    trained, x = replace(problem, weights=session.call(Session.train).weights), sample_inputs(problem)
    expected = expectation(problem, x, session.call(Session.predict, x))
    for backend in workers:
        record = export(
            pool, backend, pool.onnx_runtime("cpu", 1), trained, tmp_path / "model.onnx", expected
        )
        assert record.status == "ok", f"{backend}: {record.reason}"


def test_the_modules_of_one_seed_hold_every_op(random_spec):
    drawn = {layer.type for hand in range(HANDS) for layer in random_spec(0, hand).network}
    assert set(CAPTURED_OPS) - drawn == set()
