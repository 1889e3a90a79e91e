"""What Inductor gets wrong if a module's step is handed to it as PyTorch would write it."""

from pathlib import Path

import numpy as np
import pytest

from stepmark.backends.session import Session
from stepmark.runs.parity_judge import Judge
from stepmark.suite.loading.specs import build_spec

SUPPORT = Path(__file__).parents[1] / "support"


def compiled(pool, module, data):
    """The problem, and its session."""
    tables = {"loss": "mse", "model": {"pytorch": f"{SUPPORT}/{module}"}, "data": {"random": data}}
    tables["train"] = [{"optimizer": "sgd", "lr": 1e-12, "batch": 4, "steps": 6}]
    problem, worker = (
        pool.draw(build_spec("module", tables, capture=pool.capture), 0),
        pool.framework("pytorch"),
    )
    return problem, worker.create(Session, problem, worker.setup)


def trained_losses(pool, module, data):
    return [point.loss for point in compiled(pool, module, data)[1].call(Session.train).record.history]


def test_an_average_pool_that_overhangs_its_padding_has_the_right_gradient(pool):
    problem, session = compiled(pool, "parity_modules.py:overhanging_pool", {"x": [1, 6, 7]})
    parity = Judge(pool, problem).judge(session, pool.framework("pytorch").setup, [])
    assert parity.status == "ok", parity.reason


def test_dropout_after_a_norm_uses_the_mask_that_it_draws(pool):
    losses = trained_losses(pool, "parity_modules.py:DroppedEmbedding", {"x": [32], "tokens": 9})
    assert np.sqrt(losses) == pytest.approx(100, rel=0.05)


def test_recurrent_layers_train(pool):
    assert np.isfinite(trained_losses(pool, "sample_modules.py:Recurrent", {"x": [5, 3]})).all()
