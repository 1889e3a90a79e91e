"""What the gate and `pytest_host` say to each other. Each order is answered with one reply."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias


@dataclass(frozen=True)
class Agenda:
    """The first order: the tests to run, each with the measurement that is to be timed in it."""

    runs: list[tuple[str, str]]


@dataclass(frozen=True)
class TakeTurn:
    method: str  # of the `Subject` that is ready
    steps: int


class Proceed(Enum):
    START_TEST = auto()
    FINISH_TEST = auto()
    END_SESSION = auto()


@dataclass(frozen=True)
class Collected:
    """Sent once, before any order."""

    names: list[str]
    deselected: list[str]
    uncollected: dict[str, tuple[str, str]]  # each node's outcome, and the reason
    versions: dict[str, str]


@dataclass(frozen=True)
class Ready:
    """The test has come to the call that is to be timed."""

    rounds: int | None
    repeatable: bool


@dataclass(frozen=True)
class TurnTaken:
    answer: object


@dataclass(frozen=True)
class OutsideTest:
    """No test is running. If one has just ended, this is how."""

    outcome: str = "passed"
    reason: str | None = None


@dataclass(frozen=True)
class Measured:
    """No reply, but news: the test has asked for a measurement of this name."""

    name: str


Order: TypeAlias = Agenda | TakeTurn | Proceed
Reply: TypeAlias = Collected | Ready | TurnTaken | OutsideTest
