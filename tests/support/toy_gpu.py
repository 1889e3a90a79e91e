"""A plugin that adds the backend "card" to the bench, and hides any real GPU."""

import os
from pathlib import Path

import pytest

GPU_PLUGIN = Path(__file__).parent / "gpu_plugin"


@pytest.fixture
def gpu_bench(bench, monkeypatch):
    monkeypatch.syspath_prepend(GPU_PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(GPU_PLUGIN), prepend=os.pathsep)
    bench.set(CUDA_VISIBLE_DEVICES="")
    return bench
