"""Turns a method's steps into statements: nested where a value is used once, with few names and loops."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepmark.backends.port.text.identifiers import Namespace
from stepmark.backends.port.text.marked_settings import without_values
from stepmark.backends.port.text.source_layout import INDENT

_VALUE = re.compile(r"⟨(\d+)⟩")
_ITEM_CALL = re.compile(r"(\w+) = (self[\w.\[\]]*)\[(\d+)\](\(.*\))")
_PLAIN_NAME = re.compile(r"(x|out)\d*")
_ALWAYS_TELLING = ("query", "key", "value")
_LONGEST_NESTING, _MOST_CALLS = 64, 3


def value(number: int) -> str:
    """Stands for a value until it has a name."""
    return f"⟨{number}⟩"


@dataclass
class Statement:
    targets: list[int]
    code: str
    hint: str  # a name for what it computes; "" if there is no telling one
    stands_alone: bool = False
    pattern: str = ""  # of its targets, where they are no flat tuple


def _reads(code: str) -> list[int]:
    return [int(number) for number in _VALUE.findall(code)]


def _is_crowded(code: str) -> bool:
    calls, length = (
        len(re.findall(r"\w\(", without_values(code))),
        len(re.sub(r"[()]", "", without_values(code))),
    )
    return calls > _MOST_CALLS or length > _LONGEST_NESTING


def _nested(statements: Sequence[Statement]) -> list[Statement]:
    """Only the statement just before moves into another, and leftwards, so all keep their order."""
    uses = Counter(number for statement in statements for number in _reads(statement.code))
    done: list[Statement] = []
    for statement in statements:
        limit, is_unary = len(statement.code), len(_reads(statement.code)) == 1
        while done and not (statement.stands_alone or done[-1].stands_alone) and len(done[-1].targets) == 1:
            (number,), inner = done[-1].targets, done[-1].code
            limit = statement.code.find(value(number), 0, limit)
            code = statement.code.replace(value(number), f"({inner})")
            too_long = _is_crowded(code) and statement.code != value(number)
            if uses[number] != 1 or limit < 0 or too_long:
                break
            if is_unary:
                statement.hint = statement.hint or done[-1].hint
            statement.code = code
            done.pop()
        done.append(statement)
    return done


def _named(
    statements: Sequence[Statement], names: dict[int, str], kinds: Mapping[int, str], reserved: set[str]
) -> list[str]:
    """A value takes the name of one of its kind that it is the last use of."""
    last_use = {number: index for index, each in enumerate(statements) for number in _reads(each.code)}
    alive, lines = {number: name for number, name in names.items() if number in last_use}, []
    for index, statement in enumerate(statements):
        spent = [number for number in dict.fromkeys(_reads(statement.code)) if last_use[number] == index]
        code = _VALUE.sub(lambda found: names[int(found[1])], statement.code)
        for number in spent:
            del alive[number]
        for target in statement.targets:
            scope = Namespace(reserved, alive.values())
            own = [names[each] for each in spent if kinds[each] == kinds[target]]
            if kinds[target] != "x":
                wishes = [*own, kinds[target]]
            else:
                # A name such as `query` would mislead once other values have gone into it.
                own = [
                    name for name in own if _PLAIN_NAME.fullmatch(name) or len(_reads(statement.code)) == 1
                ]
                wishes = ["x", *own] if own and statement.hint not in _ALWAYS_TELLING else []
                wishes += [statement.hint] if statement.hint else ["x", "out"]
            names[target] = alive[target] = scope.take(
                next((wish for wish in wishes if wish not in scope.taken), wishes[-1])
            )
        made = [names[target] for target in statement.targets]
        targets = statement.pattern.format(*made) or ", ".join(made)
        lines.append(f"{targets} = {code}" if targets else code)
    return lines


def _looped(lines: list[str], lengths: Mapping[str, int], item: str) -> list[str]:
    """Calls of each item of a list in turn, with the same arguments, become a loop."""
    done, index = [], 0
    while index < len(lines):
        if (call := _ITEM_CALL.fullmatch(lines[index])) and (count := lengths.get(call[2], 0)) > 1:
            target, cells, _, arguments = call.groups()
            if lines[index : index + count] == [f"{target} = {cells}[{i}]{arguments}" for i in range(count)]:
                done += [f"for {item} in {cells}:", f"{INDENT}{target} = {item}{arguments}"]
                index += count
                continue
        done.append(lines[index])
        index += 1
    return done


def body(
    statements: Sequence[Statement],
    outputs: Sequence[int],
    parameters: Mapping[int, str],
    kinds: Mapping[int, str],
    lengths: Mapping[str, int],
    reserved: set[str],
) -> list[str]:
    """`kinds` has each value's usual name, and `lengths` the length of each list of cells, by its code."""
    result = Statement([], ", ".join(map(value, outputs)) or "None", "")
    *lines, last = _named(_nested([*statements, result]), dict(parameters), kinds, reserved | {"layer"})
    return [*_looped(lines, lengths, "layer"), f"return {last}"]
