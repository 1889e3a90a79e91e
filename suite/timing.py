"""How step times and latencies are sampled."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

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


def size_block(time_steps: Callable[[int], float], multiple: int = 1) -> tuple[int, float]:
    """Warms up. Returns the steps in a block, a multiple of `multiple`, and the seconds that they take."""
    count, spent = multiple, 0.0
    while spent < WARM_UP_SECONDS:
        seconds = time_steps(count)
        spent, step = spent + seconds, seconds / count
        count = multiple * max(1, round(BLOCK_SECONDS / step / multiple))
    return count, count * step


def step_times(time_steps: Callable[[int], float], multiple: int = 1) -> tuple[list[float], int]:
    """For a process that is timed alone: mean seconds a step in each of several blocks, and their size."""
    count, seconds = size_block(time_steps, multiple)
    blocks = max(FEWEST_BLOCKS, min(BLOCKS, round(BLOCKS * BLOCK_SECONDS / seconds)))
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
