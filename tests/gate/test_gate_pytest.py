"""The gate on users' pytest-benchmark tests, through real processes. Nothing here depends on fine timing."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

GATE = [sys.executable, "-m", "stepmark", "gate"]
# Anything short of eleven times slower is the same, so the fewest pairs settle it on any machine.
LENIENT = ["--threshold", "1000", "--min-time", "0.01"]
WORK = "import time\n\ndef crunch():\n    time.sleep({})\n\ndef work():\n    crunch()\n"
TEST = "from mylib import work\n\ndef test_work(benchmark):\n    benchmark(work)\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(content))


def git(folder, *arguments):
    identity = ["-c", "user.name=T", "-c", "user.email=t@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.fixture
def repo(tmp_path):
    folder = tmp_path / "my repo"
    folder.mkdir()
    git(folder, "init", "-q")
    return folder


def commit(repo, files):
    write(repo, files)
    git(repo, "add", "--all")
    git(repo, "commit", "-qm", "base")


def gate(repo, *arguments, **environment):
    out = repo.parent / "out"
    done = subprocess.run(
        [*GATE, *arguments, "--out", out],
        cwd=repo,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    record = json.loads((out / "gate.json").read_text())
    assert record["exit_code"] == done.returncode
    return record, {each["name"].split("::")[-1]: each for each in record["benchmarks"]}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_gross_slowdown_is_caught_and_explained_and_the_repository_is_untouched(repo):
    attributes = {".gitattributes": "tests export-ignore"}
    commit(repo, {"src/mylib.py": WORK.format(0.001), "tests/test_speed.py": TEST, **attributes})
    write(repo, {"src/mylib.py": WORK.format(0.01)})
    before = snapshot(repo)
    record, benchmarks = gate(repo, "tests/test_speed.py", "--base-ref", "HEAD", PYTHONPATH=str(repo / "src"))
    assert (record["verdict"], record["exit_code"]) == ("regression", 1)
    low, high = benchmarks["test_work"]["interval"]
    assert 1 < low < benchmarks["test_work"]["ratio"] < high
    assert benchmarks["test_work"]["grew"][0]["name"] == "mylib.crunch"
    assert [each["subject"] for each in record["differences"]] == ["revision"]
    assert snapshot(repo) == before


FINDER = """
    import importlib.util, sys
    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, {!r}) if name == "mylib" else None
    sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("installed", ["editable by path", "editable by finder", "as a copy"])
def test_each_side_imports_its_own_code(repo, tmp_path, installed):
    source = "src/mylib/__init__.py" if installed == "as a copy" else "lib/python/mylib/__init__.py"
    test = """
        import os, mylib
        def test_side(benchmark):
            raise AssertionError(f"{os.environ['SIDE']} ran {mylib.part.SIDE} with {mylib.generated.VERSION}")
        def test_head(benchmark):
            assert mylib.part.SIDE == os.environ["SIDE"]
            import pytest; pytest.skip("it is its own")
    """
    part, generated = source.replace("__init__", "part"), source.replace("__init__", "generated")
    files = {source: "from . import part, generated", part: "SIDE = 'base'", generated: "VERSION = 7"}
    commit(repo, files | {"tests/test_speed.py": test, ".gitignore": "generated.py"})
    write(repo, {part: "SIDE = 'head'"})
    site = {
        "editable by path": {
            "sitecustomize.py": f"import sys; sys.path.append({str(repo / 'lib/python')!r})"
        },
        "editable by finder": {"sitecustomize.py": FINDER.format(str(repo / source))},
        "as a copy": {"mylib.py": "raise ImportError('the stale copy')"},
    }
    write(tmp_path / "site", site[installed])
    sides = ["--base-ref", "HEAD", "--base-env", "SIDE=base", "--head-env", "SIDE=head"]
    record, benchmarks = gate(repo, "tests", *sides, PYTHONPATH=str(tmp_path / "site"))
    assert benchmarks["test_side"]["reason"] == "base: AssertionError: base ran base with 7"
    assert record["skipped"] == {"tests/test_speed.py::test_head": "it is its own"}


def test_a_file_outside_the_repository_is_the_same_on_both_sides(repo, tmp_path):
    commit(repo, {"mylib.py": "def work(): raise ValueError('old')"})
    write(repo, {"mylib.py": "def work(): pass"})
    write(tmp_path, {"elsewhere/test_speed.py": TEST})
    record, _ = gate(repo, "../elsewhere/test_speed.py", "--base-ref", "HEAD")
    assert [each["reason"] for each in record["benchmarks"]] == ["base: ValueError: old"]


def test_tests_run_unchanged(repo):
    tests = """
        import signal, pytest

        @pytest.fixture(scope="session")
        def numbers():
            yield list(range(500, 0, -1))
            with open("torn_down", "a") as file:
                file.write("x")

        @pytest.mark.benchmark(group="sort", disable_gc=True)
        @pytest.mark.parametrize("reverse", [False, True])
        def test_parameters(benchmark, numbers, reverse):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # needs the main thread
            assert benchmark(sorted, numbers, reverse=reverse)[0] == (500 if reverse else 1)
            assert benchmark.stats["mean"] > 0

        def test_setup(benchmark, numbers):
            def sort(fresh):
                assert fresh[0] == 500
                fresh.sort()
            benchmark.pedantic(sort, setup=lambda: ((numbers[:],), {}), rounds=3)

        def test_counting(benchmark):
            calls = []
            work = lambda: calls.append(sum(range(9000)))
            benchmark.pedantic(work, rounds=5, iterations=2, warmup_rounds=1)
            assert len(calls) == 12

        def test_not_a_benchmark():
            raise AssertionError
    """
    settings = "[pytest]\naddopts = -n 2 --benchmark-disable --benchmark-autosave -x"
    write(repo, {"test_speed.py": tests, "pytest.ini": settings})
    record, benchmarks = gate(repo, "test_speed.py", *LENIENT, "--threshold-for", "test_counting=9000")
    assert record["verdict"] == "pass"
    assert list(benchmarks) == [
        "test_parameters[False]",
        "test_parameters[True]",
        "test_setup",
        "test_counting",
    ]
    assert [each["threshold_percent"] for each in benchmarks.values()] == [1000, 1000, 1000, 9000]
    assert len(benchmarks["test_setup"]["pairs"][0]["base"]) > 3
    assert {len(pair["base"]) for pair in benchmarks["test_counting"]["pairs"]} == {5}
    assert len((repo / "torn_down").read_text()) >= 6
    assert not (repo / ".benchmarks").exists() or not any((repo / ".benchmarks").iterdir())


def test_a_stall_on_every_twentieth_step_counts_and_setup_does_not(repo):
    tests = """
        import itertools, os, time
        HEAD = "HEAD_SIDE" in os.environ

        def test_stall(benchmark):
            steps = itertools.count(1)
            benchmark(lambda: time.sleep(0.1 if next(steps) % 20 == 0 and HEAD else 0.001))

        def test_setup(benchmark):
            benchmark.pedantic(time.sleep, (0.002,), setup=lambda: time.sleep(0.008 * HEAD), rounds=2)

        def test_built_in(benchmark):
            benchmark(time.sleep, 0.01 if HEAD else 0.001)
    """
    write(repo, {"test_speed.py": tests})
    _, benchmarks = gate(repo, "test_speed.py", "--head-env", "HEAD_SIDE=1", "--threshold", "200")
    assert benchmarks["test_stall"]["verdict"] == "slower"
    assert benchmarks["test_setup"]["verdict"] in ("same", "faster")
    assert benchmarks["test_built_in"]["grew"][0]["name"] == "time.sleep"


def test_nothing_passes_silently(repo):
    def tests(**bodies):
        lines = [f"def test_{name}(benchmark):\n    {body}\n" for name, body in bodies.items()]
        return "import os, time, pytest\n" + "".join(lines)

    fine = "benchmark(int)"
    names = ["crashes", "hangs", "wrong", "vanishes", "skipped", "fine"]
    old = tests(**dict.fromkeys(names, fine), was_skipped="pytest.skip('not yet')")
    commit(repo, {"test_a.py": old, "test_broken.py": tests(broken=fine), "test_gone.py": tests(gone=fine)})
    changed = tests(
        crashes="benchmark(os.abort)",
        hangs="benchmark(time.sleep, 1000)",
        wrong="assert benchmark(int) == 1",
        skipped="pytest.skip('not today')",
        **dict.fromkeys(["fine", "was_skipped", "added"], fine),
    )
    write(
        repo, {"test_a.py": changed, **dict.fromkeys(["test_broken.py", "test_never.py"], "import nowhere")}
    )
    (repo / "test_gone.py").unlink()
    record, benchmarks = gate(repo, ".", "--base-ref", "HEAD", "--timeout", "6", *LENIENT)
    assert (record["verdict"], record["exit_code"]) == ("error", 4)
    assert benchmarks.pop("test_fine")["verdict"] in ("same", "faster")
    assert {name: (each["verdict"], each["reason"]) for name, each in benchmarks.items()} == {
        "test_crashes": ("failed", "head: the worker crashed (SIGABRT)"),
        "test_hangs": ("failed", "head: ran out of time"),
        "test_wrong": ("failed", "head: assert 0 == 1"),
        "test_broken": ("failed", "head: ModuleNotFoundError: No module named 'nowhere'"),
        "test_never.py": ("failed", "head: ModuleNotFoundError: No module named 'nowhere'"),
        "test_skipped": ("missing", "skipped on the head: not today"),
        "test_was_skipped": ("missing", "skipped on the base: not yet"),
        "test_vanishes": ("missing", "gone from the head"),
        "test_gone": ("missing", "gone from the head"),
        "test_added": ("new", "the base has no such benchmark"),
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test_plain.py"], "holds no benchmark"),
        (["test_absent.py"], "test_absent.py: no such file"),
        (["test_plain.py", "--base-ref", "nowhere"], "--base-ref nowhere: no such revision"),
        (["test_plain.py", "--base-env", "SPEED"], "--base-env SPEED: write NAME=VALUE"),
        (["test_plain.py", "--base-python", "./nowhere"], "no such program"),
        (["test_plain.py", "--threshold", "nan"], "--threshold: nan is not a percentage"),
        (["test_plain.py", "--baseline", "results.json", "--base-ref", "HEAD"], "--baseline"),
    ],
)
def test_bad_input_replaces_an_older_pass(repo, arguments, message):
    commit(repo, {"test_plain.py": "def test_plain(): pass"})
    write(repo.parent, {"out/gate.json": '{"verdict": "pass"}'})
    record, _ = gate(repo, *arguments)
    assert (record["verdict"], record["exit_code"]) == ("error", 2)
    assert message in record["reason"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux stops the idle side")
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_idle_side_is_stopped_and_does_not_outlive_the_gate(repo, ending):
    write(repo, {"test_speed.py": "import time\ndef test_long(benchmark):\n    benchmark(time.sleep, 0.5)"})
    with subprocess.Popen([*GATE, "test_speed.py", "--out", "out"], cwd=repo) as process:
        deadline, workers = time.monotonic() + 60, []
        while len(workers) != 2 or not any(each.status() == psutil.STATUS_STOPPED for each in workers):
            assert time.monotonic() < deadline
            time.sleep(0.05)
            workers = psutil.Process(process.pid).children()
        process.send_signal(ending)
    while any(each.is_running() and Path(f"/proc/{each.pid}/cwd").exists() for each in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert json.loads((repo / "out/gate.json").read_text())["verdict"] == "error"
