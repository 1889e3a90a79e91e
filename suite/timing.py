"""How step times and latencies are sampled."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

# The standard deviation of a log mean step time between processes that run at different times, as measured
# on a shared two-core virtual machine. Only sides that take turns are free of it.
PROCESS_SPREAD = 0.15
WARM_UP_SECONDS = 0.1
BLOCK_SECONDS = 0.03
BLOCKS = 20
FEWEST_BLOCKS = 5
INFERENCE_SECONDS = 0.1
FEWEST_CALLS, MOST_CALLS = 3, 300


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    started = perf_counter()
    function(*arguments)
    return perf_counter() - started


def step_times(time_steps: Callable[[int], float], multiple: int = 1) -> tuple[list[float], int]:
    """Mean seconds a step in each of several blocks, and the steps in a block, a multiple of `multiple`."""
    count, spent = multiple, 0.0
    while spent < WARM_UP_SECONDS:
        seconds = time_steps(count)
        spent, step = spent + seconds, seconds / count
        count = multiple * max(1, round(BLOCK_SECONDS / step / multiple))
    blocks = max(FEWEST_BLOCKS, min(BLOCKS, round(BLOCKS * BLOCK_SECONDS / (step * count))))
    return [time_steps(count) / count for _ in range(blocks)], count


def latencies(call: Callable[[], Any]) -> list[float]:
    """Seconds for each of many calls, after some that are not counted."""
    call()
    warming = timed(call)
    while warming < INFERENCE_SECONDS / 10:
        warming += timed(call)
    seconds: list[float] = []
    while len(seconds) < FEWEST_CALLS or (len(seconds) < MOST_CALLS and sum(seconds) < INFERENCE_SECONDS):
        seconds.append(timed(call))
    return seconds
