"""False alarms and catches of `stepmark gate`, beside pytest-benchmark's compare and asv's rule.

Each trial is one real run of the gate on a file of workloads, and one plain pytest-benchmark run, which the
peers compare with the last unplanted one. Every trial is appended to the log as it ends; a second call adds
what is still missing, and the table counts all of them.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from pytest_benchmark.utils import parse_compare_fail
from scipy.stats import mannwhitneyu

from stepmark.reports.text import markdown_table
from stepmark.suite.stats.verdicts import Pair, simulate

HERE = Path(__file__).resolve().parent
# Each suite's file, and the tests in it that PLANT=1 slows down.
SUITES = {
    "python": ("gate_workloads.py", ("test_text", "test_sort")),
    "pytorch": ("gate_pytorch.py", ("test_mlp", "test_cnn")),
}
HEADER = [
    "Machine",
    "Rule",
    "False alarms",
    "No verdict",
    "+3% caught",
    "Every twentieth step doubled: caught",
]
PEER_RULES = ("min:2%", "median:2%", "mean:5%")
GATE = "stepmark gate"


def neighbour():
    """Streams 256 MB through memory in bursts, with pauses as long, until its parent has gone."""
    parent, source, target = os.getppid(), np.ones(2**24), np.ones(2**24)
    while os.getppid() == parent:
        until = time.monotonic() + random.uniform(0.05, 0.5)
        while time.monotonic() < until:
            np.add(source, 1, out=target)
        time.sleep(random.uniform(0.05, 0.5))


@contextmanager
def machine(condition):
    process = subprocess.Popen([sys.executable, __file__, "--neighbour"]) if condition == "bursty" else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def run_gate(*arguments):
    """Returns gate.json, with the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        command = [sys.executable, "-m", "stepmark", "gate", *arguments, "--out", out]
        done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
        if done.returncode not in (0, 1, 3):
            sys.exit(done.stdout + done.stderr)
        return json.loads(Path(out, "gate.json").read_text()) | {"seconds": time.monotonic() - start}


def run_pytest_benchmark(workloads, plant, seconds):
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "run.json")
        arguments = [f"--benchmark-json={saved}", f"--benchmark-max-time={seconds}", "-p", "gate_workloads"]
        arguments.append("--benchmark-min-rounds=10")  # asv's rule needs as many
        subprocess.run(
            [sys.executable, "-m", "pytest", workloads, *arguments],
            cwd=HERE,
            env=os.environ | {"PLANT": str(plant)},
            capture_output=True,
            check=True,
        )
        return {each["name"]: each["stats"] for each in json.loads(saved.read_text())["benchmarks"]}


def slower_for_asv(base, head):
    """asv takes ten samples, each a mean over many calls, and wants both a factor of 1.1 and p < 0.002."""
    old, new = ([block.mean() for block in np.array_split(side["data"], 10)] for side in (base, head))
    return np.median(new) > 1.1 * np.median(old) and mannwhitneyu(old, new).pvalue < 0.002


def trial(workloads, condition, plant, previous, peer_seconds):
    gate = run_gate(workloads, "--base-env", "PLANT=0", "--head-env", f"PLANT={plant}")
    measured = {each["name"].partition("::")[2]: each for each in gate["benchmarks"]}
    current = run_pytest_benchmark(workloads, plant, peer_seconds)
    flagged = {GATE: [name for name, each in measured.items() if each["verdict"] == "slower"]}
    for rule in PEER_RULES:
        fails = parse_compare_fail(rule).fails
        flagged[f"pytest-benchmark, {rule}"] = [
            name for name in current if fails(current[name], previous[name])
        ]
    flagged["asv's rule"] = [name for name in current if slower_for_asv(previous[name], current[name])]
    ratios = {
        name: [round(Pair(**pair).ratio, 5) for pair in each["pairs"]] for name, each in measured.items()
    }
    outcome = {"condition": condition, "planted": bool(plant), "exit_code": gate["exit_code"]}
    return outcome | {"seconds": round(gate["seconds"], 1), "flagged": flagged, "ratios": ratios}, current


def read_log(log):
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def measure(condition, options):
    done = [each["planted"] for each in read_log(options.log) if each["condition"] == condition]
    plants = [0] * (options.identical - done.count(False)) + [1] * (options.planted - done.count(True))
    random.shuffle(plants)
    if not plants:
        return
    workloads, _ = SUITES[options.suite]
    with machine(condition):
        previous = run_pytest_benchmark(workloads, 0, options.peer_seconds)
        for plant in plants:
            outcome, current = trial(workloads, condition, plant, previous, options.peer_seconds)
            previous = previous if plant else current
            with options.log.open("a") as log:
                print(json.dumps(outcome), file=log)
            kind = "planted" if plant else "identical"
            print(f"{condition}, {kind}: exit {outcome['exit_code']} in {outcome['seconds']} s", flush=True)


def simulated_alarms(identical, runs=5000):
    random, names = np.random.default_rng(0), list(identical[0]["ratios"])
    settings = {"slowdown": 0, "benchmarks": len(names), "threshold": 0.03, "pairs": 30, "runs": runs}
    verdicts = [
        simulate([ratio for each in identical for ratio in each["ratios"][name]], random=random, **settings)
        for name in names
    ]
    return f"{sum('slower' in run for run in zip(*verdicts, strict=True))} of {runs:,}"


def print_table(trials):
    def count(outcomes):
        return f"{sum(outcomes)} of {len(outcomes)}"

    rows, notes = [], []
    for condition in dict.fromkeys(each["condition"] for each in trials):
        own = [each for each in trials if each["condition"] == condition]
        identical, planted = ([each for each in own if each["planted"] == plant] for plant in (False, True))
        slowed = [name for _, names in SUITES.values() for name in names if name in own[0]["ratios"]]
        for rule in own[0]["flagged"]:
            alarms = count([bool(each["flagged"][rule]) for each in identical])
            unclear = count([each["exit_code"] == 3 for each in identical]) if rule == GATE else "–"
            caught = [count([name in each["flagged"][rule] for each in planted]) for name in slowed]
            rows.append([condition, rule, alarms, unclear, *caught])
        seconds = [each["seconds"] for each in own]
        notes.append(
            f"{condition}: a run of the gate took {np.median(seconds):.0f} s (at most {max(seconds):.0f} s)."
        )
        bystanders = [name for each in planted for name in each["flagged"][GATE] if name not in slowed]
        notes.append(f"{condition}: the gate blamed {len(bystanders)} unchanged tests in the planted runs.")
        if identical:
            notes.append(f"{condition}: false alarms in simulated runs: {simulated_alarms(identical)}.")
    print(markdown_table(HEADER, rows))
    print("", *notes, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="python")
    parser.add_argument("--log", type=Path, help="default: results/gate_SUITE.jsonl")
    parser.add_argument("--conditions", nargs="+", choices=["quiet", "bursty"], default=["quiet", "bursty"])
    parser.add_argument("--identical", type=int, default=30, help="runs with identical sides, for each")
    parser.add_argument("--planted", type=int, default=20, help="runs with both planted slowdowns, for each")
    parser.add_argument("--peer-seconds", type=float, default=0.3, help="pytest-benchmark's max-time")
    parser.add_argument("--table", action="store_true", help="only print the table from the log")
    parser.add_argument("--neighbour", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.neighbour:
        return neighbour()
    options.log = options.log or Path(f"results/gate_{options.suite}.jsonl")
    options.log.parent.mkdir(parents=True, exist_ok=True)
    for condition in [] if options.table else options.conditions:
        measure(condition, options)
    return print_table(read_log(options.log))


if __name__ == "__main__":
    main()
