"""Names for written source. Whatever a user called a thing, only ASCII letters, digits and _ come out."""

import keyword
import re
from collections.abc import Iterable
from itertools import count

# The attributes and positions that lead from one cell to another, or to a parameter.
Place = tuple[str | int, ...]


def reach(place: Place) -> str:
    return "self" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)


def camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


class Namespace:
    """Hands out each name once. One that is reserved gets _ after it, and one that is taken a number."""

    def __init__(self, reserved: Iterable[str], taken: Iterable[str] = ()) -> None:
        self._reserved, self.taken = {*reserved, *keyword.kwlist}, set(taken)

    def take(self, wish: str) -> str:
        # Python renames what starts with two underscores in a class.
        name = re.sub(r"^__+", "_", re.sub(r"\W", "_", wish, flags=re.ASCII))
        if not name.strip("_") or name[0].isdigit():
            name = f"item{name.strip('_')}"
        while name in self._reserved:
            name += "_"
        stem = f"{name}_" if name[-1].isdigit() else name
        numbered = (f"{stem}{number}" if number > 1 else name for number in count(1))
        name = next(each for each in numbered if each not in self.taken and each not in self._reserved)
        self.taken.add(name)
        return name
