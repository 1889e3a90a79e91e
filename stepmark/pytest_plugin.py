"""Specs as pytest-benchmark tests. Every pytest run loads this module, so it imports nothing else of ours."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("stepmark")
    group.addoption(
        "--stepmark", action="append", metavar="SPEC", help="Benchmark this spec's training step."
    )
    for kind in ("backend", "mode", "device"):
        group.addoption(f"--stepmark-{kind}", metavar="NAMES", help=f"As `stepmark gate --{kind}`.")
    group.addoption("--stepmark-threads", type=int, metavar="N", help="As `stepmark gate --threads`.")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("stepmark"):
        from stepmark.gate.specs.spec_tests import SpecTests

        config.pluginmanager.register(SpecTests(config))
