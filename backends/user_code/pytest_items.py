"""Which of pytest's tests are benchmarks, or may turn out to be."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pytest

_MARKED_ONLY = (
    "it is marked as a benchmark but does not use pytest-benchmark's fixture; "
    "call `benchmark` in it, or leave it out with -k"
)


def takes_fixture(item: pytest.Item) -> bool:
    return "benchmark" in getattr(item, "fixturenames", ())


def is_marked(item: pytest.Item) -> bool:
    """pytest-codspeed times such a test, with or without the fixture."""
    codspeed = "codspeed_benchmark" in getattr(item, "fixturenames", ())
    return codspeed or any(mark.name in ("benchmark", "codspeed_benchmark") for mark in item.iter_markers())


def may_ask_for_fixture(item: Any) -> bool:
    """A test gets a fixture at run time through `request`. pytest's own fixtures ask for no benchmark."""
    if not (info := getattr(item, "_fixtureinfo", None)):
        return False
    fixtures = [each for overrides in info.name2fixturedefs.values() for each in overrides]
    users = [info, *(each for each in fixtures if not each.func.__module__.startswith("_pytest."))]
    return any("request" in user.argnames for user in users)


def admitting_benchmarks(marks: str) -> str:
    """A `-m` expression without the clause that keeps benchmarks out of everyday runs."""
    return re.sub(r"\bnot\s+benchmark(?=$|[\s)])", "(benchmark or not benchmark)", marks)


@dataclass
class ItemRun:
    """One run of a test. If it makes several measurements, it is run once for each."""

    test: str
    timed: str  # the measurement that the gate times in this run
    fixture: Any = None  # the test's own, once it has asked for it
    measurements: Counter[str] = field(default_factory=Counter)
    outcomes: list[tuple[str, str]] = field(default_factory=list)

    def add_measurement(self, fixture: Any) -> str:
        """Returns its name. Copies of the fixture go by their own, so the sides need not share an order."""
        key = "" if fixture is self.fixture else str(fixture.name)
        self.measurements[key] += 1
        if self.measurements[key] > 1:
            key = f"{key} #{self.measurements[key]}".lstrip()
        return f"{self.test} [{key}]" if key else self.test

    def outcome(self, item: pytest.Item) -> tuple[str, str]:
        has_fixture = takes_fixture(item) or self.fixture is not None or self.measurements
        if self.outcomes:
            outcome, reason = self.outcomes[0]
            if has_fixture or is_marked(item):
                return outcome, reason
            return "not a benchmark", f"it ended before it asked for the fixture: {reason}"
        if has_fixture and not self.measurements:
            return "skipped", "the test never calls its benchmark fixture"
        if is_marked(item) and not has_fixture:
            return "not comparable", _MARKED_ONLY
        return "passed", ""
