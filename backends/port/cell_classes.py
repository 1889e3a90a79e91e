"""Gives instances with the same code one class, with what differs between them as its arguments."""

import re
from dataclasses import dataclass, field

from stepmark.backends.port.instances import Instance, cell_attributes, global_names
from stepmark.backends.port.text.identifiers import Namespace, camel_case
from stepmark.backends.port.text.marked_settings import (
    Argument,
    SharedSource,
    marked,
    with_values,
    without_values,
)
from stepmark.backends.port.text.source_layout import INDENT

# Until classes have their arguments and names, these stand for making an instance, and for a class's name.
_MAKING = re.compile(r"⟦(\d+):(\d+)⟧")
_CLASS = re.compile(r"‹(\d+)›")
_METHODS = "§"
# A layer with one of these is no other kind of layer, so they are passed to it as mindspore.nn's are.
_ACTIVATIONS = ("ReLU6", "Hardswish", "Mish")


def _is_activation(instance: Instance) -> bool:
    if instance.native:
        return instance.native.code.startswith("«activation")
    return instance.submodule.torch_class in _ACTIVATIONS and bool(instance.path)


@dataclass
class _Variant:
    number: int
    instances: list[Instance] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    arguments: list[Argument] = field(default_factory=list)

    @property
    def class_name(self) -> str:
        return self.instances[0].submodule.class_name

    @property
    def traits(self) -> list[str]:
        instance = self.instances[0]
        if instance.form == "sequence":
            return [
                "activation" if _is_activation(child) else child.submodule.class_name
                for child in instance.children.values()
            ]
        return [*instance.children, *instance.attributes]


class CellClasses:
    """`source` defines them all, and `top` is the name of the module's own."""

    def __init__(self, root: Instance) -> None:
        self._variants: dict[tuple[str, str], _Variant] = {}
        self._making(root)
        self._all = list(self._variants.values())
        names = self._names()
        self.top = names[-1]
        definitions = "\n\n\n".join([self._definition(variant, names) for variant in self._all])
        self.source = _CLASS.sub(lambda found: names[int(found[1])], definitions)

    def _items(self, instance: Instance) -> str:
        made = {name: self._making(child) for name, child in instance.children.items()}
        if all(isinstance(key, int) for key in instance.keys.values()):
            return f"[{', '.join(made.get(name, 'nn.Identity()') for name in instance.item_names())}]"
        return f"OrderedDict([{', '.join(f'({instance.keys[name]!r}, {made[name]})' for name in made)}])"

    def _making(self, instance: Instance) -> str:
        """The expression that makes it."""
        if instance.native:
            return instance.native.code
        if instance.form == "list":
            return f"nn.CellList({self._items(instance)})"
        name = instance.submodule.class_name
        if instance.form == "sequence":
            if name == "Sequential" and instance.path:
                return f"nn.SequentialCell({self._items(instance)})"
            lines = [f"super().__init__({self._items(instance)})"]
        else:
            made = {instance.keys[key]: self._making(child) for key, child in instance.children.items()}
            lines = [f"self.{key} = {code}" for key, code in [*made.items(), *instance.attributes.items()]]
        source = "\n".join(lines) + _METHODS + "\n\n".join(map("\n".join, instance.methods))
        is_activation = _is_activation(instance)
        source = with_values(source) if is_activation else source
        key = (name, _MAKING.sub(r"⟦\1⟧", without_values(source)))
        variant = self._variants.setdefault(key, _Variant(len(self._variants)))
        variant.instances.append(instance)
        variant.sources.append(source)
        if is_activation:
            return f"{marked('activation', f'‹{variant.number}›')}()"
        return f"⟦{variant.number}:{len(variant.instances) - 1}⟧"

    def _names(self) -> list[str]:
        """Of a class's variants, the one with the fewest parts has its plain name."""
        scope, names, plainest = Namespace(global_names()), {}, dict[str, _Variant]()
        top = self._all[-1]
        for variant in sorted(self._all, key=lambda each: (each is not top, len(each.traits))):
            plain = plainest.setdefault(variant.class_name, variant)
            extra = next((trait for trait in variant.traits if trait not in plain.traits), "")
            wish = variant.class_name + (f"With{camel_case(extra)}" if extra[:1].isalpha() else "")
            names[variant.number] = scope.take(f"{wish}Cell" if wish in global_names() else wish)
        return [names[variant.number] for variant in self._all]

    def _call(self, making: re.Match[str]) -> str:
        variant, index = self._all[int(making[1])], int(making[2])
        given = (
            f"{each.name}={marked(re.sub(r'_?[0-9]+$', '', each.name), each.values[index], each.kind)}"
            for each in variant.arguments
        )
        return f"‹{variant.number}›({', '.join(given)})"

    def _definition(self, variant: _Variant, names: list[str]) -> str:
        """Its children's classes come before it, so their arguments are known."""
        first = variant.instances[0]
        scope = Namespace({*cell_attributes(), *global_names(), *names}, first.scope.taken)
        shared = SharedSource([_MAKING.sub(self._call, source) for source in variant.sources], scope)
        variant.arguments = shared.arguments
        constructor, methods, kept = shared.parts(_METHODS)
        lines = [*constructor.splitlines(), *(f"self.{name} = {name}" for name in kept)]
        if lines:
            head = f"def __init__({', '.join(['self', *(each.name for each in variant.arguments)])}):"
            start = [] if first.form == "sequence" else ["super().__init__()"]
            lines = [head, *(INDENT + line for line in (*start, *lines)), *([""] if methods else [])]
        base = "nn.SequentialCell" if first.form == "sequence" else "nn.Cell"
        inside = (INDENT + line for line in (*lines, *methods.splitlines()))
        return "\n".join([f"class ‹{variant.number}›({base}):", *inside])
