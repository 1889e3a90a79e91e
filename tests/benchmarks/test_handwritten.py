"""The benchmarks' hand-written loops train what stepmark trains, or timing them would show nothing."""

from pathlib import Path

import numpy as np
import pytest

from stepmark.backends.launch import start_worker
from stepmark.backends.process.calls import ByName
from stepmark.backends.session import Session
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.spec_files import default_suite
from stepmark.suite.loading.specs import load_spec
from stepmark.suite.measure.parity import FIRST_LOSSES
from stepmark.suite.training.schedules import Schedule

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PYTORCH = Setup("pytorch", "eager", "cpu", 1)
MINDSPORE = Setup("mindspore", "compiled", "cpu", 1)


@pytest.fixture(scope="module")
def workers():
    environment = {"PYTHONPATH": str(BENCHMARKS)}
    with (
        start_worker(PYTORCH, environment=environment) as pytorch,
        start_worker(MINDSPORE, environment=environment) as mindspore,
    ):
        yield {PYTORCH: pytorch, MINDSPORE: mindspore}


@pytest.mark.parametrize("name", default_suite())
def test_first_losses_match(workers, name):
    problem = draw(load_spec(name), 0)
    steps = 3 if problem.spec.network.of_type("conv2d") else FIRST_LOSSES
    schedule = Schedule(problem, 0)
    batches = [schedule.rows(step) for step in range(steps)]
    expected = workers[PYTORCH].create(Session, problem, PYTORCH).call(Session.first_losses)[:steps]
    # MindSpore's stock Adam applies eps in another way, and its tanh is coarser.
    for setup, tolerance in [(PYTORCH, 1e-5), (MINDSPORE, 3e-4)]:
        loop = workers[setup].create(ByName(f"handwritten_{setup.backend}:Loop"), problem, setup)
        losses = loop.call(ByName("losses"), batches)
        np.testing.assert_allclose(losses, expected, rtol=tolerance, err_msg=setup.backend)
        # Small steps would hide a wrong rate in the losses themselves.
        np.testing.assert_allclose(np.diff(losses), np.diff(expected), rtol=0.02, err_msg=setup.backend)
        loop.call(ByName("restart"))
        np.testing.assert_allclose(
            loop.call(ByName("losses"), batches[:2]), losses[:2], rtol=1e-6, err_msg=setup.backend
        )


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("specs/*.toml")), ids=lambda path: path.stem)
def test_held_out_specs_are_valid(path):
    problem = draw(load_spec(path), 0)
    assert np.isfinite(problem.training_rows().x).all()
