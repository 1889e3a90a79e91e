"""The backends by name. Other packages add theirs through the entry point group "stepmark.backends"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from stepmark.suite.adapter import Setup
from stepmark.suite.errors import InputError, nearest
from stepmark.suite.files import cache_folder
from stepmark.suite.records.machine import has_avx512


@dataclass(frozen=True)
class Backend:
    """What the parent knows of a backend. Its module must not import the framework."""

    runtime: str  # "module:class" of a `suite.adapter.Runtime`; only workers import it
    package: str  # the framework's import name
    install: str  # how to get it
    environment: Callable[[Setup], Mapping[str, str]] = lambda setup: {}
    # Below this many multiplications in a step's forward pass, a compiled step is fastest on one thread.
    one_thread_below: float = 0
    # "module:function" that tries the framework's private calls, and gives what is wrong with each, or None.
    private_calls: str | None = None


def _pytorch_environment(setup: Setup) -> dict[str, str]:
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / "inductor")}
    if setup.mode == "compiled" and setup.device == "cpu" and not setup.stock:
        # Otherwise glibc gives a large step's tensors back, and the next step faults every page in again.
        variables |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31)}
    return variables


def _mindspore_environment(setup: Setup) -> dict[str, str]:
    # Its compile cache can return stale results.
    variables = {"GLOG_v": "3", "MS_COMPILER_CACHE_ENABLE": "0"}
    if setup.device == "cpu" and not setup.stock:
        # Otherwise the threads that queue eager ops spin, and take the cores from those that compute.
        variables["MS_DEV_HOST_BLOCKING_RUN"] = "1"
        if has_avx512():
            # With AVX-512 allowed, its convolutions fall back to oneDNN's reference kernel.
            variables["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    return variables


BUILT_IN = {
    "pytorch": Backend(
        "stepmark.backends.pytorch.runtime:PyTorch",
        "torch",
        "install stepmark's `pytorch` extra",
        _pytorch_environment,
        one_thread_below=2e7,
        private_calls="stepmark.backends.pytorch.private_calls:try_all",
    ),
    "mindspore": Backend(
        "stepmark.backends.mindspore.runtime:MindSpore",
        "mindspore",
        "install stepmark's `mindspore` extra, on Python 3.12 or older",
        _mindspore_environment,
        one_thread_below=2e7,
    ),
}
REFERENCE_BACKEND = "pytorch"


@cache
def backend_names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group="stepmark.backends").names - set(BUILT_IN))]


def backend(name: str) -> Backend:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if name not in backend_names():
        raise InputError(f"unknown backend {name!r}; {nearest(name, backend_names())}")
    return entry_points(group="stepmark.backends")[name].load()
