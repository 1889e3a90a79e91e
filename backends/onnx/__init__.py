"""Repairing, verifying and timing exported files with onnx and ONNX Runtime."""
