"""The examples, whole: trained under both frameworks to their targets, checked and exported."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from stepmark.runner import run
from stepmark.runs.selection import exit_code
from stepmark.settings.options import Options
from stepmark.suite.loading.specs import load_spec

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.toml"))


def compiled_run(source, out):
    options = Options(modes=("compiled",), devices=("cpu",), threads=1, out=out, inference=False, processes=1)
    cells = run([load_spec(source)], options).cells
    for cell in cells:
        assert cell.status == "ok", cell.reason
        assert cell.parity.status == "ok", cell.parity.reason
        assert cell.target_met, cell.metrics
        assert cell.onnx.status == "ok", cell.onnx.reason
    assert [cell.backend for cell in cells] == ["pytorch", "mindspore"] and exit_code(cells, options) == 0
    return cells


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_meets_its_target(path, tmp_path):
    first, second = compiled_run(path, tmp_path)
    assert first.first_losses[0] == pytest.approx(second.first_losses[0], rel=1e-5)
    assert 0 < first.seconds_to_target <= first.train_seconds


def test_linear_plane_recovers_its_coefficients(tmp_path):
    for cell in compiled_run("linear-plane", tmp_path):
        weights = load_file(tmp_path / cell.weights)
        np.testing.assert_allclose(
            [*weights["layer1.weight"][0], *weights["layer1.bias"]], [2, -3.4, 4.2], atol=0.01
        )
