"""The modules that only workers may import. mypy sees each as it is; the parent gets its names alone."""

from typing import TYPE_CHECKING

from stepmark.backends.process.calls import ByName

__all__ = [
    "building",
    "export_rounding",
    "layered",
    "optimizer",
    "port_checking",
    "port_saving",
    "pytest_host",
    "running",
    "tracing",
    "trajectory",
]


class NamesIn:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> ByName:
        return ByName(f"{self._module}:{name}")


if TYPE_CHECKING:
    from stepmark.backends.capture import tracing
    from stepmark.backends.onnx import running
    from stepmark.backends.port import checking as port_checking
    from stepmark.backends.port import saving as port_saving
    from stepmark.backends.reference import export_rounding, layered, optimizer, trajectory
    from stepmark.backends.user_code import pytest_host
    from stepmark.backends.user_module import building
else:
    building = NamesIn("stepmark.backends.user_module.building")
    tracing = NamesIn("stepmark.backends.capture.tracing")
    running = NamesIn("stepmark.backends.onnx.running")
    export_rounding = NamesIn("stepmark.backends.reference.export_rounding")
    layered = NamesIn("stepmark.backends.reference.layered")
    optimizer = NamesIn("stepmark.backends.reference.optimizer")
    port_checking = NamesIn("stepmark.backends.port.checking")
    port_saving = NamesIn("stepmark.backends.port.saving")
    trajectory = NamesIn("stepmark.backends.reference.trajectory")
    pytest_host = NamesIn("stepmark.backends.user_code.pytest_host")
