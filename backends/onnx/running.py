"""Checking an exported file and timing it, in ONNX Runtime."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from stepmark.backends.onnx.repair import add_float64_ends, repair
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import NotInstalled
from stepmark.suite.measure.exports import Expectation, Float64Ends
from stepmark.suite.measure.inference import time_calls
from stepmark.suite.records.results import Inference, Onnx

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
NO_CUDA = "ONNX Runtime could not use its CUDA provider"
NO_CUDNN = (
    "ONNX Runtime's CUDA provider can't run any convolution here, as happens without cuDNN; "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'"
)
BATCH_SIZES = (1, 7)
# TF32 keeps 10 bits of 23, and the reference can't measure its rounding.
TF32_SHARE = 1e-2
# A tensor in the file is taken for a layer's output if they agree to this share of its largest value.
SAME_TENSOR = 1e-5
_CONVOLUTION = """<ir_version: 8, opset_import: ["": 13]>
g (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) {y = Conv(x, x)}"""


def _session(model: bytes | Path, setup: Setup, on_gpu: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = setup.threads, 3
    providers: list[object] = [CPU]
    if on_gpu:
        # The CUDA libraries may be those that pip installed, which are not on the loader's path.
        onnxruntime.preload_dlls()
        providers.insert(0, (CUDA, {"use_tf32": int(setup.tf32)}))
    session = onnxruntime.InferenceSession(model, options, providers)
    session.disable_fallback()
    return session


def _offers_cuda(setup: Setup) -> bool:
    return setup.device == "gpu" and CUDA in onnxruntime.get_available_providers()


def _convolving_provider(setup: Setup) -> str:
    """The provider that runs a convolution of stepmark's own. CUDA's loads without cuDNN, and fails here."""
    model = onnx.parser.parse_model(_CONVOLUTION).SerializeToString()
    try:
        session = _session(model, setup, _offers_cuda(setup))
        session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    except Exception as error:  # ONNX Runtime's errors have no base class of their own
        if _offers_cuda(setup):
            raise NotInstalled(NO_CUDNN) from error
        raise
    return session.get_providers()[0]


def describe(setup: Setup) -> tuple[str, str]:
    """ONNX Runtime's version, and the provider that really runs when the setup's device is asked for."""
    return onnxruntime.__version__, _convolving_provider(setup)


def _open(model: bytes | Path, x: Array, setup: Setup) -> tuple[onnxruntime.InferenceSession, str | None]:
    """A session for rows like `x`, and why it is on the CPU where the GPU was asked for."""
    if not _offers_cuda(setup):
        return _session(model, setup, False), NO_CUDA if setup.device == "gpu" else None
    try:
        session = _session(model, setup, True)
        session.run(None, {"x": x})
    except Exception:
        # Whether the provider or the file is at fault shows on a file that is known to be right.
        try:
            _convolving_provider(setup)
        except NotInstalled as error:
            return _session(model, setup, False), str(error)
        raise
    return session, None if session.get_providers()[0] == CUDA else NO_CUDA


def finish(
    path: Path,
    stand_ins: Mapping[str, str],
    expected: Expectation,
    setup: Setup,
    ends: Float64Ends | None = None,
) -> Onnx:
    """Repairs the file in place, then holds it against the model at other batch sizes than its own."""
    model = onnx.load(path)
    widths = {name: output.shape[1] for name, output in expected.outputs.items()}
    repairs = repair(model, expected.x.shape[1:], widths, stand_ins)
    repairs += add_float64_ends(model.graph, ends) if ends else []
    onnx.save(model, path)
    onnx.checker.check_model(model, full_check=True)
    session, fallback = _open(path, expected.x[:1], setup)
    sizes = sorted({*(size for size in BATCH_SIZES if size < len(expected.x)), len(expected.x)})
    findings = []
    for size in sizes:
        for name, found in zip(widths, session.run(list(widths), {"x": expected.x[:size]}), strict=True):
            findings += [
                (*column, name, size) for column in _judge_columns(found, expected, name, size, setup)
            ]
    is_wrong, error, allowed, name, size = max(findings)
    record = Onnx("ok", None, error if np.isfinite(error) else None, None, path.stat().st_size)
    record.opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    record.provider, record.batch_sizes, record.repairs = session.get_providers()[0], sizes, repairs
    record.allowed_error = allowed
    if is_wrong:
        record.status = "mismatch"
        record.reason = (
            f"{name} is off by {error:.1e} of its scale at batch size {size}; rounding explains {allowed:.1e}"
        )
    elif fallback:
        record.reason = f"verified on the CPU: {fallback}"
    return record


def _judge_columns(
    found: Array, expected: Expectation, name: str, size: int, setup: Setup
) -> Iterator[tuple[bool, float, float]]:
    """Whether each is wrong, then its error and its allowance as fractions of its scale."""
    errors = _column_errors(found, expected.outputs[name][:size])
    # An allowance that overflowed explains nothing.
    allowances = np.nan_to_num(expected.rounding.get(name, 0.0), posinf=0)
    least = TF32_SHARE if setup.tf32 and setup.device == "gpu" else 0.0
    for column in np.broadcast(errors, allowances, expected.scales[name]):
        error, allowance, scale = map(float, column)
        scale = scale if 0 < scale < np.inf else 1.0
        allowance = max(allowance, least * scale)
        yield error > allowance, error / scale, allowance / scale


def _column_errors(found: Array, wanted: Array) -> Array:
    if found.shape != wanted.shape:
        return np.array(np.inf)
    return np.nan_to_num(np.abs(found - wanted), nan=np.inf, posinf=np.inf).max(0)


def first_missing_layer(path: Path, x: Array, layers: Arrays, setup: Setup) -> str | None:
    """The layer after the last one whose output some tensor in the file matches; None if the last one does.

    Exporters rename and merge nodes, so tensors are matched by their values.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    model.graph.output.extend(model.graph.value_info)
    tensors = _open(model.SerializeToString(), x, setup)[0].run(None, {"x": x})
    missing = None
    for name, wanted in reversed(layers.items()):
        if any(
            _column_errors(tensor, wanted).max() <= SAME_TENSOR * np.abs(wanted).max() for tensor in tensors
        ):
            break
        missing = name
    return missing


def time_inference(path: Path, batches: list[Array], setup: Setup) -> list[Inference]:
    session, _ = _open(path, batches[0], setup)
    return time_calls(
        lambda x: session.run(None, {"x": x})[0],
        batches,
        runtime="onnxruntime",
        provider=session.get_providers()[0],
        form="the ONNX file, its graph optimized",
        threads=setup.threads,
    )
