from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import qmc

from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec
from stepmark.suite.records.machine import cpu_quota
from stepmark.suite.spec.sources import Samples
from stepmark.suite.training.schedules import Schedule

EXAMPLES = Path(__file__).parents[3] / "examples"


def formula_spec(model=None, samples=10, **stage):
    tables = {
        "loss": "mse",
        "model": model or {"mlp": [1, 1]},
        "train": [{"optimizer": "sgd", "steps": 9} | stage],
    }
    return build_spec(
        "test", tables | {"data": {"inputs": {"a": [0, 1]}, "outputs": {"y": "a"}, "samples": samples}}
    )


@pytest.mark.parametrize(
    ("init", "deviation", "bound"),
    [
        ("default", (3 * 400) ** -0.5, 400**-0.5),
        ("xavier_uniform", (2 / 600) ** 0.5, (6 / 600) ** 0.5),
        ("xavier_normal", (2 / 600) ** 0.5, None),
        ("xavier_truncated_normal", 0.8796 * (2 / 600) ** 0.5, 2 * (2 / 600) ** 0.5),
        ("kaiming_normal", (2 / 400) ** 0.5, None),
        ("kaiming_uniform", (2 / 400) ** 0.5, (6 / 400) ** 0.5),
        ("lecun_normal", 400**-0.5, None),
        ({"normal": 0.3}, 0.3, None),
        ({"uniform": [-3, 3]}, 3**0.5, 3),
        ({"constant": 2}, 0, 2),
        ("zeros", 0, 0),
    ],
)
def test_initialiser(init, deviation, bound):
    weights = draw(formula_spec({"mlp": [1, 400, 200, 1], "activation": "tanh", "init": init}), 0).weights
    assert weights["layer3.weight"].std() == pytest.approx(deviation, rel=0.02)
    if bound is not None:
        assert np.abs(weights["layer3.weight"]).max() == pytest.approx(bound, rel=0.01)
    assert np.abs(weights["layer3.bias"]).max() == pytest.approx(bound if init == "default" else 0, rel=0.05)


def test_test_rows_reach_neither_training_nor_scaling():
    spec = load_spec(EXAMPLES / "table.toml")
    problem = draw(spec, 3)
    held_out = (spec.data.train.x[:, None] == problem.test.x).all(2).any(1)
    assert held_out.sum() == 60 and len(problem.train.x) == 240
    poisoned = Samples(
        *(np.where(held_out[:, None], 1e9, part) for part in (spec.data.train.x, spec.data.train.y))
    )
    again = draw(replace(spec, data=replace(spec.data, train=poisoned)), 3)
    np.testing.assert_array_equal(again.training_rows().x, problem.training_rows().x)
    np.testing.assert_array_equal(again.training_rows().y, problem.training_rows().y)
    np.testing.assert_allclose(problem.training_rows().x.std(0), 1, atol=1e-5)


def test_points_are_low_discrepancy_and_conditions_lie_on_their_faces():
    problem = draw(load_spec(EXAMPLES / "heat.toml"), 0)
    inner, start, left, right = (problem.train.x[rows] for _, rows in problem.spec.equation.spans)
    assert qmc.discrepancy(inner) < qmc.discrepancy(np.random.default_rng(0).random(inner.shape)) / 10
    assert (set(start[:, 1]), set(left[:, 0]), set(right[:, 0]), len(set(right[:, 1]))) == ({0}, {0}, {1}, 50)


def test_periodic_faces_get_the_same_points():
    condition = {"periodic": "x", "residual": "u", "points": 9}
    spec = load_spec(EXAMPLES / "heat.toml", variant={"equation.conditions": [condition]})
    low, high = np.split(draw(spec, 0).train.x[500:], 2)
    np.testing.assert_array_equal(low + np.array([1, 0]), high)


@settings(max_examples=40)
@given(st.integers(2, 40), st.integers(1, 39), st.integers(0, 50), st.integers(1, 60))
def test_plans_visit_every_row_once_an_epoch_however_they_are_cut(rows, batch, start, count):
    batch = min(batch, rows - 1)
    schedule = Schedule(draw(formula_spec(samples=rows, batch=batch), 0), 0)
    planned = [step.tolist() for plan in schedule.plans(start, count) for step in plan.rows]
    assert planned == [schedule.rows(step).tolist() for step in range(start, start + count)]
    epoch = [row for step in range(schedule.per_epoch) for row in schedule.rows(schedule.per_epoch + step)]
    assert sorted(epoch) == list(range(rows))
    timed = [len(step) for plan in schedule.plans(start, count, full_only=True) for step in plan.rows]
    assert timed == [batch] * count


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000"}, float("inf")),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_a_containers_cpu_limit(tmp_path, files, cores):
    for name, text in (files | {"membership": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores
