"""The gate on specs: how soon four PyTorch models get a verdict on time, and whether it names an operator."""

import argparse
import tempfile
from pathlib import Path

from gate_campaign import machine, run_gate

FOUR = ["mlp-function", "mlp-fashion", "pinn-ode", "pinn-burgers", "--backend", "pytorch", "--mode", "eager"]
EAGER = ["--backend", "mindspore", "--mode", "eager"]
PLANT = """
from mindspore import nn

once = nn.Conv2d.construct
nn.Conv2d.construct = lambda cell, x: (once(cell, x), once(cell, x))[1]
"""


def show(title, *arguments):
    gate = run_gate(*arguments, "--time-only")
    print(f"{title}: {gate['verdict']} in {gate['seconds']:.0f} s")
    for each in gate["differences"]:
        print(f"  {each['subject']}: {each['base']} -> {each['head']}")
    for each in gate["benchmarks"]:
        low, high = each["interval"]
        print(
            f"  {each['name']}: {each['verdict']}, {each['ratio']:.3f} ({low:.3f} to {high:.3f}),"
            f" {1e3 * each['base_seconds']:.3g} ms a step, {len(each['pairs'])} pairs",
            *(part["name"] for part in each["grew"]),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["four", "operator", "upgrade"])
    parser.add_argument("--condition", choices=["quiet", "bursty"], default="quiet")
    parser.add_argument("--base-python", help="for `upgrade`: an interpreter with another MindSpore")
    parser.add_argument(
        "--spec", default="cnn", help="for `operator` and `upgrade`: a name or an absolute path"
    )
    options = parser.parse_args()
    if options.case == "upgrade" and not options.base_python:
        parser.error("upgrade needs --base-python")
    with machine(options.condition):
        if options.case == "four":
            show("Four PyTorch models, identical sides", *FOUR)
        elif options.case == "operator":
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "sitecustomize.py").write_text(PLANT)
                show(
                    "Each forward convolution done twice",
                    options.spec,
                    *EAGER,
                    "--head-env",
                    f"PYTHONPATH={folder}",
                )
        else:
            show("Another MindSpore on the base", options.spec, *EAGER, "--base-python", options.base_python)


if __name__ == "__main__":
    main()
