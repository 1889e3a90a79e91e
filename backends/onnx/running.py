"""Checking an exported file and timing it, in ONNX Runtime."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from stepmark.backends.onnx.repair import repair
from stepmark.suite.adapter import Setup
from stepmark.suite.exports import Expectation
from stepmark.suite.results import Inference, Onnx
from stepmark.suite.spec import Array, Arrays
from stepmark.suite.timing import latencies

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
TOLERANCE = 1e-4
BATCH_SIZES = (1, 7)


def _session(model: bytes | Path, setup: Setup) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads, 3
    providers: list[object] = [CPU]
    if setup.device == "gpu" and CUDA in onnxruntime.get_available_providers():
        # The CUDA libraries may be those that pip installed, which are not on the loader's path.
        onnxruntime.preload_dlls()
        providers.insert(0, (CUDA, {"use_tf32": int(setup.tf32)}))
    session = onnxruntime.InferenceSession(model, options, providers)
    session.disable_fallback()
    return session


def describe(setup: Setup) -> tuple[str, str]:
    """ONNX Runtime's version, and the provider that really runs when the setup's device is asked for."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    )
    return onnxruntime.__version__, _session(model.SerializeToString(), setup).get_providers()[0]


def finish(path: Path, stand_ins: Mapping[str, str], expected: Expectation, setup: Setup) -> Onnx:
    """Repairs the file in place, then holds it against the model at other batch sizes than its own."""
    model = onnx.load(path)
    widths = {name: output.shape[1] for name, output in expected.outputs.items()}
    repairs = repair(model, expected.x.shape[1:], widths, stand_ins)
    onnx.save(model, path)
    onnx.checker.check_model(model, full_check=True)
    session, sizes = (
        _session(path, setup),
        sorted({*(size for size in BATCH_SIZES if size < len(expected.x)), len(expected.x)}),
    )
    errors = []
    for size in sizes:
        for name, found in zip(widths, session.run(list(widths), {"x": expected.x[:size]}), strict=True):
            errors.append((_error(found, expected.outputs[name][:size], expected.scales[name]), name, size))
    error, name, size = max(errors)
    record = Onnx("ok", None, error if np.isfinite(error) else None, None, path.stat().st_size)
    record.opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    record.provider, record.batch_sizes, record.repairs = session.get_providers()[0], sizes, repairs
    # TF32 keeps 10 bits of 23.
    if error > (tolerance := 1e-2 if setup.tf32 and setup.device == "gpu" else TOLERANCE):
        record.status = "mismatch"
        record.reason = (
            f"{name} is off by {error:.1e} of its scale at batch size {size}; the limit is {tolerance:.0e}"
        )
    elif setup.device == "gpu" and record.provider != CUDA:
        record.reason = "verified on the CPU: ONNX Runtime could not use its CUDA provider"
    return record


def _error(found: Array, wanted: Array, scale: Array | float) -> float:
    if found.shape != wanted.shape:
        return np.inf
    return float(
        np.nan_to_num(np.abs(found - wanted) / np.maximum(scale, 1e-30), nan=np.inf, posinf=np.inf).max()
    )


def first_missing_layer(path: Path, x: Array, layers: Arrays, setup: Setup) -> str | None:
    """The layer after the last one whose output some tensor in the file matches; None if the last one does.

    Exporters rename and merge nodes, so tensors are matched by their values.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    model.graph.output.extend(model.graph.value_info)
    tensors = _session(model.SerializeToString(), setup).run(None, {"x": x})
    missing = None
    for name, wanted in reversed(layers.items()):
        if any(_error(tensor, wanted, np.abs(wanted).max()) <= TOLERANCE / 10 for tensor in tensors):
            break
        missing = name
    return missing


def time_inference(path: Path, batches: list[Array], setup: Setup) -> list[Inference]:
    session = _session(path, setup)
    provider = session.get_providers()[0]
    return [
        Inference("onnxruntime", provider, len(x), latencies(partial(session.run, None, {"x": x})))
        for x in batches
    ]
