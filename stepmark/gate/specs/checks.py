"""Judges a spec on everything but time, from what `stepmark run` found on each side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from stepmark.reports import text
from stepmark.suite.records.results import Cell
from stepmark.suite.storage.gate_results import Benchmark, Finding

# Memory must grow by both of these: allocators take it from the system in large pieces.
MEMORY_FACTOR = 1.1
MEMORY_BYTES = 20e6
# Rounding alone can send training elsewhere, as far as another seed does. A target, where there is one, says
# what is good enough, so only a collapse counts beside it. By whether there is one: (factor, drop).
WORSE = {False: (2.0, 0.02), True: (5.0, 0.05)}


def benchmark_name(title: str, backend: str, mode: str, device: str) -> str:
    return f"{title}/{backend}/{mode}/{device}"


def by_benchmark(cells: Iterable[Cell]) -> dict[str, list[Cell]]:
    """Each benchmark's cells, one for each seed."""
    grouped: dict[str, list[Cell]] = {}
    for cell in cells:
        grouped.setdefault(benchmark_name(cell.title, cell.backend, cell.mode, cell.device), []).append(cell)
    return grouped


def _memory(base: Sequence[Cell], head: Sequence[Cell]) -> Iterator[Finding]:
    for field, where in (("peak_memory_bytes", ""), ("peak_device_memory_bytes", " on the device")):
        peaks = [[peak for cell in cells if (peak := getattr(cell, field))] for cells in (base, head)]
        if all(peaks):
            before, after = map(median, peaks)
            held = after <= max(before * MEMORY_FACTOR, before + MEMORY_BYTES)
            yield Finding("memory", held, f"peak{where} {text.size(before)} → {text.size(after)}")


def _accuracy(base: Sequence[Cell], head: Sequence[Cell]) -> Iterator[Finding]:
    before, after = ({cell.seed: cell.metrics for cell in cells if cell.metrics} for cells in (base, head))
    seeds = before.keys() & after.keys()
    factor, drop = WORSE[any(cell.target_met is not None for cell in head)]
    for cell in head:
        if cell.target_met is False or (cell.metrics and not seeds):
            reached = ", ".join(
                f"{name} {text.number(value)}" for name, value in (cell.metrics or {}).items()
            )
            missed = cell.target_met is False
            yield Finding(
                "accuracy",
                not missed,
                f"seed {cell.seed} {'misses its target with' if missed else 'has'} {reached}",
            )
    for name in (name for seed in list(seeds)[:1] for name in after[seed] if name in before[seed]):
        if name == "residual" and any(cell.has_raw_residual for cell in base):
            continue
        old, new = (median(metrics[seed][name] for seed in seeds) for metrics in (before, after))
        # An error that is rounding on both sides can change by any factor.
        held = new >= old - drop if name == "accuracy" else new <= max(old * factor, 1e-10)
        yield Finding("accuracy", held, f"{name} {text.number(old)} → {text.number(new)}")


def _parity_and_export(base: Sequence[Cell], head: Sequence[Cell]) -> Iterator[Finding]:
    for cell in head:
        if cell.parity.status != "unchecked":
            detail = cell.parity.reason or "agrees with the float64 reference"
            yield Finding("parity", cell.parity.status == "ok", detail)
        elif cell.status == "ok" and any(each.parity.status == "ok" for each in base):
            yield Finding("parity", False, f"checked on the base, and not on the head: {cell.parity.reason}")
        if cell.onnx:
            yield Finding("export", cell.onnx.status == "ok", cell.onnx.reason or "the ONNX file is verified")


def add_checks(
    benchmark: Benchmark, base: Sequence[Cell], head: Sequence[Cell], *, memory: bool = True
) -> None:
    """The head must hold by itself, and be no worse than `base`, which may be empty."""
    for side, cells in (("base", base), ("head", head)):
        for cell in cells:
            if cell.diverged_at_step is not None:
                if side == "head":
                    benchmark.checks.append(Finding("accuracy", False, cell.reason or "training diverged"))
            elif cell.status in ("failed", "timeout"):
                benchmark.rule("failed", f"{side}: {cell.reason}")
    for check in (check for cell in head for check in (cell.parity, cell.onnx)):
        if check and check.cause == "broke":
            benchmark.rule("failed", f"head: {check.reason}")
    findings = [
        *(_memory(base, head) if memory else ()),
        *_accuracy(base, head),
        *_parity_and_export(base, head),
    ]
    for finding in findings:
        if finding not in benchmark.checks:
            benchmark.checks.append(finding)
