"""MindSpore's rules give PyTorch's float64 values and gradients: op by op, under jit, and in an ONNX file."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import op_cases
import pytest

from stepmark.backends.process.calls import ByName
from stepmark.suite.adapter import Setup
from stepmark.suite.graph.captured_ops import CAPTURED_OPS

SEED, BATCH = 0, 4
MINDSPORE = Setup("mindspore", "eager", "cpu", 1)
# Of a result's largest value. MindSpore's exp alone is off by 2e-6.
TOLERANCE = 6e-6


@cache
def cases(family):
    return list(op_cases.FAMILIES[family](np.random.default_rng(SEED)))


@pytest.fixture(scope="module")
def workers(pool):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(op_cases.__file__).parent))
        pytorch, mindspore = pool.start(Setup("pytorch", "eager", "cpu", 1)), pool.start(MINDSPORE)
    yield pytorch, mindspore
    pytorch.close()
    mindspore.close()


def assert_close(found, expected):
    for label, value in found.items():
        wanted = expected[label]
        assert (value.shape, value.dtype.kind) == (wanted.shape, wanted.dtype.kind), label
        if wanted.dtype.kind == "f":
            # Large values must not hide an error in small ones.
            scale = min(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 10)
            np.testing.assert_allclose(value, wanted, TOLERANCE, TOLERANCE * scale, err_msg=label)
        else:
            np.testing.assert_array_equal(value, wanted, label, strict=True)


def run_file(path, stand_ins, inputs):
    """Turns the file's weights into inputs, so that each can have another batch size."""
    model = onnx.load(path)
    graph = model.graph
    for node in graph.node:
        node.op_type = stand_ins.get(node.op_type, node.op_type)
    constants = [tensor for tensor in graph.initializer if tensor.name not in inputs]
    for field in (graph.initializer, graph.input, graph.value_info):
        del field[:]
    graph.initializer.extend(constants)
    for name, x in inputs.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    for y in graph.output:
        y.type.tensor_type.ClearField("shape")
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, inputs)


def test_every_op_has_a_case():
    program, _ = op_cases.build([case for family in op_cases.FAMILIES for case in cases(family)])
    assert not set(CAPTURED_OPS) - {node.op for node in program.nodes}


@pytest.mark.parametrize("family", op_cases.FAMILIES)
def test_values_gradients_and_buffers_are_pytorchs_in_both_modes(workers, family):
    pytorch, mindspore = workers
    drawn = cases(family), SEED, BATCH
    expected = pytorch.call(ByName("backend_tables:pytorch_results"), *drawn)
    eager, compiled = (
        mindspore.call(ByName("backend_tables:mindspore_results"), MINDSPORE, *drawn, jit)
        for jit in (False, True)
    )
    assert list(eager) == list(compiled) == list(expected)
    assert_close(eager, expected)
    assert_close(compiled, expected)
    # Parity relies on this.
    for label in op_cases.build(cases(family))[0].outputs:
        np.testing.assert_array_equal(eager[label], compiled[label], label)


@pytest.mark.parametrize("family", op_cases.FAMILIES)
def test_the_exported_file_gives_pytorchs_values_at_another_batch_size(workers, family, tmp_path):
    pytorch, mindspore = workers
    exported, path = [case for case in cases(family) if case.exports], tmp_path / "model.onnx"
    expected = pytorch.call(ByName("backend_tables:pytorch_results"), exported, SEED, BATCH)
    stand_ins, inputs = mindspore.call(
        ByName("backend_tables:export"), MINDSPORE, exported, SEED, BATCH, path
    )
    labels = op_cases.build(exported)[0].outputs
    assert_close(dict(zip(labels, run_file(path, stand_ins, inputs), strict=True)), expected)
