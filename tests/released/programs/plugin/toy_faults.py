"""What goes wrong in the toy backend on demand. TOY_FAULT="KIND MODE SEED" strikes in mid-training."""

import os
import platform
import signal
import subprocess
import time
from pathlib import Path

import numpy as np

from stepmark.suite.errors import Unsupported


def on_export():
    if os.environ.get("TOY_FAULT") == "export":
        os.kill(os.getpid(), signal.SIGKILL)


class Faults:
    def __init__(self, mode, seed):
        kind, *cell = os.environ.get("TOY_FAULT", "none").split()
        self._kind, self._scorings = kind if cell == [mode, str(seed)] else None, 0
        if self._kind == "unsupported":
            raise Unsupported("the toy was told to refuse")

    def on_scoring(self):
        self._scorings += 1
        if diary := os.environ.get("TOY_DIARY"):
            with open(diary, "a") as file:
                print(platform.node(), os.getpid(), file=file)
        if self._kind and self._scorings == 35:
            self._strike()

    def _strike(self):
        mark = Path(os.environ["TOY_MARK"])
        if self._kind == "hang-once" and mark.exists():
            return
        subprocess.Popen(["sleep", "600"])  # as a compiler would be
        mark.write_text(platform.node())
        if self._kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self._kind == "memory":
            np.empty(2**60, np.uint8)
        time.sleep(600)
