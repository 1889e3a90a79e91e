"""Turns a function that updates tensors in place into one compiled graph, and on a GPU one CUDA graph."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from stepmark.backends.process.wire import SCRATCH
from stepmark.suite.errors import Unsupported
from stepmark.suite.files import writable

Tensors = dict[str, Tensor]
Call = Callable[[], object]
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_NEEDS_QUOTES = re.compile(r"""[\s'"\\]""")


def require_compiler(device: torch.device) -> None:
    # On a GPU, Triton builds its launcher with the C compiler.
    variable, usual = ("CXX", ("g++", "clang++")) if device.type == "cpu" else ("CC", ("gcc", "clang"))
    names = (os.environ[variable],) if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        language = "C++" if device.type == "cpu" else "C"
        raise Unsupported(
            f"compiling needs a {language} compiler, and {names[0]} was not found; "
            f"install it or set {variable}"
        )
    # Inductor keeps its headers there, whatever its cache is.
    if _NEEDS_QUOTES.search(temporary := tempfile.gettempdir()):
        raise Unsupported(
            f"PyTorch can't compile in {temporary!r}; set TMPDIR to a path without spaces or quotes"
        )


@cache
def prepare_cache() -> None:
    """Inductor puts its paths into command lines unquoted, so it reaches such a folder through a link."""
    folder = writable(Path(os.environ[_CACHE_VARIABLE]))
    if _NEEDS_QUOTES.search(str(folder)):
        link = Path(os.environ[SCRATCH], "inductor")
        link.symlink_to(folder)
        os.environ[_CACHE_VARIABLE] = str(link)


def traced(function: Callable[[Tensors], None], tensors: Tensors) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    def flat(*values: Tensor) -> tuple[()]:
        function(dict(zip(tensors, values, strict=True)))
        return ()

    return make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors.values())


def compiled(function: Callable[[Tensors], None], tensors: Tensors) -> Call:
    """Traces the function, with its backward pass, and compiles it with torch.compile's own compiler.

    The tensors never change their shape or place, so Dynamo's guards, which would take as long as a small
    model's whole step, have nothing to check.
    """
    from torch import _inductor

    inputs = list(tensors.values())
    # Row numbers come from our own permutations, so bounds checks would only stop loops from vectorising.
    options = {"size_asserts": False, "assert_indirect_indexing": False}
    options |= dict.fromkeys(("cpp_wrapper", "fallback_random"), not inputs[0].is_cuda)
    return partial(_inductor.compile(traced(function, tensors), inputs, options), *inputs)


@cache
def _capturing_stream() -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream()


def captured(call: Call, tensors: Tensors, repeats: int = 1) -> Call:
    """`repeats` calls as one CUDA graph. Capturing needs real calls first, whose effects are undone."""
    saved = {name: tensor.clone() for name, tensor in tensors.items() if name not in ("x", "y")}
    stream, graph = _capturing_stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
            # After each, or a second step could read past the end of a plan's tables.
            for name, tensor in saved.items():
                tensors[name].copy_(tensor)
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    return graph.replay
