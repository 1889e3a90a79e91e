import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Test processes run side by side, and idle threads that spin would slow each other many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell starts background jobs with Ctrl-C ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def pool():
    """Workers that the tests of one process share, since starting a framework takes seconds."""
    from stepmark.runs.pool import WorkerPool
    from stepmark.settings.options import Options

    with WorkerPool(Options()) as shared:
        yield shared
