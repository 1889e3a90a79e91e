"""The gate on specs, with the real frameworks."""

import pytest
from test_gate_pytest import commit, gate, repo, write  # noqa: F401

SPEC = """
    loss = "mse"
    [model]
    mlp = [1, {width}, {width}, 1]
    activation = "tanh"
    [data]
    inputs = {{ x = [0, 1] }}
    outputs = {{ y = "2 * x" }}
    samples = 512
    [[train]]
    optimizer = "sgd"
    lr = 1e-4
    steps = 20
    [target]
    mse = {target}
"""
EAGER = ["--backend", "pytorch", "--mode", "eager"]


def test_a_redefined_spec_is_judged_on_everything_and_its_operator_is_named(repo):  # noqa: F811
    commit(repo, {"net.toml": SPEC.format(width=4, target=100)})
    write(repo, {"net.toml": SPEC.format(width=400, target=1e-9)})
    record, benchmarks = gate(repo, "net.toml", "--base-ref", "HEAD", *EAGER)
    net = benchmarks["net/pytorch/eager/cpu"]
    assert (record["verdict"], net["verdict"], net["redefined"]) == ("regression", "slower", True)
    assert net["grew"][0]["name"] in ("aten::mm", "aten::addmm")
    assert {check["subject"] for check in net["checks"]} == {"memory", "accuracy", "parity", "export"}
    assert {check["subject"] for check in net["checks"] if not check["passed"]} - {"memory"} == {"accuracy"}

    write(repo, {"net.toml": SPEC.format(width=4, target=100)})
    [stored] = (repo.parent / "out").glob("base-*/results.json")
    record, benchmarks = gate(repo, "net.toml", "--baseline", stored, "--threshold", "10000", *EAGER)
    assert record["verdict"] == "pass"
    assert benchmarks["net/pytorch/eager/cpu"]["interval"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["linear-lime"], 2, "did you mean 'linear-line'"),
        (["linear-line", "--mode", "eagre"], 2, "did you mean 'eager'"),
        (["linear-line", "--baseline", "absent.json"], 3, "no baseline at absent.json"),
    ],
)
def test_what_ends_before_any_timing(repo, arguments, code, message):  # noqa: F811
    record, _ = gate(repo, *arguments)
    assert record["exit_code"] == code
    assert message in record["reason"]
