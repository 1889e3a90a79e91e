"""The command line options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Specs = Annotated[
    list[str] | None, Argument(metavar="[SPEC]...", help="Reference models' names or .toml files.")
]
Backends = Annotated[
    str | None, Option("--backend", metavar="NAMES", help="pytorch,mindspore. Default: all.")
]
Modes = Annotated[str | None, Option("--mode", metavar="NAMES", help="eager,compiled. Default: both.")]
Devices = Annotated[
    str | None, Option("--device", metavar="NAMES", help="cpu,gpu. Default: each that works.")
]
Threads = Annotated[int | None, Option(min=1, max=4096, help="Default: chosen for each cell, and recorded.")]
Seeds = Annotated[int, Option(min=1, max=10_000, metavar="N", help="Run seeds 0 to N-1.")]
Full = Annotated[
    bool, Option("--full", help="Use each spec's [full] recipe: whole data sets, longer training.")
]
Timeout = Annotated[
    float | None, Option(min=0.001, max=1e9, metavar="SECONDS", help="The most for one cell.")
]
DataDir = Annotated[
    Path | None, Option(envvar="STEPMARK_DATA_DIR", help="A folder to look for data sets in.")
]
Pythons = Annotated[
    list[str] | None, Option("--python", metavar="BACKEND=PATH", help="Another interpreter for a backend.")
]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE", help="Trained weights: a run's .safetensors, or a module's state_dict."),
]
Module = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="A PyTorch module to check on random rows, with no SPEC.")
]
RowShape = Annotated[str | None, Option("--input", metavar="SHAPE", help="One row's shape, such as 3,32,32.")]
Tokens = Annotated[int | None, Option(min=1, metavar="N", help="The rows are whole numbers below N.")]
Batch = Annotated[int | None, Option(min=1, metavar="N", help="Rows in a step. Default: 8.")]
ModuleArgs = Annotated[
    str | None, Option(metavar="TABLE", help="NAME's keyword arguments, as '{ classes = 10 }' or in JSON.")
]
