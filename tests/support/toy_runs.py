"""Whole runs that cost little: the toy backend, on a machine that seems to have no framework.

Tests both import this and load it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from stepmark import cli, runner
from stepmark.backends.registry import backend_names
from stepmark.settings.options import Options
from stepmark.suite.loading.specs import load_specs
from stepmark.suite.storage.results_file import read_results

PLUGIN = Path(__file__).parent / "plugin"
TOY = ("line.toml", "--backend", "toy", "--device", "cpu", "--threads=1", "--processes=1", "--no-inference")
LINE = """
loss = "mse"
model = { mlp = [1, 1] }
data = { inputs = { x = { uniform = [-1, 1] } }, outputs = { y = "2 * x + 1" }, samples = 64 }
train = [{ optimizer = "sgd", lr = 0.02, steps = 200, batch = 16 }]
target = { mse = 0.1 }
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


class Bench:
    """A working directory with a spec in it. Whatever is started from it is known by its TMPDIR."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.temporary, self.mark = folder, folder / "tmp", folder / "mark"
        self._monkeypatch, self._capsys, self._started = monkeypatch, capsys, []
        self.temporary.mkdir()
        (folder / "line.toml").write_text(LINE)
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(PLUGIN)
        monkeypatch.setattr(tempfile, "tempdir", str(self.temporary))
        self.set(PYTHONPATH=PLUGIN, TMPDIR=self.temporary, TOY_MARK=self.mark, TOY_MISSING="torch mindspore")

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def stepmark(self, *arguments):
        """The command line, in this process. Returns the exit code and all that was printed."""
        self._monkeypatch.setattr(sys, "argv", ["stepmark", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        signal.signal(signal.SIGTERM, handler)
        return ended.value.code, "".join(self._capsys.readouterr())

    def start(self, *arguments, environment=None, **settings):
        """Python in a process of its own."""
        settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | settings
        variables = os.environ | (environment or {})
        self._started.append(subprocess.Popen([sys.executable, *arguments], env=variables, **settings))
        return self._started[-1]

    def run(self, out, variants=({},), **options):
        """The runner alone, which spares the time that a report takes."""
        options = {
            "backends": ["toy"],
            "devices": ["cpu"],
            "threads": 1,
            "inference": False,
            "processes": 1,
        } | options
        specs = load_specs(["line.toml"], variants=variants)
        return runner.run(specs, Options(out=Path(out), **options)).cells

    def await_fault(self, parent):
        """Returns the name of the machine where the toy's fault has struck."""
        wait_until(lambda: parent.poll() is not None or (self.mark.exists() and self.mark.read_text()))
        assert parent.poll() is None, parent.stdout.read()
        return self.mark.read_text()

    def strays(self):
        """Living processes that came from here, other than those that a test started itself."""
        known, found = {os.getpid(), *(process.pid for process in self._started)}, []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid not in known and process.environ().get("TMPDIR") == str(self.temporary):
                    found.append(process)
        return found

    def assert_clean(self):
        wait_until(lambda: not self.strays() and not list(self.temporary.glob("stepmark-*")), 30)

    def close(self):
        for process in self._started:
            with process:
                process.kill()


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    backend_names.cache_clear()
    made = Bench(tmp_path, monkeypatch, capsys)
    yield made
    made.close()
    backend_names.cache_clear()


def cells_in(folder):
    return read_results(Path(folder)).cells


def outcome(folder):
    """All that a run computed, less its times. Weights are compared by their bytes."""
    from safetensors.numpy import load_file

    return {
        cell.key: (
            (cell.status, cell.spec_hash, cell.first_losses, cell.metrics, cell.target_met),
            [(point.step, point.loss, point.metric) for point in cell.history],
            cell.weights and {k: v.tobytes() for k, v in load_file(Path(folder, cell.weights)).items()},
            cell.onnx and (cell.onnx.status, Path(folder, cell.onnx.path).is_file()),
            Path(folder, cell.log).is_file(),
        )
        for cell in cells_in(folder)
    }
