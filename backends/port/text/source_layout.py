"""Lays written statements out as a person would: no idle brackets, no repeated items, no long lines."""

import ast
import re
from itertools import groupby

WIDTH = 110
INDENT = "    "
# PyTorch and MindSpore agree on these defaults.
_IDLE_KEYWORDS = {"dilation=1", "group=1", "padding=0"}


def _text(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


class _Shortening(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _text(node.func).startswith("nn.Conv"):
            node.keywords = [each for each in node.keywords if _text(each) not in _IDLE_KEYWORDS]
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        items: list[ast.expr] = []
        for text, group in groupby(node.elts, _text):
            run = list(group)
            if len(run) == 1 or not isinstance(run[0], ast.Call):
                items += run
                continue
            repeated = ast.parse(f"[{text} for _ in range({len(run)})]", mode="eval").body
            if len(run) == len(node.elts):
                return repeated
            items.append(ast.Starred(repeated))
        return ast.List(items)


def _wrapped(node: ast.AST, before: str, after: str, indent: str) -> list[str]:
    line, deeper = f"{indent}{before}{_text(node)}{after}", indent + INDENT
    if len(line) <= WIDTH:
        return [line]
    items: list[ast.AST]
    match node:
        case ast.Assign(value=value):
            return _wrapped(value, f"{_text(node).partition(' = ')[0]} = ", after, indent)
        case ast.Return(value=ast.expr() as value):
            return _wrapped(value, "return ", after, indent)
        case ast.Expr(value=value):
            return _wrapped(value, before, after, indent)
        case ast.Starred(value=value):
            return _wrapped(value, f"{before}*", after, indent)
        case ast.keyword(arg=name, value=value):
            return _wrapped(value, f"{before}{name}=", after, indent)
        case ast.ListComp(elt=item, generators=[loop]):
            inner = _wrapped(item, "", "", deeper)
            return [f"{indent}{before}[", *inner, deeper + _text(loop).strip(), f"{indent}]{after}"]
        case ast.Call(func=function, args=[ast.List() | ast.ListComp() | ast.Call() as only], keywords=[]):
            return _wrapped(only, f"{before}{_text(function)}(", f"){after}", indent)
        case ast.Call(func=function, args=arguments, keywords=keywords):
            opening, items, closing = f"{_text(function)}(", [*arguments, *keywords], ")"
        case ast.List(elts=elements):
            opening, items, closing = "[", [*elements], "]"
        case ast.Tuple(elts=elements):
            opening, items, closing = "(", [*elements], ")"
        case _:
            return [line]
    inner = [f"{deeper}{', '.join(map(_text, items))}"]
    if len(inner[0]) > WIDTH or isinstance(node, ast.List) or len(items) == 1:
        inner = [each for item in items for each in _wrapped(item, "", ",", deeper)]
    return [f"{indent}{before}{opening}", *inner, f"{indent}{closing}{after}"]


def laid_out(source: str) -> str:
    """Each line is a whole simple statement, a comment, or the head of a block."""
    lines = []
    for line in source.splitlines():
        code = line.lstrip()
        indent = line.removesuffix(code)
        if len(line) > WIDTH and (head := re.fullmatch(r"(def \w+)(\(.*\)):", code)):
            lines += _wrapped(ast.parse(head[2], mode="eval").body, head[1], ":", indent)
        elif not code or code.endswith(":") or code.startswith(("#", '"""')):
            lines.append(line.rstrip())
        else:
            lines += _wrapped(_Shortening().visit(ast.parse(code).body[0]), "", "", indent)
    return "\n".join(lines)
