"""With TOY_PACE set, the toy's steps move a clock of their own, so that tests know every time.

TOY_PACE is JSON: for each mode, the seconds a step in its first process, its second, and so on in a circle.
"""

import json
import os
from pathlib import Path

from stepmark.suite import timing


class Clock:
    def __init__(self, mode):
        self._now, self._mode, self._pace = 0.0, mode, None
        if "TOY_PACE" in os.environ:
            timing.perf_counter = lambda: self._now
            timing.BLOCK_SECONDS = 0.03

    def steps(self, count):
        if "TOY_PACE" not in os.environ:
            return
        if self._pace is None:
            paces = json.loads(os.environ["TOY_PACE"])[self._mode]
            with Path(f"{os.environ['TOY_MARK']}-{self._mode}").open("a") as processes:
                self._pace = paces[processes.tell() % len(paces)]
                processes.write(".")
        if self._pace == "crash":
            os.abort()
        self._now += count * self._pace
