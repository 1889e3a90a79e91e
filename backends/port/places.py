"""What writing a port hands to checking it. It passes through the parent, so it needs no framework."""

from dataclasses import dataclass

from stepmark.backends.port.text.identifiers import Place
from stepmark.suite.aliases import Array


@dataclass(frozen=True)
class Places:
    """Where things are in a Model."""

    weights: dict[str, Place]  # by their names in the module
    tables: dict[Place, Array]  # the constants that the checkpoint holds
    layers: dict[str, Place]  # the mindspore.nn layer, for each op of training mode that has one
