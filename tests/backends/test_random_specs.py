"""Random specs: both frameworks in both modes, and both ONNX files, agree with the float64 reference.

STEPMARK_RANDOM_SPECS sets how many are drawn. Compiling under PyTorch takes seconds, so one in four is.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
from random_specs import random_spec

from stepmark.backends.session import Session
from stepmark.runs.exporting import export
from stepmark.runs.parity_judge import Judge
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.measure.exports import expectation, sample_inputs


@pytest.fixture(scope="module")
def worker_for(pool):
    workers = {}

    def worker(backend):
        if backend not in workers or not workers[backend].alive:
            workers[backend] = pool.start(Setup(backend, "compiled", "cpu", 1))
        return workers[backend]

    yield worker
    for started in workers.values():
        started.close()


def trainable(spec, seed, pool):
    """A random rate can blow a high-order equation up, so it is lowered until the float64 loss stays put."""
    for _ in range(5):
        problem = draw(spec, seed)
        judge = Judge(pool, problem)
        losses = judge.reference.first_losses.values["loss"] if judge.reference else ()
        if len(losses) >= 4 and max(losses) < 10 * losses[0]:
            return problem, judge
        spec = replace(spec, stages=tuple(replace(stage, lr=stage.lr / 1000) for stage in spec.stages))
    raise AssertionError(judge.why_unchecked)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STEPMARK_RANDOM_SPECS", 9))))
def test_frameworks_and_files_agree(seed, pool, worker_for, tmp_path):
    problem, judge = trainable(random_spec(seed, tmp_path), seed, pool)
    cells = [("mindspore", "eager"), ("mindspore", "compiled"), ("pytorch", "eager")]
    for backend, mode in [("pytorch", "compiled")] * (seed % 4 == 0) + cells:
        setup = Setup(backend, mode, "cpu", 1)
        session = worker_for(backend).create(Session, problem, setup)
        parity = judge.judge(session, setup, session.call(Session.first_losses))
        assert parity.status == "ok", parity.reason

    # What torch.nn trained is what both exporters get, so the two files must also agree with each other.
    trained, x = replace(problem, weights=session.call(Session.train).weights), sample_inputs(problem)
    y = session.call(Session.predict, x)
    assert np.isfinite(y).all()
    for backend in ("pytorch", "mindspore"):
        runner, path = pool.onnx_runtime("cpu", 1), tmp_path / f"{backend}.onnx"
        record = export(pool, backend, runner, trained, path, expectation(problem, x, y))
        assert record.status == "ok", f"{backend}: {record.reason}"
