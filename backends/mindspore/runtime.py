"""MindSpore in a worker: its device, its adapters and its exporter."""

import io
import shutil
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import Tensor, nn

from stepmark.backends.mindspore import ops
from stepmark.backends.mindspore.compiled import Compiled
from stepmark.backends.mindspore.eager import Eager
from stepmark.backends.mindspore.export_rules import STAND_INS
from stepmark.backends.mindspore.trainer import variable
from stepmark.suite.adapter import Adapter, Setup
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import Unsupported
from stepmark.suite.programs import Program
from stepmark.suite.rendering import render
from stepmark.suite.spec.problem import Problem


@lru_cache(16)
def _graph(program: Program) -> Callable[..., Any]:
    return ms.jit(render(program, ops.target()))


class _ProgramCell(nn.Cell):
    def __init__(self, program: Program, weights: Arrays) -> None:
        super().__init__()
        self.function = render(program, ops.export_target())
        self.weights = ms.ParameterTuple([variable(name, weights[name]) for name in program.inputs[1:]])

    def construct(self, x: Tensor) -> Any:
        return self.function(x, *self.weights)


@cache  # MindSpore takes these settings once in a process
def _use_cpu(threads: int) -> None:
    ms.set_device("CPU")
    ms.device_context.cpu.op_tuning.threads_num(threads)


@cache
def _use_gpu(tf32: bool) -> None:
    try:
        ms.set_device("GPU")
        ms.device_context.gpu.op_precision.conv_allow_tf32(tf32)
        ms.device_context.gpu.op_precision.matmul_allow_tf32(tf32)
        (ops.constant([1.0]) + 1).asnumpy()
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()).partition(" ---")[0][:200]
        raise Unsupported(
            "MindSpore can't use a GPU here; its GPU target needs CUDA 11.1 or 11.6 and cuDNN 8, and has "
            f"no native code for cards past compute capability 8.0 ({cause})"
        ) from error


class MindSpore:
    evaluator_form = "one graph, compiled by jit"

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.versions, self.device_name = {"mindspore": ms.__version__}, None
        if setup.device == "gpu":
            _use_gpu(setup.tf32)
            self.device_name = ms.hal.get_device_name(0)
        else:
            _use_cpu(setup.threads)
        # Under NumPy 2, a process's first eager product fails with a long complaint, and later ones work.
        with suppress(SystemError), redirect_stderr(io.StringIO()):
            one = ops.constant([1.0])
            (one * one).asnumpy()

    def adapter(self, problem: Problem) -> Adapter:
        adapter = (Compiled if self._setup.mode == "compiled" else Eager)(problem)
        if self._setup.device == "gpu":
            adapter.choices["tf32"] = self._setup.tf32
        return adapter

    def evaluator(self, program: Program, weights: Arrays) -> Callable[[Array], Arrays]:
        graph, tensors = _graph(program), [Tensor(weights[name]) for name in program.inputs[1:]]
        return lambda x: dict(
            zip(program.outputs, map(ops.to_numpy, graph(Tensor(x), *tensors)), strict=True)
        )

    def export(self, program: Program, weights: Arrays, x: Array, path: Path) -> dict[str, str]:
        # The exporter refuses many characters in a path, so it writes into the worker's own folder.
        ms.onnx.export(
            _ProgramCell(program, weights),
            Tensor(x),
            file_name="model.onnx",
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
        )
        shutil.copyfile("model.onnx", path)
        Path("model.onnx").unlink()
        return STAND_INS

    def profile(self, run: Callable[[], None]) -> dict[str, float]:
        from stepmark.backends.mindspore.profiling import profile

        return profile(run)

    def reset_peak_device_memory(self) -> None:
        if self.device_name:
            ms.runtime.reset_peak_memory_stats()

    def peak_device_memory(self) -> int | None:
        return ms.runtime.max_memory_allocated() if self.device_name else None
