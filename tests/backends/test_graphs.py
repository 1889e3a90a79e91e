"""A network that no spec can write: two branches from the input, and one layer that two others read."""

from dataclasses import replace

import numpy as np
import pytest

from stepmark.backends.session import Session
from stepmark.runs.parity_judge import Judge
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import load_spec
from stepmark.suite.spec.layers import Layer

WIDE = ((4,), (4,))
LAYERS = (
    Layer("linear", "1", ("x",), ((2,),), out=4),
    Layer("linear", "2", ("x",), ((2,),), out=4),
    Layer("sin", "3", ("layer1",), WIDE[:1]),
    Layer("residual", "4", ("layer2", "layer3"), WIDE),
    Layer("residual", "5", ("layer4", "layer1"), WIDE),
    Layer("linear", "6", ("layer5",), WIDE[:1], out=1),
)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
def test_every_path_reads_a_graph(pool, backend, mode):
    spec = load_spec("linear-plane")
    problem = draw(replace(spec, network=replace(spec.network, layers=LAYERS)), 0)
    setup, x = Setup(backend, mode, "cpu", 1), problem.inputs(problem.test.x[:5])

    def linear(position, h):
        return h @ problem.weights[f"layer{position}.weight"].T + problem.weights[f"layer{position}.bias"]

    with pool.start(setup) as worker:
        session = worker.create(Session, problem, setup)
        session.call(Session.load, problem.weights)
        expected = linear(6, linear(2, x) + np.sin(linear(1, x)) + linear(1, x))
        assert session.call(Session.predict, x) == pytest.approx(expected, rel=1e-4, abs=1e-8)
        found = Judge(pool, problem).judge(session, setup, session.call(Session.first_losses), thorough=True)
    assert found.status == "ok", found.reason
