"""Facts that every adapter must get right, whatever the reference says."""

import platform
import resource

import numpy as np
import pytest

from stepmark.backends.session import Session
from stepmark.suite.adapter import MODES, Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.spec_files import find, read
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.programs import loss_program


@pytest.fixture(scope="module", params=["pytorch", "mindspore"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def worker(pool, backend):
    with pool.start(Setup(backend, "compiled", "cpu", 1)) as started:
        yield started


def spec_of(layers, data, steps=1, lr=1e-30):
    stage = {"optimizer": "sgd", "lr": lr, "steps": steps}
    return build_spec("test", {"loss": "mse", "model": {"layers": layers}, "data": data, "train": [stage]})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("layer", "size", "expected"),
    [
        ({"type": "conv2d", "out": 1, "kernel": 2, "bias": False}, 3, [37, 47, 67, 77]),
        ({"type": "max_pool2d", "kernel": 2}, 4, [6, 8, 14, 16]),  # the stride is the kernel
        ({"type": "avg_pool2d", "kernel": 2, "padding": 1}, 2, [0.25, 0.5, 0.75, 1]),  # padding counts
    ],
)
def test_worked_example(worker, backend, mode, layer, size, expected, tmp_path):
    image = np.arange(1, size * size + 1, dtype=np.float32).reshape(1, 1, size, size)
    np.savez(tmp_path / "data.npz", x=image.repeat(5, 0), y=np.zeros((5, 4)))
    layers = [layer, {"type": "flatten"}, {"type": "linear", "out": 4, "bias": False}]
    problem = draw(spec_of(layers, {"file": str(tmp_path / "data.npz")}), 0)
    weights = {
        "layer1.weight": np.float32([[[[1, 2], [3, 4]]]]),
        "layer3.weight": np.eye(4, dtype=np.float32),
    }
    session = worker.create(Session, problem, Setup(backend, mode, "cpu", 1))
    session.call(Session.load, weights)
    assert session.call(Session.predict, image).tolist() == [expected]


@pytest.mark.parametrize("mode", MODES)
def test_every_training_step_draws_new_dropout_masks(worker, backend, mode):
    # The rate is almost zero and the batch is whole, so only the masks can make two losses differ.
    layers = [{"type": "linear", "out": 64}, {"type": "dropout"}, {"type": "linear", "out": 1}]
    spec = spec_of(layers, {"inputs": {"a": [0, 1]}, "outputs": {"y": "a"}, "samples": 8}, steps=24)
    history = (
        worker.create(Session, draw(spec, 0), Setup(backend, mode, "cpu", 1))
        .call(Session.train, None, 12)
        .record.history
    )
    assert len({point.loss for point in history}) == 24


@pytest.mark.parametrize("mode", MODES)
def test_a_confident_mistake_has_a_finite_loss_and_moves_the_weights(worker, backend, mode, tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((2, 1)), y=[0, 1], x_test=np.ones((2, 1)), y_test=[0, 1])
    tables = {"loss": "cross_entropy", "model": {"mlp": [1, 2]}, "data": {"file": str(tmp_path / "data.npz")}}
    problem = draw(build_spec("sure", tables | {"train": [{"optimizer": "sgd", "lr": 10, "steps": 2}]}), 0)
    problem.weights.update(
        {"layer1.weight": np.float32([[500], [0]]), "layer1.bias": np.zeros(2, np.float32)}
    )
    session = worker.create(Session, problem, Setup(backend, mode, "cpu", 1))
    # One row of two is wrong by 500. Each of the four weights then moves by 5.
    assert session.call(Session.first_losses) == pytest.approx([250, 240])


def test_mindspore_compiles_an_update_of_hundreds_of_weights(pool):
    tables = {
        "loss": "mse",
        "model": {"mlp": [1] * 120, "activation": "relu"},
        "data": {"random": {"x": [1]}},
    }
    problem = draw(build_spec("deep", tables | {"train": [{"optimizer": "adamw", "steps": 2}]}), 0)
    worker = pool.framework("mindspore")
    assert np.isfinite(worker.create(Session, problem, worker.setup).call(Session.first_losses)).all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_a_large_compiled_step_reuses_its_memory(pool):
    tables = read(find("cnn"))
    tables["train"][0]["batch"] = 400
    setup = Setup("pytorch", "compiled", "cpu", 1)
    with pool.start(setup) as worker:
        session = worker.create(Session, draw(build_spec("cnn", tables), 0), setup)
        faults = []
        for _ in range(6):
            session.call(Session.time_steps, 1)
            faults.append(worker.call(resource.getrusage, resource.RUSAGE_SELF).ru_minflt)
    assert np.diff(faults).min() < 1000  # its first activation alone fills 10,000 pages


def test_taylor_mode_builds_only_the_derivatives_that_are_used():
    def products(residual):
        equation = {
            "domain": {name: [0, 1] for name in "xyzt"},
            "unknowns": "u",
            "residuals": residual,
            "points": 8,
        }
        tables = {"model": {"mlp": [4, 8, 8, 1], "activation": "tanh"}, "equation": equation}
        spec = build_spec("test", tables | {"train": [{"optimizer": "adam", "steps": 1}]})
        last = [node for node in loss_program(spec).nodes if node.op in ("linear", "matmul")]
        return sum(node.args[1].attrs == ("layer3.weight",) for node in last)

    # One pass through the middle layer for the value, and one for each derivative on the way.
    assert [products(text) for text in ("u", "u_t", "u_t - u_xx", "u_xxxx", "u_xxyy")] == [1, 2, 4, 5, 9]


def test_a_deep_network_does_not_overflow_the_stack():
    equation = {"domain": {"x": [0, 1]}, "unknowns": "u", "residuals": "u_xx", "points": 8}
    tables = {"model": {"mlp": [1, *[2] * 400, 1], "activation": "tanh"}, "equation": equation}
    spec = build_spec("test", tables | {"train": [{"optimizer": "adam", "steps": 1}]})
    assert len(loss_program(spec).nodes) < 400 * 20
