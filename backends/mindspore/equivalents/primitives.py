"""What the other equivalents share."""

from functools import cache
from typing import Any

from mindspore import ops

Sizes = tuple[int, ...]


@ops.constexpr
@cache
def primitive(name: str, *settings: Any) -> Any:
    return getattr(ops, name)(*settings)
