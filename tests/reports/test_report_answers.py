"""What a report claims: intervals, rankings and the answers in words."""

import made_up
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import cell, results, trained

from stepmark.reports.analysis.answers import answers, troubles_of
from stepmark.reports.analysis.comparisons import rankings
from stepmark.reports.analysis.workloads import workloads_of
from stepmark.reports.render import model_tables, run_tables
from stepmark.suite.records.results import Check, Inference, Onnx, Parity, Round
from stepmark.suite.stats.ratios import stated_ratio


def grouped(*cells):
    return workloads_of(results(*cells))


def headlines(*cells):
    return [answer.headline for answer in answers(grouped(*cells))]


def verdicts(*cells):
    return [ranking.verdict for ranking in rankings(grouped(*cells))]


def of_ratios(ratios):
    return stated_ratio([([ratio], [1.0]) for ratio in ratios])


def column(table, name):
    return [str(entry) for entry in table[name]]


@pytest.mark.parametrize(
    ("rounds", "spread", "strays"), [(5, 0.03, 0), (5, 0.3, 0), (5, 0.03, 0.07), (9, 0.1, 0.07)]
)
def test_intervals_cover_the_true_ratio_when_processes_differ(rounds, spread, strays):
    random, shape = np.random.default_rng(rounds), (2, 1000, rounds)
    first, second = random.lognormal(0, spread, shape) * np.where(random.random(shape) < strays, 8, 1)
    covered = np.mean([ratio.low <= 1.5 <= ratio.high for ratio in map(of_ratios, 1.5 * first / second)])
    assert 0.93 <= covered <= 0.99


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.floats(1e-3, 1e3), min_size=5, max_size=20))
def test_swapping_the_sides_inverts_the_interval(ratios):
    found, swapped = of_ratios(ratios), of_ratios([1 / each for each in ratios]).inverse
    assert found.low <= found.ratio <= found.high
    assert (swapped.low, swapped.high) == pytest.approx((found.low, found.high))


def test_rounds_that_agree_give_no_interval_narrower_than_their_turns_scatter():
    found = stated_ratio([([2 * 1.1, 2 / 1.1] * 3, [1.0] * 6)] * 5)
    assert found.high / found.ratio == pytest.approx(1.1, abs=0.005)


def in_rounds(backend, steps):
    return cell(backend=backend, rounds=[Round(str(i), 1, [step] * 10) for i, step in enumerate(steps)])


def test_steady_blocks_do_not_make_a_difference_clear_that_processes_disagree_on():
    cells = in_rounds("alpha", [1.0] * 5), in_rounds("beta", [1.15, 0.9, 1.3, 1.0, 1.2])
    assert verdicts(*cells)[0].startswith("no clear difference")
    assert headlines(*cells)[1] == "No clear difference"


def test_the_file_lists_the_ratio_of_the_backends_in_each_mode():
    cells = [cell(mode=mode, step=step) for mode, step in (("eager", 6e-3), ("compiled", 5e-4))]
    cells += [cell(backend="beta", mode=mode) for mode in ("eager", "compiled")]
    eager, compiled = results(*cells).comparisons
    assert (eager.model, eager.mode, eager.device, eager.backends) == (
        "line",
        "eager",
        "cpu",
        ("alpha", "beta"),
    )
    assert (eager.ratio, compiled.ratio) == pytest.approx((6, 0.5))
    assert compiled.interval[0] < 0.5 < compiled.interval[1]


def test_cells_that_took_no_turns_get_no_ratio():
    cells = cell(rounds=[]), cell(backend="beta", step=1, rounds=[])
    assert verdicts(*cells) == ["not ranked (not measured: these cells did not take turns)"]
    assert results(*cells).comparisons == []


def test_seeds_resolve_a_small_difference_though_they_ran_on_unlike_machines():
    cells = [
        cell(backend=backend, step=step * (1 + seed), seed=seed, machine=f"m{seed}")
        for seed in range(4)
        for backend, step in (("alpha", 1e-3), ("beta", 1.04e-3))
    ]
    assert verdicts(*cells) == ["alpha is 1.04× as fast as beta (1.04 to 1.04)"]


def test_frameworks_are_ranked_on_the_mean_of_their_compiled_blocks():
    stalling = cell(step_seconds=[1e-3] * 190 + [61e-3] * 10)
    [verdict] = verdicts(stalling, cell(mode="eager", step=1e-6), cell(backend="beta"))
    assert verdict.startswith("beta is 4.00× as fast as alpha")
    assert headlines(cell(mode="eager"), cell(backend="beta", mode="eager", step=1))[1] == "Not ranked"


@pytest.mark.parametrize(
    "flaw",
    [
        {"parity": Parity("mismatch")},
        {"status": "failed"},
        {"status": "timeout"},
        {"status": "unsupported"},
        {"machine": "m2"},
        {"spec_hash": "another"},
        {"device": "gpu"},
        {"seed": 1},
        {"rounds": []},
        {"step_seconds": []},
        {"step_seconds": [0.0]},
        {"step_seconds": [float("nan")]},
    ],
    ids=str,
)
def test_a_flawed_or_unlike_cell_is_never_ranked(flaw):
    cells = cell(step=1), cell(backend="beta", **flaw)
    assert headlines(*cells)[1] == "Not ranked"
    assert "×" not in "".join(verdicts(*cells))


def test_one_seeds_mismatch_keeps_the_others_from_being_ranked():
    cells = cell(step=1), cell(backend="beta"), cell(backend="beta", seed=1, parity=Parity("mismatch"))
    assert verdicts(*cells) == ["not ranked (beta compiled: parity mismatch)"]


def test_a_winner_must_be_clearly_ahead_of_every_other():
    assert headlines(cell(), cell(backend="beta"), cell(backend="gamma", step=1))[1] == "No clear difference"
    assert headlines(cell(), cell(backend="beta", step=1), cell(backend="gamma", step=1))[1] == "alpha"
    split = cell(), cell(backend="beta", step=1), cell("other", step=1), cell("other", "beta")
    assert headlines(*split)[1] == "It depends on the model"


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (trained(backend="beta"), ["Yes", "Yes", "Yes"]),
        (trained(backend="beta", parity=Parity()), ["Partly checked", "Yes", "Yes"]),
        (trained(backend="beta", parity=Parity("mismatch")), ["No", "Yes", "Yes"]),
        (trained(backend="beta", mse=1), ["Yes", "No", "Yes"]),
        (trained(backend="beta", onnx=Onnx("mismatch")), ["Yes", "Yes", "No"]),
        (trained("other", "beta"), ["Not compared", "Yes", "Yes"]),
        (cell(backend="beta", status="failed"), ["Only alpha ran", "Partly", "Partly"]),
        (cell(backend="beta", status="unsupported"), ["Only alpha ran", "Yes", "Yes"]),
    ],
)
def test_answers_claim_no_more_than_was_shown(second, expected):
    agreement, _, targets, exports = headlines(trained(), second)
    assert [agreement, targets, exports] == expected


def test_a_framework_that_only_crashed_has_not_agreed():
    crashed = cell(backend="gamma", status="failed")
    assert headlines(cell(), cell(backend="beta"), crashed)[0] != "Yes"


def test_unchecked_parity_is_not_agreement_and_is_said_beside_the_speed():
    cells = cell(parity=Parity()), cell(backend="beta", step=1, parity=Parity())
    assert headlines(*cells)[0] == "Not checked"
    assert "parity unchecked" in verdicts(*cells)[0]


def test_every_trouble_is_found_and_the_grave_ones_come_first():
    kinds = [trouble.kind for trouble in troubles_of(workloads_of(made_up.troubled()))]
    grave = ["parity mismatch", "target missed", "export failed", "timeout", "failed"]
    assert kinds == [*grave, "unsupported", "parity unchecked"]


@pytest.mark.parametrize(
    ("step", "start", "expected"),
    [
        (1e-3, 4.5, ["", "after about 2,000 steps"]),
        (1e-3, 0.1, ["", "at once"]),
        (9e-3, 4.5, ["", "never"]),
        (3e-3, 4.5, []),
    ],
)
def test_when_compiling_pays_off(step, start, expected):
    [workload] = grouped(
        cell(mode="eager", step=3e-3, compile_seconds=0.5), cell(step=step, compile_seconds=start)
    )
    assert list(map(str, model_tables.speed(workload).get("Compiling pays off", []))) == expected


def test_the_worst_residual_is_named():
    workloads = grouped(trained(mse=1, residuals={"the equation": 1e-8, "condition 1 at x = 0": 0.5}))
    assert troubles_of(workloads)[0].reason.endswith("The worst residual is that of condition 1 at x = 0")
    assert column(model_tables.training(workloads[0]), "Worst residual") == ["condition 1 at x = 0"]


def test_seeds_give_a_range_and_say_how_many_reached_the_target():
    [workload] = grouped(*(trained(seed=seed, mse=mse) for seed, mse in enumerate([0.02, 0.08, 0.2])))
    table = model_tables.training(workload)
    assert column(table, "mse") == ["0.1000 (0.02000 to 0.2000)"]
    assert column(table, "Target") == ["2 of 3"]
    assert "2 of 3 seeds" in column(table, "Time to target")[0]


@pytest.mark.parametrize(("machine", "shown"), [("m1", "10.0×"), ("m2", "not compared (not measured")])
def test_the_gpu_is_set_beside_the_cpu_where_they_took_turns(machine, shown):
    on_gpu = cell(step=1e-4, device="gpu", device_name="Card X", machine=machine)
    table = run_tables.devices(grouped(cell(), on_gpu))
    [speedup] = column(table, "Speed-up (95% interval)")
    assert speedup.startswith(shown)
    assert column(table, "Device") == ["Card X"]


@pytest.mark.parametrize(
    ("provider", "shown"), [("CUDAExecutionProvider", "ok"), ("CPUExecutionProvider", "ok on CPU")]
)
def test_a_gpu_row_says_when_its_file_was_verified_on_the_cpu(provider, shown):
    on_gpu = trained(device="gpu")
    on_gpu.onnx = Onnx("ok", provider=provider)
    (entry,) = run_tables.overview(workloads_of(results(on_gpu)))["ONNX"]
    assert entry.text == shown


def test_inference_names_the_provider_and_claims_no_percentile_from_few_calls():
    timings = [
        Inference("onnxruntime", "CPUExecutionProvider", 1, [1e-3] * 197 + [2e-3, 5e-3, 196e-3]),
        Inference("onnxruntime", "CPUExecutionProvider", 8, [1e-3, 1e-3, 4e-3]),
    ]
    table = model_tables.inference(grouped(trained(device="gpu", inference=timings))[0])
    assert column(table, "Ran on") == ["CPUExecutionProvider"]
    assert column(table, "Batch 1") == ["1.00 ms (p99 2.00 ms · 500 rows/s)"]
    assert column(table, "Batch 8") == ["1.00 ms (slowest of 3: 4.00 ms · 4.00k rows/s)"]


def test_inference_pools_only_calls_of_one_form_and_thread_count():
    timings = [
        Inference("alpha", "cpu", 1, [1e-3], "op by op", 1),
        Inference("alpha", "cpu", 1, [2e-3], "op by op", 2),
        Inference("alpha", "cpu", 1, [3e-3]),
    ]
    table = model_tables.inference(grouped(trained(inference=timings))[0])
    assert column(table, "Form") == ["op by op", "op by op", "not recorded"]
    assert column(table, "Threads") == ["1", "2", "not recorded"]


def test_a_layer_shows_its_failed_check_rather_than_its_largest_error():
    checks = [Check("output", "3", "", 1e-3, 1e-2), Check("gradient", "3", "", 1e-4, 1e-5)]
    _, table = model_tables.layers(grouped(cell(parity=Parity("mismatch", checks=checks)))[0])
    assert column(table, "alpha compiled") == ["", "", "1.0e-4 (gradient, over 1.0e-5)"]
