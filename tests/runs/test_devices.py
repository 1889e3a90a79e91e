"""Which devices a run covers, and each refusal. The backend "card" has a GPU, and "toy" has none."""

from pathlib import Path

import pytest
from toy_runs import cells_in

from stepmark.runs import selection
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError

pytest_plugins = ["toy_runs", "toy_gpu"]


def devices(monkeypatch, backend, named, driver):
    monkeypatch.setattr(selection, "has_gpu_driver", lambda: driver)
    with WorkerPool(Options([backend], ["eager"], named)) as pool:
        return [slot.device for slot in selection.slots(pool)]


@pytest.mark.parametrize(
    ("named", "driver", "backend", "chosen"),
    [
        ([], True, "card", ["cpu", "gpu"]),
        ([], True, "toy", ["cpu"]),
        ([], False, "card", ["cpu"]),
        (["cpu"], True, "card", ["cpu"]),
        (["gpu"], True, "card", ["gpu"]),
        # A GPU that is asked for by name is tried, whoever made its driver.
        (["gpu", "cpu"], False, "card", ["cpu", "gpu"]),
    ],
)
def test_a_run_covers_the_devices_that_work(gpu_bench, monkeypatch, named, driver, backend, chosen):
    assert devices(monkeypatch, backend, named, driver) == chosen


@pytest.mark.parametrize("driver", [False, True])
@pytest.mark.parametrize("named", [["gpu"], ["cpu", "gpu"]])
def test_the_cpu_never_stands_in_for_a_gpu_that_was_named(gpu_bench, monkeypatch, named, driver):
    with pytest.raises(InputError, match=r"--device gpu: no usable GPU\. toy: the toy has no GPU"):
        devices(monkeypatch, "toy", named, driver)


def test_an_unknown_device_is_refused_with_the_known_ones(gpu_bench):
    code, printed = gpu_bench.stepmark("run", "line.toml", "--device", "cuda")
    assert code == 2 and "unknown device 'cuda'" in printed and "gpu" in printed
    assert not Path("results").exists()


@pytest.mark.parametrize(("named", "expected"), [((), 0), (("--backend", "toy,card"), 2)])
def test_a_backend_without_the_gpu_is_unsupported_and_the_others_go_on(gpu_bench, named, expected):
    flags = ("--device", "gpu", "--mode", "eager", "--no-inference", "--processes=1", "--out", "out")
    code, printed = gpu_bench.stepmark("run", "line.toml", *flags, *named)
    cells = {cell.backend: cell for cell in cells_in("out")}
    assert code == expected, printed
    assert {cell.device for cell in cells.values()} == {"gpu"}
    assert (cells["toy"].status, cells["toy"].reason) == ("unsupported", "the toy has no GPU")
    assert cells["card"].target_met and cells["card"].device_name == "Toy card"


@pytest.mark.parametrize(("backend", "package"), [("pytorch", "torch"), ("mindspore", "MindSpore")])
def test_each_framework_says_why_it_has_no_gpu(backend, package):
    options = Options([backend], devices=["gpu"], environment={"CUDA_VISIBLE_DEVICES": ""})
    with WorkerPool(options) as pool, pytest.raises(InputError, match=f"{backend}: {package} .*CUDA"):
        selection.slots(pool)
