"""The examples and the default models, whole: trained under both frameworks to their targets and exported.

Each class makes one run, whose models share the workers that check and export. They are two classes so that
`--dist loadscope` can run them side by side. It starts the classes with the most tests first, so a test for
each cell also keeps these long runs from coming last.
"""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from stepmark.runner import run
from stepmark.runs.pool import capturing
from stepmark.runs.selection import exit_code
from stepmark.settings.options import Options
from stepmark.suite.loading.specs import load_specs

ROOT = Path(__file__).parents[2]
EXAMPLES = {path.stem: str(path) for path in sorted(ROOT.glob("examples/*.toml"))}
DEFAULT_MODELS = (ROOT / "suite/models/default.txt").read_text().split()
BACKENDS = ("pytorch", "mindspore")


@pytest.fixture(scope="class")
def options(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return Options(modes=("compiled",), devices=("cpu",), threads=1, out=out, inference=False, processes=1)


@pytest.fixture(scope="class")
def cells(request, options):
    with capturing() as capture:
        specs = load_specs(request.cls.sources, capture=capture)
    results = run(specs, options)
    return {(cell.model, cell.backend): cell for cell in results.cells}


class WholeRun:
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_meets_its_target(self, cells, model, backend):
        cell = cells[model, backend]
        assert cell.status == "ok", cell.reason
        assert cell.target_met, cell.metrics
        assert 0 < cell.seconds_to_target <= cell.train_seconds

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_holds_parity_and_is_exported(self, cells, options, model, backend):
        cell = cells[model, backend]
        assert cell.parity.status == "ok", cell.parity.reason
        assert cell.onnx.status == "ok", cell.onnx.reason
        assert exit_code([cell], options) == 0

    def test_starts_from_the_same_loss_under_both(self, cells, model):
        first, second = (cells[model, backend].first_losses[0] for backend in BACKENDS)
        assert first == pytest.approx(second, rel=1e-5)


class TestExamples(WholeRun):
    sources = tuple(EXAMPLES.values())

    @pytest.fixture(params=EXAMPLES)
    def model(self, request):
        return request.param


class TestDefaultModels(WholeRun):
    sources = ()  # as `stepmark run` with no spec

    @pytest.fixture(params=DEFAULT_MODELS)
    def model(self, request):
        return request.param

    @pytest.mark.parametrize("backend", BACKENDS)
    def test_linear_plane_recovers_its_coefficients(self, cells, options, backend):
        weights = load_file(options.out / cells["linear-plane", backend].weights)
        np.testing.assert_allclose(
            [*weights["layer1.weight"][0], *weights["layer1.bias"]], [2, -3.4, 4.2], atol=0.01
        )
