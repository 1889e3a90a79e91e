"""Runs on a real Dask scheduler and workers, all on the loopback address."""

import json
import signal
import socket
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
from toy_runs import TOY, cells_in, outcome, wait_until

from stepmark.settings import sweeps
from stepmark.suite.errors import InputError
from stepmark.suite.storage.results_file import read_results

pytest_plugins = ["toy_runs"]

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
# Without a host, Dask would find its address by the route to a public one, and listen everywhere.
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
SWEEP = {"variants": sweeps.variants(["batch=8,32"]), "seeds": 2, "modes": ["eager"]}


class Cluster:
    def __init__(self, bench):
        self._bench, self.workers, file = bench, {}, Path("scheduler.json")
        bench.set(STEPMARK_CACHE_DIR=bench.folder / "cache", DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False)
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def _start(self, role, *arguments, **settings):
        module = f"distributed.cli.dask_{role}"
        return self._bench.start("-m", module, *LOOPBACK, *arguments, stdout=subprocess.DEVNULL, **settings)

    def add(self, name, *arguments, **variables):
        """Each worker has a folder of its own, so a relative path can't make up for a shared disk."""
        Path(name).mkdir()
        self.workers[name] = self._start(
            *("worker", self.address, "--no-nanny", "--nthreads", "2", *arguments),
            environment={"TOY_HOST": name} | variables,
            cwd=name,
        )

    def wait(self):
        alive = sum(worker.poll() is None for worker in self.workers.values())
        with distributed.Client(self.address, set_as_default=False) as client:
            wait_until(lambda: len(client.nthreads()) == alive)

    def kill(self, name):
        self.workers[name].kill()
        self.workers[name].wait()


@pytest.fixture
def cluster(bench):
    return Cluster(bench)


def impatient():
    return dask.config.set({"distributed.comm.timeouts.connect": "2s"})


def test_a_sweep_equals_a_local_run_though_a_worker_is_killed(bench, cluster):
    for name in ("one", "two"):
        cluster.add(name, TOY_FAULT="hang-once eager 1")
    cluster.wait()
    sweep = ("--set", "batch=8,32", "--seeds", "2", "--mode", "eager")
    client = bench.start("-m", "stepmark", "run", *TOY, *sweep, "--cluster", cluster.address, "--out", "out")
    cluster.kill(victim := bench.await_fault(client))
    printed = client.communicate()[0]
    assert client.returncode == 0, printed
    assert f"line, seed 1, will run again. On {victim}: its worker was lost" in printed
    bench.assert_clean()

    bench.run("local", **SWEEP)
    assert len(outcome("out")) == 4 and outcome("out") == outcome("local")
    results = read_results(Path("out"))
    hosts = [results.machines[cell.machine].hostname for cell in results.cells]
    assert set(hosts) <= {"one", "two"} and hosts.count(victim) < 2

    # Nothing is left to do, so nothing needs the cluster.
    cluster.scheduler.kill()
    assert bench.run("out", cluster=cluster.address, resume=True, **SWEEP) == results.cells


def test_two_clients_and_two_workers_take_turns_on_one_machine(bench, cluster):
    for name in ("one", "two"):
        cluster.add(name, TOY_HOST="shared", TOY_DIARY=str(bench.folder / "diary"))
    cluster.wait()
    other = bench.start(
        *("-m", "stepmark", "run", *TOY, "--cluster", cluster.address, "--out", "other"),
    )
    wait_until(Path("other/results.json").exists)
    cells = bench.run("out", cluster=cluster.address, seeds=2, modes=["eager"])
    assert other.wait() == 0
    assert [cell.onnx.status for cell in cells] == ["ok", "ok"]
    turns = [line for line, _ in groupby(Path("diary").read_text().splitlines())]
    assert len(turns) == len(set(turns)) == 3


def test_an_ended_client_frees_the_machine_and_a_lost_cluster_is_reported(bench, cluster):
    cluster.add("one", TOY_FAULT="hang eager 1")
    cluster.wait()
    command = ("-m", "stepmark", "run", *TOY, "--mode=eager", "--seeds=2", "--cluster", cluster.address)
    client = bench.start(*command, "--out", "out")
    bench.await_fault(client)
    client.send_signal(signal.SIGKILL)
    bench.assert_clean()
    (finished,) = cells_in("out")

    bench.mark.unlink()
    client = bench.start(
        *command, "--out", "out", "--resume", environment={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "8s"}
    )
    bench.await_fault(client)
    cluster.scheduler.terminate()
    printed = client.communicate()[0]
    assert client.returncode == 4 and "lost" in printed and "--resume" in printed, printed
    assert cells_in("out") == [finished]
    bench.assert_clean()


def test_workers_that_cannot_serve_are_named(bench, cluster):
    def refused(words, **options):
        with impatient(), pytest.raises(InputError, match=words):
            bench.run("out", cluster=cluster.address, **options)

    refused("has no workers")
    cluster.add("bare", TOY_MISSING="stepmark")
    cluster.wait()
    refused("the worker at tcp://127.0.0.1:.* can't run stepmark")
    cluster.kill("bare")
    cluster.add("old", "--preload", "import stepmark; stepmark.__version__ = '0.0.1'")
    cluster.wait()
    refused("has stepmark 0.0.1; install stepmark")
    cluster.kill("old")
    cluster.add("plain")
    cluster.wait()
    refused("no worker with --resources GPU=1", devices=["gpu"])
    cluster.add("carded", "--resources", "GPU=1")
    cluster.wait()
    refused("carded: --device gpu: no usable GPU", devices=["gpu"])


def test_a_group_that_fails_is_given_up_unless_another_machine_can_take_it(bench, cluster):
    cluster.add("one", STEPMARK_CACHE_DIR=str(bench.folder / "line.toml"))
    cluster.wait()
    (cell,) = bench.run("out", cluster=cluster.address, modes=["eager"])
    assert cell.status == "failed" and "failed 3 times, last on one: " in cell.reason
    assert "the cache can't be written to" in cell.reason
    cluster.add("two")
    cluster.wait()
    cells = bench.run("out", cluster=cluster.address, modes=["eager"], seeds=2, resume=True)
    assert [(cell.seed, cell.status) for cell in cells] == [(0, "ok"), (1, "ok")]


def test_an_unreachable_scheduler_exits_2(bench):
    with socket.socket() as unheard, impatient():
        unheard.bind(("127.0.0.1", 0))
        code, printed = bench.stepmark("run", *TOY, "--cluster", f"127.0.0.1:{unheard.getsockname()[1]}")
    assert code == 2 and "no Dask scheduler can be reached there" in printed


def test_a_missing_extra_is_named(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "stepmark.cluster.dispatcher", raising=False)
    code, printed = bench.stepmark("run", *TOY, "--cluster", "127.0.0.1:1")
    assert code == 2 and "install stepmark's `cluster` extra" in printed
