"""The slowdown that each benchmark must not pass with."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from stepmark.suite.errors import InputError, nearest
from stepmark.suite.storage.gate_results import Benchmark


def _percent(place: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 < float(value) <= 10_000:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{place}: {value!r} is not a percentage above 0 and up to 10,000")


def _matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is one or more whole parts of `name`. Only `*` is special: ids hold brackets."""
    literal = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return any(
        fnmatchcase(name, start + literal + end)
        for start in ("", "*/", "*::")
        for end in ("", "/*", "::*", "[[]*", " [[]*")
    )


@dataclass(frozen=True)
class Thresholds:
    default: float
    configured: Mapping[str, float]
    flagged: Mapping[str, float]

    @classmethod
    def parse(cls, default: float, flags: Sequence[str], table: Mapping[str, Any]) -> Thresholds:
        place = "[tool.stepmark.thresholds]"
        return cls(
            _percent("--threshold", default),
            {pattern: _percent(f"{place} {pattern}", value) for pattern, value in table.items()},
            {
                pattern: _percent(f"--threshold-for {pattern}={value}", value)
                for pattern, _, value in (flag.rpartition("=") for flag in flags)
            },
        )

    def benchmark(self, name: str) -> Benchmark:
        """A record with nothing measured yet. The last pattern that matches counts."""
        rules = [*self.configured.items(), *self.flagged.items()]
        matched = [percent for pattern, percent in rules if _matches(pattern, name)]
        return Benchmark(name, threshold_percent=matched[-1] if matched else self.default)

    def check_used(self, names: Sequence[str]) -> None:
        for pattern in self.flagged:
            if names and not any(_matches(pattern, name) for name in names):
                raise InputError(f"--threshold-for {pattern!r}: no such benchmark; {nearest(pattern, names)}")
