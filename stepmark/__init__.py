"""Write a model once; train, compare, time and export it under PyTorch and MindSpore."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepmark.api import Run, build_spec, load_results, load_spec, run
    from stepmark.reports.analysis.frames import Frames
    from stepmark.suite.errors import ExitCode, InputError
    from stepmark.suite.spec import Spec

# In a checkout, suite/, backends/ and reports/ stand beside this folder. Installing moves them into it.
if not os.path.isdir(os.path.join(__path__[0], "suite")):
    __path__.append(os.path.dirname(__path__[0]))

__version__ = "0.1.0"
__all__ = [
    "ExitCode",
    "Frames",
    "InputError",
    "Run",
    "Spec",
    "build_spec",
    "load_results",
    "load_spec",
    "run",
]


def __getattr__(name: str) -> Any:
    # Workers import this package too, and may have nothing but NumPy and their framework.
    if name not in __all__:
        raise AttributeError(f"module 'stepmark' has no attribute {name!r}")
    from stepmark import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
