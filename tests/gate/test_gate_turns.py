"""Turns on real processes: whose waiting is excused, and that the idle side has stopped."""

import os
import sys
from contextlib import ExitStack, closing

import psutil
import pytest
from test_gate_pytest import write

from stepmark.backends.process import scheduler
from stepmark.gate.pairs.players import Player, Timed, Turn
from stepmark.gate.pairs.profiles import profile_pair
from stepmark.gate.pairs.sides import Side
from stepmark.gate.pytest_files import PytestFiles

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")

# On one core, whatever computes beside the main thread makes it wait.
TESTS = """
    import hashlib, multiprocessing, os, threading, time
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    BLOCK = bytes(2**22)

    def compute(seconds=0.05):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            hashlib.sha256(BLOCK)

    def beside(kind):
        helper = kind(target=compute)
        helper.start()
        compute()
        helper.join()

    def test_alone(benchmark):
        benchmark(compute)

    def test_thread(benchmark):
        benchmark(beside, threading.Thread)

    def test_child(benchmark):
        benchmark(beside, multiprocessing.get_context("fork").Process)

    def test_pool(benchmark):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            benchmark(lambda: (result := pool.apply_async(compute), compute(), result.get()))

    def test_spinning(benchmark):
        threading.Thread(target=compute, args=(60,), daemon=True).start()
        benchmark(int)
"""


@pytest.fixture
def player(tmp_path):
    write(tmp_path, {"test_speed.py": TESTS})
    files = PytestFiles([str(tmp_path / "test_speed.py")], None, 60)
    with ExitStack() as hosts:

        def open_test(name):
            host = hosts.enter_context(closing(files.start(Side("head", tmp_path), {})))
            host.collect()
            host.plan([f"test_speed.py::{name}"])
            return host.open(f"test_speed.py::{name}")

        yield open_test


@pytest.mark.parametrize("helper", ["thread", "child", "pool"])
def test_waiting_for_ones_own_helpers_is_not_excused(player, helper):
    side = player(f"test_{helper}")
    before = scheduler.usage(side.pid, [side.pid])
    turn = side.turn(Timed.time_steps, 2)
    waited = scheduler.usage(side.pid, [side.pid]).since(before).waited[side.pid]
    # Other programs may add to both figures. The helper's 0.1 s must not.
    assert turn.waited < waited - 0.03


def test_waiting_for_a_neighbour_is_excused(player):
    side, _ = player("test_alone"), player("test_spinning")
    assert side.turn(Timed.time_steps, 2).waited > 0.03


def test_every_thread_has_stopped_when_a_turn_ends(player, monkeypatch):
    monkeypatch.setattr(scheduler, "_STOPPING_SECONDS", 30)
    side = player("test_spinning")
    for _ in range(20):
        side.turn(Timed.time_steps, 1)
        states = {psutil.Process(thread).status() for thread in scheduler.all_threads(side.pid)}
        assert states == {psutil.STATUS_STOPPED}


def test_threads_get_their_cores_back_and_none_where_cores_are_too_few():
    every = os.sched_getaffinity(0)
    with scheduler.pinned({os.getpid(): slice(1)}) as seated:
        assert (seated, len(os.sched_getaffinity(0))) == (True, 1)
    with scheduler.pinned({os.getpid(): slice(len(every), None)}) as seated:
        assert (seated, os.sched_getaffinity(0)) == (False, every)


def test_a_profile_does_not_blame_what_a_neighbour_interrupted(monkeypatch):
    calm, slower = Turn({"parse": 1.0, "sort": 1.0}, 2, 0), Turn({"parse": 1.0, "sort": 1.5}, 2.5, 0)
    interrupted = Turn({"parse": 9.0, "sort": 1.5}, 10.5, 8)
    turns = {"base": iter([calm] * 4), "head": iter([slower, interrupted, slower, slower])}
    monkeypatch.setattr(Player, "turn", lambda player, *_: next(turns[player.side]))
    for name in ("freeze", "thaw"):
        monkeypatch.setattr(scheduler, name, lambda pid: None)
    [grown] = profile_pair([Player(side, -1, None, rounds=4, repeatable=False) for side in turns])
    assert (grown.name, grown.base_seconds, grown.head_seconds) == ("sort", 1.0, 1.5)
