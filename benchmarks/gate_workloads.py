"""Four ordinary pytest-benchmark tests, for gate_campaign.py.

With PLANT=1, `test_text` gets 3% slower on every step and `test_sort` stalls on every twentieth step.
"""

import json
import os
import random
import re
import zlib
from time import perf_counter

import pytest

RANDOM = random.Random(0)
NUMBERS = [RANDOM.random() for _ in range(4000)]
RECORDS = [{"id": row, "name": f"pump {row}", "flow": NUMBERS[row]} for row in range(300)]
TEXT = json.dumps(RECORDS)


def slowed(work, share, every):
    """Spins for `share` of the work's own time on every so many steps. Both sides pay for the wrapper."""
    steps = 0
    share *= os.environ.get("PLANT") == "1"

    def step():
        nonlocal steps
        steps += 1
        start = perf_counter()
        work()
        end = perf_counter()
        if steps % every == 0:
            until = end + (end - start) * share
            while perf_counter() < until:
                pass

    return step


def test_text(benchmark):
    benchmark(slowed(lambda: [word.upper() for word in re.findall(r"\w+", TEXT)], 0.03, every=1))


def test_sort(benchmark):
    benchmark(slowed(lambda: sorted(NUMBERS), 1.0, every=20))


def test_json(benchmark):
    assert benchmark(lambda: json.loads(json.dumps(RECORDS))) == RECORDS


@pytest.mark.parametrize("level", [6])
def test_compress(benchmark, level):
    benchmark(zlib.compress, TEXT.encode(), level)


def pytest_benchmark_generate_machine_info():
    """Saves the peer's runs the second that it takes to describe the processor."""
    return {}
