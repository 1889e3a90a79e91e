"""Programs as Python functions, from a backend's table of ops.

MindSpore's jit reads source text, and an interpreter loop costs it time that grows with the square of a
program's length. So a program is written out as a module. Its text is made of the table's templates,
numbered names and numbers alone: nothing that a user wrote can reach it.
"""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count
from math import inf
from pathlib import Path
from typing import Any

import numpy as np

from stepmark.suite.errors import Unsupported
from stepmark.suite.graph.nodes import Node, Value
from stepmark.suite.programs import Program

# A template over the operands {0}, {1}, ... or {all} of them, and the attributes {a[0]}, ...; or a function
# from the attributes to an operator, which is then called with the operands.
Rule = str | Callable[..., Any]
_modules = count()
ARITHMETIC: dict[str, Rule] = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
}


@dataclass(frozen=True)
class Target:
    rules: Mapping[str, Rule]
    names: Mapping[str, Any]  # what the templates refer to
    constant: Callable[[Any], Any]  # from a float, or an array whose whole numbers and truth values stay so


@cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="stepmark-", dir=os.environ.get("STEPMARK_SCRATCH"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def render(program: Program, target: Target) -> Callable[..., Any]:
    """A function from `program.inputs`, in order, to the tuple of its outputs."""
    names = {"inf": inf, **target.names}

    def bind(value: Any) -> str:
        name = f"c{len(names)}"
        names[name] = value
        return name

    def refer(value: "Value | None") -> str:
        if value is None:
            return "None"
        return f"v{value.index}" if isinstance(value, Node) else bind(target.constant(value))

    inputs, lines = [], []
    for node in program.nodes:
        if node.op == "input":
            inputs.append(refer(node))
            continue
        operands = [refer(arg) for arg in node.args]
        if node.op == "row":
            expression = bind(target.constant(np.array([node.attrs], np.float32)))
        elif node.op == "constant":
            expression = bind(target.constant(node.attrs[0].values))
        elif (rule := target.rules.get(node.op)) is None:
            raise Unsupported(f"this backend has no rule for the op {node.op!r}")
        elif isinstance(rule, str):
            expression = rule.format(*operands, a=node.attrs, all=", ".join(operands))
        else:
            expression = f"{bind(rule(*node.attrs))}({', '.join(operands)})"
        lines.append(f"    {refer(node)} = {expression}\n")
    outputs = "".join(f"{refer(node)}, " for node in program.outputs.values())

    path = _folder() / f"stepmark_program_{next(_modules)}.py"
    path.write_text(f"def program({', '.join(inputs)}):\n{''.join(lines)}    return ({outputs})\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module.program
