"""The time and memory that `stepmark parity` takes on large models, and whether it sees a small fault there.

    python benchmarks/parity_cost.py [resnet18] [mlp] [planted]

Memory is the peak of the proportional set sizes of the command and all its workers, summed. It needs Linux.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

SUPPORT = Path(__file__).resolve().parents[1] / "tests" / "support"
TRAIN = '[[train]]\noptimizer = "adamw"\nbatch = {batch}\nsteps = 100\n'
SPECS = {
    "resnet18": f"""loss = "cross_entropy"
[model]
pytorch = "{SUPPORT / "parity_modules.py"}:ResNet18"
[data]
random = {{ x = [3, 64, 64], classes = 1000 }}
{TRAIN.format(batch=8)}""",
    "mlp": f"""loss = "cross_entropy"
[model]
mlp = [784, 4096, 4096, 10]
activation = "relu"
[data]
random = {{ x = [784], classes = 10 }}
{TRAIN.format(batch=32)}""",
}
PLANTED = [
    ("pytorch compiled", "planters.layers:first_convolution_gradient"),
    ("mindspore eager", "planters.layers:first_convolution_gradient"),
    ("pytorch eager", "planters.layers:first_gradient_in_the_step"),
    ("mindspore compiled", "planters.layers:first_gradient_in_the_step"),
]


def tree_bytes(pid: int) -> int:
    """A page that several processes share counts once in all."""
    total = 0
    with suppress(OSError, StopIteration):  # it may end meanwhile
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total += 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(tree_bytes(int(child)) for child in children.read_text().split())
    return total


def cost(spec: Path) -> str:
    command = [sys.executable, "-m", "stepmark", "parity", str(spec), "--device", "cpu"]
    started, peak = monotonic(), 0
    with (log := spec.with_suffix(".log")).open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak = max(peak, tree_bytes(process.pid))
            sleep(0.2)
    outcome = (
        f"exit code {process.returncode}\n{log.read_text()}" if process.returncode else "all cells agree"
    )
    return f"{monotonic() - started:.0f} s, {peak / 1e9:.2f} GB, {outcome}"


def plant(spec: Path) -> None:
    sys.path.insert(0, os.fspath(SUPPORT))
    from faults import Bench

    from stepmark.suite.loading.specs import load_spec

    with Bench() as bench:
        problem = bench.draw(load_spec(spec, capture=bench.capture), 0)
        for cell, planter in PLANTED:
            found = bench.parity(cell, problem, planter)
            print(f"{planter.partition(':')[2]}: {found.reason or f'{cell} MISSED IT'}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{name}.toml") for name in SPECS}
        for name, path in paths.items():
            path.write_text(SPECS[name])
        for name in sys.argv[1:] or [*SPECS, "planted"]:
            if name == "planted":
                plant(paths["resnet18"])
            else:
                print(f"{name}: {cost(paths[name])}", flush=True)


if __name__ == "__main__":
    main()
