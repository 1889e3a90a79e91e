"""The gate's rules, on recorded and simulated samples."""

import json
from dataclasses import replace
from pathlib import Path

import made_up
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import cell, results, trained
from scipy.stats import ttest_1samp

from stepmark.gate import calibration
from stepmark.gate.pairs.sampler import affordable_pairs
from stepmark.gate.pairs.thresholds import Thresholds
from stepmark.gate.pairs.turns import goes_on
from stepmark.gate.specs.baseline import judge_against
from stepmark.gate.specs.checks import add_checks
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Onnx, Parity
from stepmark.suite.stats.ratios import Estimate
from stepmark.suite.stats.verdicts import (
    Pair,
    estimate,
    least_pairs,
    out_of_reach,
    replay,
    share_of_risk,
    simulate,
    time_verdict,
)
from stepmark.suite.storage.gate_results import Benchmark, Finding, Gate

CAMPAIGN = Path(__file__).parents[2] / "benchmarks" / "recorded" / "gate_python.jsonl"


@pytest.mark.parametrize(
    ("ratio", "low", "high", "verdict"),
    [
        (1.02, 1.001, 1.04, "slower"),
        (1.016, 1.01, 1.02, "slower"),
        (1.01, 1.005, 1.015, "same"),
        (1.01, 1.005, 1.03, "inconclusive"),
        (1.5, 1.0, 2.0, "inconclusive"),
        (0.99, 0.98, 0.999, "faster"),
        (0.9, 0.8, 1.0, "same"),
    ],
)
def test_the_rule(ratio, low, high, verdict):
    assert time_verdict(Estimate(ratio, low, high), 0.03) == verdict


def test_the_interval_against_scipy():
    # The first look of four benchmarks is at five pairs, and spends a sixth of 1%.
    logs = [0.08, 0.09, 0.1, 0.11, 0.12]
    low = ttest_1samp(logs, 0, alternative="greater").confidence_interval(1 - 0.01 / 6 / 4).low
    high = ttest_1samp(logs, 0, alternative="less").confidence_interval(1 - 0.01 / 6).high
    found = estimate(np.exp(logs), benchmarks=4)
    assert np.log([found.low, found.ratio, found.high]) == pytest.approx([low, 0.1, high])


def test_one_stray_process_does_not_put_a_verdict_out_of_reach():
    assert replay([1.3, *[1.03] * 11], 4, 0.03) == ("slower", 9)


@pytest.mark.parametrize("benchmarks", [1, 4, 100])
def test_all_looks_together_spend_the_risk_once(benchmarks):
    assert (
        0.999 < sum(share_of_risk(pairs, benchmarks) for pairs in range(least_pairs(benchmarks), 10_000)) < 1
    )


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(1e-9, 1e9), min_size=9, max_size=40), st.integers(1, 1000))
def test_an_estimate_is_finite_ordered_and_symmetric(ratios, benchmarks):
    found, swapped = estimate(ratios, benchmarks), estimate([1 / each for each in ratios], benchmarks)
    assert 0 <= found.low < found.ratio < found.high < np.inf
    assert found.ratio * swapped.ratio == pytest.approx(1)


def test_stalls_count_and_a_neighbour_does_not():
    stalls = [2.0 if turn % 20 == 0 else 1.0 for turn in range(40)]
    assert Pair(1, [1.0] * 40, stalls, [0.0] * 40).ratio == pytest.approx(1.05)
    assert Pair(1, [1.0] * 40, stalls, [0.5 * (each > 1) for each in stalls]).ratio == 1
    assert Pair(1, [1.0] * 40, [1.0] * 12 + [3.0] * 28, [0.0] * 12 + [0.5] * 28).ratio == 1
    assert Pair(1, [1.0] * 40, [2.0] * 40, [0.5] * 40).ratio == 2


@pytest.mark.parametrize("condition", ["quiet", "bursty"])
def test_error_rates_on_recorded_pairs(condition):
    trials = map(json.loads, CAMPAIGN.read_text().splitlines())
    unplanted = [each["ratios"] for each in trials if each["condition"] == condition and not each["planted"]]
    recorded = [[ratio for run in unplanted for ratio in run[name]] for name in unplanted[0]]

    def suite(slowdown, runs):
        common = {"benchmarks": 4, "threshold": 0.03, "pairs": 25, "random": np.random.default_rng(0)}
        return np.array([simulate(own, slowdown=slowdown, runs=runs, **common) for own in recorded])

    identical = suite(0, 1000)
    assert (identical == "slower").any(axis=0).mean() <= 0.01
    assert (identical == "inconclusive").any(axis=0).mean() <= 0.1
    assert ((suite(0.03, 300) == "slower").mean(axis=1) >= 0.9).all()


@pytest.mark.parametrize("noise", ["normal", "heavy tails", "two speeds"])
def test_a_large_noisy_suite_does_not_cry_wolf(noise):
    random, shape = np.random.default_rng(0), (500, 10, 12)
    logs = {
        "normal": random.normal(0, 0.05, shape),
        "heavy tails": 0.02 * random.standard_t(2, shape),
        "two speeds": 0.04 * np.subtract(*random.integers(0, 2, (2, *shape)))
        + random.normal(0, 0.002, shape),
    }[noise]
    alarms = sum(any(replay(own, 10, 0.03)[0] == "slower" for own in run) for run in np.exp(logs))
    assert alarms <= 9  # of 500 runs: a rate of 1% gives more in 3% of such tests


def test_the_budget_grows_with_the_step_time():
    assert [affordable_pairs(None, seconds) for seconds in (1, 600)] == [50, 30]
    assert [affordable_pairs(20, seconds) for seconds in (1, 600)] == [20, 0]


@pytest.mark.parametrize(
    ("ratios", "budget", "given_up"),
    [
        ([0.8, 1.25] * 6, 30, True),
        ([0.8, 1.25] * 5, 30, False),
        ([0.8, 1.25] * 6, 10**9, False),
        ([0.97, 1.03] * 6, 30, False),
        ([1.1, 1.7] * 6, 30, False),
    ],
)
def test_a_run_gives_up_only_where_no_verdict_is_in_reach(ratios, budget, given_up):
    assert out_of_reach(ratios, 4, 0.03, budget) == given_up


@pytest.mark.parametrize(
    ("ratios", "spent", "expected"),
    [
        ([0, 0, 0], 0.05, True),
        ([0, 0, 0], 0.15, False),
        ([0, 0.02, 0], 0.15, True),
        ([0, 0.02, 0], 0.5, False),
        ([0, 0.15, 0], 0.5, True),
        ([0, 0.15, 0], 1.5, False),
        ([0, 0.15, 0] * 3, 0.5, False),
        ([0.15], 0.5, False),
    ],
)
def test_a_restless_pair_is_timed_for_longer(ratios, spent, expected):
    assert goes_on(ratios, spent, 0.1, 0.4) == expected


def test_calibration_finds_a_noisy_machine_coarser():
    def recorded(scatter):
        ratios = np.exp(np.random.default_rng(0).normal(0, scatter, 24))
        return Benchmark(str(scatter), pairs=[Pair(1, [1.0], [ratio], [0.0]) for ratio in ratios])

    found = calibration.calibrate([recorded(0.005), recorded(0.08)], pairs=8)
    calm, noisy = (each.smallest_percent for each in found.benchmarks)
    assert calm <= 2 < 10 <= noisy
    assert (found.real_runs, found.real_false_alarms) == (3, 0)
    assert found.simulated_without_verdict > 0.9


@pytest.mark.parametrize(
    ("verdicts", "overall", "code"),
    [
        (["same", "faster", "new"], "pass", 0),
        (["same", "inconclusive"], "inconclusive", 3),
        (["slower", "inconclusive"], "regression", 1),
        (["same", "missing"], "regression", 1),
        (["slower", "failed"], "error", 4),
        (["new"], "inconclusive", 3),
    ],
)
def test_the_overall_verdict(verdicts, overall, code):
    gate = Gate(benchmarks=[Benchmark("b", verdict) for verdict in verdicts])
    gate.conclude()
    assert (gate.verdict, gate.exit_code) == (overall, code)


def test_thresholds_match_whole_parts_of_a_name():
    table = {"cnn": 10, "cnn/*/eager": 20, "test_a[1]": 30, "test_b": 40}
    thresholds = Thresholds.parse(3, ["mindspore=50", "test_c[n=2]=60"], table)
    expected = {
        "cnn/pytorch/compiled/cpu": 10,
        "cnn/pytorch/eager/cpu": 20,
        "cnn/mindspore/eager/cpu": 50,
        "cnn-cifar10/pytorch/eager/cpu": 3,
        "t.py::test_a[1]": 30,
        "t.py::test_a1": 3,
        "t.py::test_b[2]": 40,
        "t.py::test_c[n=2]": 60,
    }
    assert {name: thresholds.benchmark(name).threshold_percent for name in expected} == expected
    with pytest.raises(InputError, match="'mindspore': no such benchmark"):
        thresholds.check_used(["t.py::test_c[n=2]"])
    with pytest.raises(InputError, match=r"thresholds\] cnn: 'much' is not a percentage"):
        Thresholds.parse(3, [], {"cnn": "much"})


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, None),
        ({"peak_memory_bytes": 310e6, "mse": 0.03}, None),
        ({"peak_memory_bytes": 400e6}, "memory"),
        ({"mse": 0.09}, "accuracy"),
        ({"mse": 0.03, "target_met": None}, "accuracy"),
        ({"target_met": False}, "accuracy"),
        ({"status": "failed", "diverged_at_step": 7}, "accuracy"),
        ({"parity": Parity("mismatch", "layer 1")}, "parity"),
        ({"parity": Parity("unchecked", "torch is not installed", cause="not_installed")}, "parity"),
        ({"onnx": Onnx("failed")}, "export"),
    ],
)
def test_checks_beside_time(changes, failed):
    benchmark = Benchmark("line", "same")
    base, head = trained(peak_memory_bytes=300e6), trained(**{"peak_memory_bytes": 300e6} | changes)
    add_checks(benchmark, [base], [head])
    assert {check.subject for check in benchmark.checks if not check.passed} == (
        {failed} if failed else set()
    )
    assert benchmark.exit_code == bool(failed)


@pytest.mark.parametrize(
    "broken",
    [{"parity": Parity("unchecked", "SIGSEGV", cause="broke")}, {"onnx": Onnx("failed", cause="broke")}],
)
def test_a_check_that_broke_on_the_head_is_an_error(broken):
    benchmark = Benchmark("line", "same")
    add_checks(benchmark, [], [trained(**broken)])
    assert benchmark.exit_code == 4


def test_a_residual_is_not_compared_with_one_that_left_the_conditions_out():
    benchmark = Benchmark("rod", "same")
    head = trained(metrics={"residual": 1e-3}, residuals={"equation": 1e-3})
    add_checks(benchmark, [trained(metrics={"residual": 1e-8})], [head])
    assert benchmark.exit_code == 0


def against(stored, fresh, threshold=100):
    gate = Gate()
    judge_against(gate, stored, fresh, Thresholds(threshold, {}, {}), lambda cell: True)
    gate.conclude()
    return gate


@pytest.mark.parametrize(
    ("head", "threshold", "verdict"),
    [
        (trained(), 100, "same"),
        (trained(step=1.4e-3), 3, "inconclusive"),
        (trained(), 3, "inconclusive"),
        (trained(step=1.1e-3), 3, "inconclusive"),
        (trained(step=2e-3, versions={"alpha": "2"}), 3, "slower"),
        (trained(step=2e-3, spec_hash="other"), 30, "inconclusive"),
        (trained(step=2e-3, threads=2), 30, "inconclusive"),
        (trained(step=2e-3, stock=True), 30, "inconclusive"),
        (cell(status="timeout", step_seconds=[]), 30, "failed"),
        (cell(status="unsupported", reason="no compiler"), 30, "missing"),
    ],
)
def test_against_a_baseline(head, threshold, verdict):
    gate = against(results(trained(versions={"alpha": "1"})), results(head), threshold)
    assert [benchmark.verdict for benchmark in gate.benchmarks] == [verdict]
    assert gate.benchmarks[0].redefined == (head.spec_hash == "other")
    assert ("alpha" in [each.subject for each in gate.differences]) == bool(head.versions)


def test_another_processor_is_judged_on_accuracy_alone():
    stored = results(trained(), machines={"m1": replace(made_up.MACHINE, processor="Another CPU")})
    assert against(stored, results(trained(step=9.0))).exit_code == 3
    worse = against(stored, results(trained(mse=0.09)))
    assert worse.exit_code == 1
    assert Finding("accuracy", False, "mse 0.0100 → 0.0900") in worse.benchmarks[0].checks
