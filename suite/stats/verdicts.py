"""The gate's statistics: pure functions from samples to verdicts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log
from typing import Literal, TypeAlias

import numpy as np

from stepmark.suite.stats.ratios import Estimate, estimate_ratio

TimeVerdict: TypeAlias = Literal["same", "slower", "faster", "inconclusive"]

# The chance of any false alarm in a whole run, and the chance that a slowdown at the threshold passes.
RISK = 0.01
# Now and then one process is far off for all its life, and would put a verdict out of reach.
PAIRS_FOR_EACH_TRIMMED = 9
# Fewer pairs say too little of their scatter to rule a verdict out.
PAIRS_TO_GIVE_UP = 12
# A round is disturbed if a side spent more than this share of its turn waiting for other programs.
DISTURBED = 0.05


def calm_rounds(waited: Sequence[float]) -> list[bool]:
    """A round is left out for what other programs did to it and never for being slow, so the code's own
    stalls count in full. The calmest quarter always stays."""
    limit = max(DISTURBED, float(np.quantile(waited, 0.25)))
    return [share <= limit for share in waited]


@dataclass
class Pair:
    """What one pair of processes measured. In each round, each side took one turn of `steps` steps."""

    steps: int
    base: list[float]  # seconds for each turn
    head: list[float]
    waited: list[float]  # for each round, the larger share of a turn that a side waited for others

    def step_seconds(self) -> tuple[float, float]:
        """The mean time of a step on the base and on the head."""
        base, head = np.array([self.base, self.head])[:, calm_rounds(self.waited)].mean(axis=1) / self.steps
        return float(base), float(head)

    @property
    def ratio(self) -> float:
        base, head = self.step_seconds()
        return head / base


def time_verdict(found: Estimate, threshold: float) -> TimeVerdict:
    """`found` is head time over base time. `threshold` is a fraction: 0.03 for 3%."""
    if found.low > 1 and found.ratio >= 1 + threshold / 2:
        return "slower"
    if found.high < 1:
        return "faster"
    return "same" if found.high < 1 + threshold else "inconclusive"


def least_pairs(benchmarks: int) -> int:
    """Where a process falls into one of two speeds, a quarter of all pairs show the same false slowdown.
    So many of those in a row must be rarer than half the risk."""
    return ceil(log(2 * benchmarks / RISK, 4))


def share_of_risk(pairs: int, benchmarks: int) -> float:
    """There is a look after every pair from the least on. However many there are, their shares sum to 1."""
    return least_pairs(benchmarks) / (pairs * (pairs + 1))


def estimate(ratios: Sequence[float], benchmarks: int) -> Estimate:
    """From the ratios of at least `least_pairs`, for one of a suite's `benchmarks`.

    Any benchmark can raise a false alarm, so they share the risk at the low end. A slowdown slips through
    only if its own benchmark errs, so the high end needs no such allowance.
    """
    risk = RISK * share_of_risk(len(ratios), benchmarks)
    return estimate_ratio(ratios, len(ratios) // PAIRS_FOR_EACH_TRIMMED, risk / benchmarks, risk)


def out_of_reach(ratios: Sequence[float], benchmarks: int, threshold: float, pairs: int) -> bool:
    """Whether even twice `pairs` pairs like these would give no verdict. Stopping then adds no risk."""
    alike = np.resize(ratios, min(2 * pairs, 10_000)).tolist()
    verdict = time_verdict(estimate(alike, benchmarks), threshold)
    return len(ratios) >= PAIRS_TO_GIVE_UP and verdict == "inconclusive"


def replay(ratios: Sequence[float], benchmarks: int, threshold: float) -> tuple[TimeVerdict, int]:
    """The verdict that the gate reaches if its pairs give `ratios`, and how many of them it takes."""
    for pairs in range(least_pairs(benchmarks), len(ratios) + 1):
        verdict = time_verdict(estimate(ratios[:pairs], benchmarks), threshold)
        if verdict != "inconclusive":
            return verdict, pairs
    return "inconclusive", len(ratios)


def simulate(
    recorded: Sequence[float],
    *,
    slowdown: float,
    benchmarks: int,
    threshold: float,
    pairs: int,
    runs: int,
    random: np.random.Generator,
) -> list[TimeVerdict]:
    """One benchmark's verdicts in runs of up to `pairs` pairs, drawn from ratios of identical sides."""
    # Identical sides can change places, which doubles the samples and centres them.
    drawn = random.choice(recorded, (runs, pairs)) ** random.choice([-1, 1], (runs, pairs))
    return [replay(run, benchmarks, threshold)[0] for run in drawn * (1 + slowdown)]
