"""Made-up Results, shaped like a real run's, for the tests of reports."""

from base64 import b64encode
from dataclasses import replace
from itertools import product

import numpy as np

from stepmark.reports.analysis.comparisons import backend_ratios
from stepmark.suite.records.results import (
    Cell,
    Check,
    Inference,
    LayerRow,
    Machine,
    Model,
    Onnx,
    Parity,
    Progress,
    Results,
    Round,
)

MACHINE = Machine("Made-up CPU", 2, 8_000_000_000, "Linux", "bench-1")
LAYERS = [LayerRow("1", "linear", [5], 15), LayerRow("2", "tanh", [5], 0), LayerRow("3", "linear", [1], 6)]
KINDS = ("curve", "scatter", "scatter", "classes", "classes", "solution_1d", "solution_2d")


def cell(model="line", backend="alpha", mode="compiled", step=1e-3, **changes):
    """A sound cell that was timed but not trained. It took five alike rounds with its seed and machine."""
    sound = Cell(model, {}, backend, mode, "cpu", 0, f"hash-{model}", "m1", threads=1, parity=Parity("ok"))
    made = replace(sound, **{"step_seconds": [step] * 10, **changes})
    rounds = [Round(f"{made.machine}-{made.seed}-{number}", 1, made.step_seconds) for number in range(5)]
    return replace(made, rounds=changes.get("rounds", rounds))


def trained(*arguments, mse=0.01, **changes):
    outcome = {
        "metrics": {"mse": mse},
        "target_met": mse <= 0.1,
        "seconds_to_target": 0.5 if mse <= 0.1 else None,
        "train_seconds": 1.0,
        "history": [Progress(10 * i, i / 60, mse + 0.9**i, mse + 0.92**i) for i in range(1, 61)],
        "onnx": Onnx("ok", "onnx/model.onnx", 2e-7, size_bytes=1234, provider="CPUExecutionProvider"),
    }
    return cell(*arguments, **outcome | changes)


def results(*cells, **changes):
    models = {
        c.spec_hash: Model(
            c.model, "A made-up model.", "a formula", False, "mse", "mse", {"mse": 0.1}, 600, [2], LAYERS
        )
        for c in cells
    }
    machines = {c.machine: replace(MACHINE, hostname=f"host-{c.machine}") for c in cells}
    whole = Results(1, "0.1.0", "2026-03-01T12:00:00+00:00", ["run"], machines, models, list(cells))
    return replace(whole, comparisons=backend_ratios(whole), **changes)


def picture(kind, name="u"):
    random = np.random.default_rng(0)
    x = np.linspace(-1, 1, 64 if kind == "solution_2d" else 200)
    if kind == "classes":
        names = [name, *(f"class {i}" for i in range(9))]
        pixels = b64encode(random.bytes(28 * 28)).decode()
        images = [
            {"true": n, "predicted": names[i // 2 * 2], "shape": [28, 28, 1], "pixels": pixels}
            for i, n in enumerate(names)
        ]
        confusion = (80 * np.eye(10, dtype=int) + random.integers(0, 4, (10, 10))).tolist()
        return {"kind": kind, "classes": names, "class_count": 10, "confusion": confusion, "images": images}
    values = np.outer(np.sin(3 * x), np.exp(-x)).ravel() if kind == "solution_2d" else 2 * x
    noise = random.normal(0, 0.1, len(values))
    output = {"name": name, "predicted": values.tolist(), "true": (values + noise).tolist()}
    shared = {"kind": kind, "output_count": 1, "x": x.tolist()}
    if kind in ("curve", "scatter"):
        weights = [{"output": name, "input": i, "learnt": 2.003, "true": 2.0} for i in (name, None)]
        return shared | {"outputs": [output], "input": name, "curve_x": x.tolist(), "weights": weights}
    output |= {"error": (noise / 100).tolist(), "largest_error": 0.004}
    return shared | {
        "outputs": [output],
        "variables": [name, "t"],
        "slice": {},
        "grid": True,
        "y": x.tolist(),
    }


def suite(models=7, seeds=1, seed=0):
    """Two backends in both modes on each model, with every field filled as a run fills it."""
    random = np.random.default_rng(seed)
    cells = []
    for index, cell_seed, backend, mode in product(
        range(models), range(seeds), ("alpha", "beta"), ("eager", "compiled")
    ):
        step = (
            1e-4
            * 2 ** (index % 7)
            * {"eager": 4, "compiled": 1}[mode]
            * {"alpha": 1, "beta": 1 + index % 3}[backend]
        )
        checks = [
            Check(q, layer.position, f"layer {layer.position} {q}", 1e-7 * random.uniform(1, 9), 1e-5)
            for layer in LAYERS
            for q in ("output", "gradient")
        ]
        shared = {
            "seed": cell_seed,
            "step_seconds": (step * random.lognormal(0, 0.05, 20)).tolist(),
            "rounds": [Round(f"{cell_seed}-{i}", 1, [step * random.lognormal(0, 0.05)]) for i in range(5)],
            "compile_seconds": 4.0 if mode == "compiled" else 0.01,
            "peak_memory_bytes": 400_000_000,
            "versions": {"python": "3.11.9", backend: "2.1.0"},
            "choices": {"graph": "whole step"} if mode == "compiled" else {},
            "parity": Parity("ok", None, [*checks, Check("loss", None, "update 1", 3e-8, 1e-5)]),
        }
        if mode == "compiled":
            shared["picture"] = picture(KINDS[index % 7])
            shared["inference"] = [
                Inference(
                    runtime, provider, batch, (1e-5 * batch**0.5 * random.lognormal(0, 0.2, 200)).tolist()
                )
                for runtime, provider in ((backend, "cpu"), ("onnxruntime", "CPUExecutionProvider"))
                for batch in (1, 32, 256)
            ]
            cells.append(trained(f"model-{index}", backend, mode, mse=random.uniform(0.01, 0.03), **shared))
        else:
            cells.append(cell(f"model-{index}", backend, mode, **shared))
    return results(*cells)


def troubled():
    """One of everything that can go wrong."""
    wrong = Parity("mismatch", "layer 3 gradient is off", [Check("gradient", "3", "layer 3", 0.3, 1e-5)])
    return results(
        trained("wrong", "alpha", step=2e-3),
        trained("wrong", "beta", parity=wrong),
        trained("broken", "alpha", mse=0.5, onnx=Onnx("failed", reason="the exporter has no Erf")),
        cell("broken", "beta", status="failed", reason="the worker crashed (SIGSEGV)", parity=Parity()),
        cell("broken", "beta", "eager", status="timeout", reason="ran out of time", step_seconds=[]),
        cell(
            "partial",
            "alpha",
            status="unsupported",
            reason="no C++ compiler",
            step_seconds=[],
            parity=Parity(),
        ),
        trained("partial", "beta", parity=Parity("unchecked", "the reference is not installed")),
    )
