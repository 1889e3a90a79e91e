"""Training that goes on from a checkpoint, in another process, ends on the same weights bit for bit."""

from pathlib import Path

import pytest

from stepmark.backends.launch import start_worker
from stepmark.backends.session import Session
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.loading.specs import build_spec

DROPOUT = {
    "loss": "mse",
    "model": {
        "layers": [
            {"type": "linear", "out": 6},
            {"type": "batch_norm"},
            {"type": "dropout", "p": 0.3},
            {"type": "linear", "out": 1},
        ]
    },
    "data": {"inputs": {"x": {"uniform": [-1, 1]}}, "outputs": {"y": "x**2"}, "samples": 32},
    "train": [{"optimizer": "adam", "lr": 0.01, "steps": 40, "batch": 8, "schedule": "cosine"}],
}
SEARCH = {
    "model": {"mlp": [1, 4, 1], "activation": "tanh"},
    "equation": {
        "domain": {"x": [0, 1]},
        "unknowns": ["u"],
        "residuals": ["u_x - cos(6 * x)"],
        "points": 16,
    },
    "train": [{"optimizer": "adam", "steps": 10}, {"optimizer": "ssbfgs", "steps": 10, "redraw_every": 4}],
}
MODULE = DROPOUT | {
    "model": {"pytorch": f"{Path(__file__).parents[1] / 'support' / 'sample_modules.py'}:Quirks"},
    "data": {"random": {"x": [5]}},
}
# The last checkpoint falls: inside an epoch; between two stages; on a redraw; between two redraws.
CASES = [(DROPOUT, 11, 33), (MODULE, 13, 39), (SEARCH, 10, 10), (SEARCH, 14, 14), (SEARCH, 15, 15)]


def bits(trained):
    history = [(point.step, point.loss, point.metric) for point in trained.record.history]
    return {name: array.tobytes() for name, array in trained.weights.items()}, trained.metrics, history


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
def test_resumed_weights_equal_those_of_an_unbroken_run(pool, tmp_path, backend, mode):
    setup = Setup(backend, mode, "cpu", 1)
    with start_worker(setup) as first, start_worker(setup) as second:
        for tables in (DROPOUT, MODULE, SEARCH):
            problem = pool.draw(build_spec("resumed", tables, capture=pool.capture), 0)
            sessions = [worker.create(Session, problem, setup) for worker in (first, second)]
            for every, last in (case[1:] for case in CASES if case[0] is tables):
                checkpoint, seen = tmp_path / f"{every}.npz", []
                unbroken = sessions[0].call(Session.train, checkpoint, every)
                # The interval is the checkpoint's, whatever is asked for now.
                resumed = sessions[1].reporting(seen.append).call(Session.train, checkpoint, 3)
                assert seen[0].step == last + 1
                assert bits(resumed) == bits(unbroken), f"from step {last}"
