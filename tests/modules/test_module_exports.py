"""After training, a module is scored, pictured and exported as a spec's network is."""

import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from stepmark.backends import exporter, worker_only
from stepmark.backends.process.calls import ByName
from stepmark.runs.exporting import export
from stepmark.suite.adapter import Setup
from stepmark.suite.errors import Unsupported
from stepmark.suite.graph.captured_ops import CAPTURED_OPS
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec
from stepmark.suite.measure.exports import expectation, inference_batches, sample_inputs, verified_batch_sizes
from stepmark.suite.measure.plot_data import picture
from stepmark.suite.spec.sources import Samples
from stepmark.suite.training.scoring import Scorer

SUPPORT = Path(__file__).parents[1] / "support"
NETS = """
import torch
from torch import nn

class Words(nn.Module):
    def __init__(self, tokens=11, lowest=-1e9):
        super().__init__()
        self.embed, self.head, self.lowest = nn.Embedding(tokens, 4), nn.Linear(4, tokens), lowest
        self.register_buffer("banned", torch.arange(tokens) == tokens - 1)

    def forward(self, x):
        return self.head(self.embed(x).tanh()) + torch.where(self.banned, self.lowest, 0.0)

class Maps(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.SiLU(), nn.Conv1d(3, 2, 1))
        self.shortcut = nn.Conv1d(2, 2, 1)

    def forward(self, x):
        return self.main(x) + self.shortcut(x)

class MixesRows(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return super().forward(x - x.mean(0)).squeeze()

class Steps(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        y = super().forward(x)
        return y + torch.sign(y / 3 * 3 - y)
"""
RANDOM = np.random.default_rng(0)
WORDS = {"x": RANDOM.integers(10, size=(20, 6)), "y": RANDOM.integers(10, size=(20, 6))}
MAPS = {name: RANDOM.normal([[5], [-300]], [[2], [40]], (20, 2, 7)).astype(np.float32) for name in "xy"}
TABLE = {"x": RANDOM.normal(size=(20, 3)).astype(np.float32), "y": RANDOM.normal(size=(20, 2))}


@pytest.fixture(scope="module")
def problem_of(pool, tmp_path_factory):
    folder, worker = tmp_path_factory.mktemp("nets"), pool.reference()
    (folder / "exported_nets.py").write_text(NETS)

    def drawn(name, arrays, loss="mse", standardize=False, **args):
        np.savez(folder / "data.npz", **arrays)
        tables = {
            "loss": loss,
            "model": {"pytorch": f"{folder}/exported_nets.py:{name}", "args": args},
            "data": {"file": str(folder / "data.npz"), "standardize": standardize},
            "train": [{"optimizer": "sgd", "steps": 1}],
        }
        spec = build_spec(
            name, tables, capture=lambda source: worker.call(worker_only.tracing.capture, source)
        )
        return draw(spec, 0, lambda *source: worker.call(worker_only.building.first_weights, *source))

    return drawn


@pytest.fixture(scope="module")
def words(problem_of):
    return problem_of("Words", WORDS, "cross_entropy")


@pytest.fixture(scope="module")
def maps(problem_of):
    return problem_of("Maps", MAPS, standardize=True)


def exported(pool, folder, problem, backend="pytorch", expected=None):
    return export(pool, backend, pool.onnx_runtime("cpu", 1), problem, folder / "m.onnx", expected)


def with_fault(pool, folder, problem, name, factor):
    """The verdict on a file that is written with one weight changed."""
    framework, written = pool.framework("pytorch"), problem.weights | {name: problem.weights[name] * factor}
    call = framework.call

    def faulty(function, *arguments):
        if function is exporter.export:
            arguments = (arguments[0], replace(arguments[1], weights=written), *arguments[2:])
        return call(function, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framework, "call", faulty)
        return exported(pool, folder, problem)


def test_pytorch_exports_every_captured_op(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    worker = pool.start(setup := Setup("pytorch", "eager", "cpu", 1))
    tried, wrong = worker.call(ByName("exported_ops:disagreements"), setup, tmp_path / "ops.onnx")
    worker.close()
    assert tried >= set(CAPTURED_OPS) and not wrong


@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
def test_a_file_takes_tokens_and_gives_logits_at_each_position(pool, words, backend, tmp_path):
    record = exported(pool, tmp_path, words, backend)
    assert record.status == "ok" and record.allowed_error < 1e-4, record
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [(end.type, end.shape) for end in (*session.get_inputs(), *session.get_outputs())] == [
        ("tensor(int64)", ["batch", 6]),
        ("tensor(float)", ["batch", 6, 11]),
    ]


def test_a_logit_that_is_ruled_out_hides_no_fault_in_the_others(pool, words, tmp_path):
    record = with_fault(pool, tmp_path, words, "embed.weight", 1.0003)
    assert record.status == "mismatch" and record.reason.endswith("layer embed (embedding)"), record


def test_infinite_logits_are_no_fault(pool, problem_of, tmp_path):
    problem = problem_of("Words", WORDS, "cross_entropy", lowest=-np.inf)
    assert exported(pool, tmp_path, problem).status == "ok"


@pytest.mark.parametrize("backend", ["pytorch", "mindspore"])
def test_scaling_of_any_rank_is_in_the_file(pool, maps, backend, tmp_path):
    record = exported(pool, tmp_path, maps, backend)
    assert record.status == "ok" and record.allowed_error < 1e-4, record
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": MAPS["x"]})
    assert y.mean((0, 2)) == pytest.approx([5, -300], rel=0.4)


def test_the_faulty_layer_is_named_though_a_later_branch_is_right(pool, maps, tmp_path):
    record = with_fault(pool, tmp_path, maps, "main.2.weight", 1.001)
    assert record.status == "mismatch" and record.reason.endswith("layer main.2 (convolution)"), record


def test_a_file_is_held_to_the_module_itself_and_not_to_its_capture(pool, maps, tmp_path):
    network = maps.spec.module
    layers = tuple(
        replace(layer, type="gelu") if layer.type == "silu" else layer for layer in network.evaluation
    )
    problem = replace(maps, spec=replace(maps.spec, network=replace(network, evaluation=layers)))
    framework, x = pool.framework("pytorch"), sample_inputs(problem)
    trained = expectation(problem, x, framework.call(exporter.prediction, framework.setup, problem, x))
    for expected in (None, trained):
        record = exported(pool, tmp_path, problem, expected=expected)
        assert record.status == "mismatch" and "may differ from the module" in record.reason


def test_a_module_may_mix_its_rows(pool, problem_of, tmp_path):
    assert exported(pool, tmp_path, problem_of("MixesRows", TABLE)).status == "ok"


def test_a_jump_is_not_taken_for_rounding(pool, problem_of, tmp_path):
    assert with_fault(pool, tmp_path, problem_of("Steps", TABLE), "weight", 1.5).status == "mismatch"


def test_weights_that_no_file_can_hold_are_refused(maps, tmp_path):
    huge = replace(maps, weights=maps.weights | {"shortcut.bias": np.broadcast_to(np.float32(0), 2**29)})
    with pytest.raises(Unsupported, match=r"take 2\.00 GiB"):
        exporter.export(Setup("pytorch", "eager", "cpu", 1), huge, None, MAPS["x"], tmp_path / "m.onnx")


@pytest.mark.parametrize("axis", [1, 2])
def test_labels_at_each_position_are_scored_and_counted(words, axis):
    logits = RANDOM.normal(size=(11, 11))
    shape = (11, 6) if axis == 1 else (6, 11)
    *layers, last = words.spec.network.layers
    network = replace(words.spec.network, layers=(*layers, replace(last, shape=(-1, *shape))))
    problem = replace(words, spec=replace(words.spec, network=network, class_axis=axis))
    scorer = Scorer(problem, None, SimpleNamespace(predict=lambda x: np.moveaxis(logits[x], 2, axis)))
    pairs = list(zip(problem.test.x.flat, problem.test.y.flat, strict=True))
    right = sum(logits[token].argmax() == label for token, label in pairs)
    losses = [np.log(np.exp(logits[token]).sum()) - logits[token, label] for token, label in pairs]
    assert scorer.metrics({}) == pytest.approx({"accuracy": right / 24, "cross_entropy": np.mean(losses)})
    drawn = picture(problem, scorer.predict, {})
    assert np.sum(drawn["confusion"]) == 24 and np.trace(drawn["confusion"]) == right and not drawn["images"]


def test_maps_are_pictured_by_values_from_all_over_them(maps):
    same = replace(maps, test=Samples(maps.test.x, maps.test.x))
    (panel,) = picture(same, lambda x: x, {})["outputs"]
    assert panel["true"] == panel["predicted"] and min(panel["true"]) < -200 < 0 < max(panel["true"])


def test_memory_and_batch_sizes_follow_the_models_size(problem_of):
    rows = {name: RANDOM.integers(10, size=(200, 64)) for name in "xy"}
    problem = problem_of("Words", rows, "cross_entropy", tokens=50257)
    x = sample_inputs(problem)
    for sizes in (verified_batch_sizes(len(x)), [len(batch) for batch in inference_batches(x)]):
        assert len(set(sizes)) == 3 and max(sizes) <= 8 and exporter.EXPORT_BATCH not in sizes
    adapter = SimpleNamespace(predict=lambda x: np.zeros((*x.shape, 50257), np.float32))
    tracemalloc.start()
    metrics = Scorer(problem, None, adapter).metrics({})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert metrics["cross_entropy"] == pytest.approx(np.log(50257))
    assert peak < problem.test.y.size * 50257 * 4  # all of the logits, even in float32
