"""The definitions in MindSpore's equivalents that a port uses, as source."""

import ast
import inspect
import re
from collections import defaultdict
from functools import cache

from stepmark.backends.mindspore import equivalents

_MORE_IMPORTS = """
import io
from collections import OrderedDict
from contextlib import redirect_stderr, suppress
from math import inf, nan
from mindspore.common.initializer import initializer
"""
_THIRD_PARTY = ("mindspore", "numpy")


@cache
def _parsed() -> tuple[list[str], list[ast.stmt]]:
    source = "".join(map(inspect.getsource, equivalents.MODULES)) + _MORE_IMPORTS
    body = ast.parse(source).body
    return source.splitlines(), [
        each for each in body if not getattr(each, "module", "").startswith("stepmark")
    ]


def _defined(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [alias.asname or alias.name for alias in aliases]
    return []


def global_names() -> set[str]:
    return {name for statement in _parsed()[1] for name in _defined(statement)}


def _free_names(tree: ast.AST) -> set[str]:
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    own |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {node.id for node in names} - own


def needed_by(source: str) -> tuple[str, str]:
    """The imports, and the definitions."""
    (lines, statements), used = _parsed(), _free_names(ast.parse(source))
    while more := {
        name for each in statements if used & {*_defined(each)} for name in _free_names(each) - used
    }:
        used |= more
    modules: dict[str, set[str]] = defaultdict(set)  # the names taken from each
    imports, definitions = set(), []
    for each in statements:
        if not (names := [name for name in _defined(each) if name in used]):
            continue
        if isinstance(each, ast.ImportFrom):
            modules[str(each.module)].update(names)
        elif isinstance(each, ast.Import):
            imports.add(ast.unparse(each))
        else:
            first = min(node.lineno for node in (each, *getattr(each, "decorator_list", ())))
            definitions.append(re.sub(r" +# noqa.*", "", "\n".join(lines[first - 1 : each.end_lineno])))
    texts = sorted(imports) + [
        f"from {name} import {', '.join(sorted(modules[name]))}" for name in sorted(modules)
    ]
    groups = (
        [text for text in texts if text.split()[1].startswith(_THIRD_PARTY) == third]
        for third in (False, True)
    )
    return "\n\n".join("\n".join(group) for group in groups if group), "\n\n\n".join(definitions)
