"""Every measurement in a user's tests is gated, or is named as not compared."""

from test_gate_pytest import LENIENT, gate, repo, write  # noqa: F401

WORK = """
    import os, time
    def steady(): time.sleep(0.001)
    def changed(): time.sleep(0.02 if "SLOW" in os.environ else 0.001)
"""
HIDDEN = """
    import copy, os, pytest, work

    @pytest.fixture
    def timing(request):
        return request.getfixturevalue("benchmark")

    def test_lazy(timing):
        timing(work.changed)

    def test_stages(benchmark):
        stages = [work.steady, work.changed]
        for stage in stages[::-1] if "SLOW" in os.environ else stages:
            twin = copy.copy(benchmark)
            twin.name = stage.__name__
            twin(stage)
        benchmark(work.steady)

    def test_used_again(request):
        benchmark = request.getfixturevalue("benchmark")
        benchmark(work.steady)
        benchmark._mode = None
        benchmark.pedantic(work.changed, rounds=2)

    @pytest.mark.benchmark
    def test_kept_out_of_everyday_runs(benchmark):
        benchmark(work.changed)

    def test_plain(request):
        with open("plain_runs", "a") as file:
            file.write("x")
        raise AssertionError

    def test_that_cannot_reach_the_fixture(tmp_path):
        os.abort()
"""


def test_every_measurement_is_gated(repo):  # noqa: F811
    settings = "[pytest]\nfilterwarnings = error\naddopts = -m 'not benchmark and not gpu' -W error"
    write(repo, {"work.py": WORK, "test_speed.py": HIDDEN, "pytest.ini": settings})
    options = ["--head-env", "SLOW=1", "--threshold", "400", "--min-time", "0.01"]
    record, benchmarks = gate(repo, "test_speed.py", *options)
    assert {name: each["verdict"].replace("faster", "same") for name, each in benchmarks.items()} == {
        "test_lazy": "slower",
        "test_stages": "same",
        "test_stages [steady]": "same",
        "test_stages [changed]": "slower",
        "test_used_again": "same",
        "test_used_again [#2]": "slower",
        "test_kept_out_of_everyday_runs": "slower",
    }
    assert benchmarks["test_stages [changed]"]["grew"][0]["name"] == "work.changed"
    assert (record["exit_code"], record["skipped"], record["not_compared"]) == (1, {}, {})
    assert (repo / "plain_runs").read_text() == "xx"


LEFT_OUT = """
    import copy, os, pytest

    def test_timed(benchmark):
        benchmark(int)

    def test_renamed(request):
        twin = copy.copy(request.getfixturevalue("benchmark"))
        twin.name = str(os.getpid())
        twin(int)

    @pytest.mark.benchmark
    def test_marked():
        pass

    @pytest.mark.slow
    def test_by_mark(benchmark):
        benchmark(int)

    def test_by_hook(benchmark):
        benchmark(int)

    @pytest.mark.slow
    def test_unwanted(benchmark):
        benchmark(int)
"""
HOOK = """
    def pytest_collection_modifyitems(items):
        items[:] = [item for item in items if item.name != "test_by_hook"]
"""


def test_what_is_not_timed_is_named_and_is_no_pass(repo):  # noqa: F811
    settings = "[pytest]\naddopts = -m 'not slow'"
    write(repo, {"test_speed.py": LEFT_OUT, "conftest.py": HOOK, "pytest.ini": settings})
    record, benchmarks = gate(repo, "test_speed.py", "-k", "not unwanted", *LENIENT)
    assert (record["verdict"], record["exit_code"], list(benchmarks)) == ("inconclusive", 3, ["test_timed"])
    reasons = {name.split("::")[1]: why for name, why in record["not_compared"].items()}
    assert {name.split()[0] for name in reasons} == {
        "test_marked",
        "test_by_mark",
        "test_by_hook",
        "test_renamed",
    }
    assert "call `benchmark` in it" in reasons["test_marked"]
    assert "deselect" in reasons["test_by_mark"]

    record, _ = gate(repo, "test_speed.py::test_marked")
    assert (record["exit_code"], list(record["not_compared"])) == (3, ["test_speed.py::test_marked"])
