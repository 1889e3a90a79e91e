"""Makes a test's processes look like those of another machine."""

import os
import platform
import sys

sys.modules.update(dict.fromkeys(os.environ.get("TOY_MISSING", "").split()))
if "TOY_HOST" in os.environ:
    platform.node = lambda: os.environ["TOY_HOST"]
