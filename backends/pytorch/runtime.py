"""PyTorch in a worker: its device, its adapters and its exporter."""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepmark.backends.pytorch import graphs, onnx_spellings, ops
from stepmark.backends.pytorch.compiled import Compiled
from stepmark.backends.pytorch.eager import Eager
from stepmark.suite.adapter import Adapter, Setup
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.errors import Unsupported
from stepmark.suite.programs import Program
from stepmark.suite.rendering import render
from stepmark.suite.spec.problem import Problem

OPSET = 18


@lru_cache(16)
def _rendered(program: Program, device: torch.device) -> Callable[..., Any]:
    return render(program, ops.target(device))


class _ProgramModule(torch.nn.Module):
    def __init__(
        self, program: Program, function: Callable[..., Any], weights: Arrays, device: torch.device
    ) -> None:
        super().__init__()
        self.function = function
        # The number keeps "a.b" apart from "a_b", and both from the names that the exporter makes up.
        self.names = [
            name if name == "x" else f"w{number}_{re.sub('[^A-Za-z0-9]', '_', name)}"
            for number, name in enumerate(program.inputs)
        ]
        for name, attribute in zip(program.inputs, self.names, strict=True):
            if name != "x":
                self.register_buffer(attribute, torch.tensor(weights[name], device=device))

    def forward(self, x: Tensor) -> Any:
        return self.function(*(x if name == "x" else self._buffers[name] for name in self.names))


def _gpu() -> torch.device:
    if not torch.version.cuda:
        raise Unsupported(f"torch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise Unsupported(f"torch finds no GPU with a driver for CUDA {torch.version.cuda}")
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        raise Unsupported(f"torch can't run on this GPU: {str(error).splitlines()[0]}") from error
    return torch.device("cuda")


class PyTorch:
    evaluator_form = "op by op, not compiled"

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        self._setup = setup
        self._device = _gpu() if setup.device == "gpu" else torch.device("cpu")
        self.versions, self.device_name = {"torch": str(torch.__version__)}, None
        if setup.device == "gpu":
            self.device_name = torch.cuda.get_device_name()
            self.versions |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
            # Convolutions round to TF32 unless they are told not to.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = setup.tf32
            # Left to time its algorithms, cuDNN picks Winograd's, whose gradients are too coarse for parity.
            torch.backends.cudnn.benchmark = False
        graphs.prepare_cache()
        # Every optimizer and compiler imports this, which takes seconds that are no part of compiling.
        import torch._dynamo as _  # noqa: F401

    def adapter(self, problem: Problem) -> Adapter:
        adapter = (Compiled if self._setup.mode == "compiled" else Eager)(problem, self._device)
        if self._setup.device == "gpu":
            adapter.choices["tf32"] = self._setup.tf32
        return adapter

    def evaluator(self, program: Program, weights: Arrays) -> Callable[[Array], Arrays]:
        model = _ProgramModule(program, _rendered(program, self._device), weights, self._device)

        def evaluate(x: Array) -> Arrays:
            with torch.inference_mode():
                outputs = model.forward(torch.from_numpy(x).to(self._device))
            return {name: output.cpu().numpy() for name, output in zip(program.outputs, outputs, strict=True)}

        return evaluate

    def export(self, program: Program, weights: Arrays, x: Array, path: Path) -> dict[str, str]:
        function = render(program, onnx_spellings.target())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                _ProgramModule(program, function, weights, torch.device("cpu")).eval(),
                (torch.tensor(x),),
                path,
                input_names=["x"],
                output_names=list(program.outputs),
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                external_data=False,
                verbose=False,
            )
        return {}

    def profile(self, run: Callable[[], None]) -> dict[str, float]:
        from stepmark.backends.pytorch.profiling import profile

        return profile(run)

    def reset_peak_device_memory(self) -> None:
        if self.device_name:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_device_memory(self) -> int | None:
        # Reserved, since a CUDA graph's working memory never shows as allocated.
        return torch.cuda.max_memory_reserved() if self.device_name else None
