"""Checking an exported file and timing it, in ONNX Runtime."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from math import prod
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from stepmark.backends.onnx.repair import add_float64_ends, repair
from stepmark.suite.adapter import Setup
from stepmark.suite.aliases import Array
from stepmark.suite.errors import NotInstalled
from stepmark.suite.measure.exports import Digest, Expectation, Float64Ends, distance, verified_batch_sizes
from stepmark.suite.measure.inference import time_calls
from stepmark.suite.records.results import Inference, Onnx

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
NO_CUDA = "ONNX Runtime could not use its CUDA provider"
NO_CUDNN = (
    "ONNX Runtime's CUDA provider can't run any convolution here, as happens without cuDNN; "
    "pip install 'onnxruntime-gpu[cuda,cudnn]'"
)
# TF32 keeps 10 bits of 23, and the reference can't measure its rounding.
TF32_SHARE = 1e-2
# The most values of a file's inner tensors that are held at once.
_INNER_VALUES = 2**26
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
    row_shapes = {name: output.shape[1:] for name, output in expected.outputs.items()}
    repairs = repair(model, expected.x, row_shapes, stand_ins)
    repairs += add_float64_ends(model.graph, ends) if ends else []
    onnx.save(model, path)
    onnx.checker.check_model(model, full_check=True)
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    del model  # the session has its own copy of the weights
    session, fallback = _open(path, expected.x[:1], setup)
    sizes, names = verified_batch_sizes(len(expected.x)), list(row_shapes)
    findings = [
        (*_judge(found, expected, name, size, setup), name, size)
        for size in sizes
        for name, found in zip(names, session.run(names, {"x": expected.x[:size]}), strict=True)
    ]
    is_wrong, error, allowed, name, size = max(findings)
    record = Onnx("ok", None, error if np.isfinite(error) else None, None, path.stat().st_size)
    record.provider, record.batch_sizes, record.repairs = session.get_providers()[0], sizes, repairs
    record.opset, record.allowed_error = opset, allowed
    if is_wrong:
        record.status = "mismatch"
        record.reason = (
            f"{name} is off by {error:.1e} of its scale at batch size {size}; rounding explains {allowed:.1e}"
        )
    elif fallback:
        record.reason = f"verified on the CPU: {fallback}"
    return record


def _judge(
    found: Array, expected: Expectation, name: str, size: int, setup: Setup
) -> tuple[bool, float, float]:
    """Whether any value is wrong, then the worst one's error and allowance as fractions of its scale."""
    whole = expected.outputs[name]
    wanted = expected.smaller_batches[size][name] if size in expected.smaller_batches else whole[:size]
    errors = distance(found, wanted) if found.shape == wanted.shape else np.full(wanted.shape, np.inf)
    scales = np.asarray(expected.scales[name], float)
    scales = np.where((scales > 0) & (scales < np.inf), scales, 1.0)
    least = TF32_SHARE if setup.tf32 and setup.device == "gpu" else 0.0
    # An allowance that overflowed explains nothing.
    allowances = np.maximum(np.nan_to_num(expected.rounding.get(name, 0.0), posinf=0), least * scales)
    scales, allowances = (np.broadcast_to(each, whole.shape)[:size] for each in (scales, allowances))
    wrong, shares = errors > allowances, errors / scales
    worst = np.unravel_index((np.where(wrong, shares, -1) if wrong.any() else shares).argmax(), shares.shape)
    return bool(wrong[worst]), float(shares[worst]), float(allowances[worst] / scales[worst])


def _in_groups(tensors: list[onnx.ValueInfoProto], rows: int) -> Iterator[list[onnx.ValueInfoProto]]:
    group: list[onnx.ValueInfoProto] = []
    held = 0
    for tensor in tensors:
        group.append(tensor)
        held += prod(axis.dim_value or rows for axis in tensor.type.tensor_type.shape.dim)
        if held > _INNER_VALUES or tensor is tensors[-1]:
            yield group
            group, held = [], 0


def layers_in_file(path: Path, x: Array, layers: Mapping[str, Digest], setup: Setup) -> set[str]:
    """Those whose output some tensor in the file matches. Exporters rename and merge nodes, so tensors are
    matched by their values."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, found = model.graph, set[str]()
    computed = {name for node in graph.node for name in node.output}
    tensors = [
        deepcopy(tensor)
        for tensor in (*graph.value_info, *graph.output)
        if tensor.name in computed and tensor.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    for group in _in_groups(tensors, len(x)):
        del graph.output[:]
        graph.output.extend(group)
        for digest in map(Digest.of, _open(model.SerializeToString(), x, setup)[0].run(None, {"x": x})):
            found |= {name for name, wanted in layers.items() if wanted.matches(digest)}
    return found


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
