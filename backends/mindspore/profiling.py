"""Where the time of MindSpore's steps goes."""

import csv
import tempfile
from collections.abc import Callable
from pathlib import Path

from mindspore import profiler

from stepmark.suite.timing import timed


def profile(run: Callable[[], None]) -> dict[str, float]:
    """Seconds by type of operator, in eager mode and in a graph alike."""
    with tempfile.TemporaryDirectory(prefix="stepmark-") as folder:
        # The table is written when the profiler stops. Its analysis, which takes seconds, adds nothing to it.
        destination = profiler.tensorboard_trace_handler(folder, analyse_flag=False)
        with profiler.profile(activities=[profiler.ProfilerActivity.CPU], on_trace_ready=destination):
            elapsed = timed(run)
        seconds = {
            row["op_type"]: float(row["total_compute_time"]) / 1e3
            for table in Path(folder).rglob("cpu_op_type_info_*.csv")
            for row in csv.DictReader(table.read_text().splitlines())
        }
    return seconds | {"outside any operator": max(elapsed - sum(seconds.values()), 0)}
