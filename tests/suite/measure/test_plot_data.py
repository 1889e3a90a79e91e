import json
from base64 import b64decode
from dataclasses import replace

import made_up
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepmark.reports.analysis.workloads import workloads_of
from stepmark.reports.render.charts import Palette
from stepmark.reports.render.learnt import learnt
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec
from stepmark.suite.measure.plot_data import picture
from stepmark.suite.spec.sources import Samples

TRAIN = [{"optimizer": "adam", "steps": 1}]


def regression(formula, sizes=(2, 1), **data):
    inputs = {"a": {"uniform": [-3, 5]}, "b": {"uniform": [100, 200]}}
    model = {"mlp": list(sizes)} | ({"activation": "tanh"} if len(sizes) > 2 else {})
    tables = {"inputs": inputs, "outputs": {"y": formula}, "samples": 50, **data}
    return draw(build_spec("made", {"loss": "mse", "model": model, "data": tables, "train": TRAIN}), 0)


def equation(variables, exact=None, reference=None):
    table = {
        "domain": {name: [0, 2] for name in variables},
        "unknowns": ["u"],
        "residuals": ["u_x"],
        "points": 20,
        "conditions": [{"at": {"x": 0}, "residual": "u"} | ({"points": 5} if len(variables) > 1 else {})],
    } | ({"exact": {"u": exact}} if exact else {})
    model = {"mlp": [len(variables), 3, 1], "activation": "tanh"}
    problem = draw(build_spec("made", {"model": model, "equation": table, "train": TRAIN}), 0)
    return replace(problem, spec=replace(problem.spec, data=replace(problem.spec.data, reference=reference)))


def first_column(rows):
    assert rows.dtype == np.float32
    return rows[:, :1]


def stored(problem, predict=first_column, weights=None):
    """The picture as results.json gives it back, having checked that it is small and can be drawn."""
    text = json.dumps(picture(problem, predict, weights or problem.weights), allow_nan=False)
    assert len(text) < 120_000
    [benchmark] = workloads_of(made_up.results(made_up.trained(picture=json.loads(text))))
    drawn = learnt(benchmark, Palette(["alpha"]))
    assert drawn.charts or drawn.classes, drawn.note
    return json.loads(text)


def test_a_line_is_drawn_over_its_data_and_the_noise_mean_joins_the_true_bias():
    weights = {"layer1.weight": np.array([[1.9]]), "layer1.bias": np.array([0.6])}
    found = stored(draw(load_spec("linear-line"), 0), lambda x: 1.9 * x + 0.6, weights)
    assert found["kind"] == "curve"
    assert found["outputs"][0]["predicted"] == pytest.approx(1.9 * np.array(found["curve_x"]) + 0.6, abs=1e-5)
    assert [(w["input"], w["learnt"], w["true"]) for w in found["weights"]] == [
        ("x", 1.9, 2),
        (None, 0.6, 0.7),
    ]


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.tuples(*[st.integers(-9, 9)] * 3), st.booleans())
def test_weights_are_in_the_users_units(coefficients, standardize):
    problem = regression("({}) * a + ({}) * b + ({})".format(*coefficients), standardize=standardize)
    rows = problem.training_rows()
    fitted = np.linalg.lstsq(np.column_stack([rows.x, np.ones(len(rows.x))]), rows.y, rcond=None)[0].T
    weights = {"layer1.weight": fitted[:, :2], "layer1.bias": fitted[:, 2]}
    found = picture(problem, first_column, weights)["weights"]
    assert [weight["true"] for weight in found] == list(coefficients)
    assert [weight["learnt"] for weight in found] == pytest.approx(coefficients, abs=5e-3)


@pytest.mark.parametrize("formula", ["a * b", "abs(a)", "b + 1e-4 * a**2"])
def test_a_formula_that_is_not_affine_has_no_true_weights(formula):
    assert [weight["true"] for weight in stored(regression(formula))["weights"]] == [None] * 3


def test_a_deeper_network_shows_predicted_against_true_and_no_weights():
    found = stored(regression("a", sizes=(2, 4, 1)))
    assert found["kind"] == "scatter"
    assert "weights" not in found
    assert found["outputs"][0]["predicted"] == found["outputs"][0]["true"]


def test_images_and_confusion_come_from_the_test_set():
    problem = draw(load_spec("cnn"), 0)

    def always_class_three(rows):
        assert rows.shape[1:] == (3, 32, 32)
        return np.eye(10)[[3] * len(rows)]

    found = stored(problem, always_class_three)
    confusion, names = np.array(found["confusion"]), problem.spec.data.output_names
    assert confusion[:, 3].tolist() == np.bincount(problem.test.y).tolist()
    assert confusion.sum() == len(problem.test.y)
    assert [(i["true"], i["predicted"]) for i in found["images"]] == [
        (names[y], names[3]) for y in problem.test.y[:10]
    ]
    assert b64decode(found["images"][9]["pixels"]) == problem.test.x[9].tobytes()


def test_a_table_with_many_classes_has_a_matrix_of_the_commonest_and_no_images():
    problem = draw(load_spec("mlp-fashion"), 0)
    layers = problem.spec.network.layers
    network = replace(problem.spec.network, layers=(*layers[:-1], replace(layers[-1], out=30)))
    labels = np.r_[0:30, 10:30]
    problem = replace(
        problem, spec=replace(problem.spec, network=network), test=Samples(np.eye(30)[labels], labels)
    )
    found = stored(problem, lambda rows: rows)
    assert (found["images"], found["class_count"]) == ([], 30)
    assert found["classes"] == [str(label) for label in range(10, 30)]
    assert found["confusion"] == (2 * np.eye(20)).tolist()


def test_the_error_is_learnt_minus_true_and_null_where_the_solution_is_singular():
    found = stored(equation("x", exact="1 / x"))
    x, [output] = np.array(found["x"][1:]), found["outputs"]
    assert output["error"][0] is None
    assert output["error"][1:] == pytest.approx(x - 1 / x, rel=1e-2)


def test_more_variables_are_sliced_in_the_middle():
    found = stored(equation("xyz", exact="x - y * z"))
    assert (found["variables"], found["slice"]) == (["x", "y"], {"z": [1, 1]})
    errors = np.reshape(found["outputs"][0]["error"], (len(found["x"]), len(found["y"])))
    assert errors == pytest.approx(np.tile(found["y"], (len(found["x"]), 1)), abs=1e-2)


def test_without_a_known_solution_there_is_no_error():
    assert set(stored(equation("xy"))["outputs"][0]) == {"name", "predicted"}


def test_a_reference_grid_is_thinned_but_its_largest_error_is_from_every_point():
    points = np.random.default_rng(0).permutation(np.mgrid[0:2:201j, 0:2:11j].reshape(2, -1).T)
    true = points[:, :1] - 5 * np.isclose(points[:, :1], 0.01)
    found = stored(equation("xy", reference=Samples(points, true)))
    [output] = found["outputs"]
    assert (len(found["x"]), len(found["y"])) == (64, 11)
    assert output["predicted"] == pytest.approx(np.repeat(found["x"], 11))
    assert max(output["error"]) < 1e-6
    assert output["largest_error"] == pytest.approx(5)


@pytest.mark.parametrize("variables", ["x", "xy", "xyz"])
def test_scattered_reference_points_are_used_as_they_are(variables):
    points = np.random.default_rng(0).uniform(0, 2, (3000, len(variables)))
    found = stored(equation(variables, reference=Samples(points, points[:, :1] - 1)))
    assert not found.get("grid")
    assert found["outputs"][0]["predicted"] == pytest.approx(found["x"], rel=1e-4)
    assert set(found["outputs"][0]["error"]) == {1}
    assert all(0.8 < low < high < 1.2 for low, high in found["slice"].values())
