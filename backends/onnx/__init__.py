"""Repairing, verifying and timing exported files with onnx and ONNX Runtime."""

from stepmark.suite.measure.exports import needing_onnx_packages

with needing_onnx_packages():
    import onnx  # noqa: F401
    import onnxruntime  # noqa: F401
