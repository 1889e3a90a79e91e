"""The tables about one workload."""

from math import inf

import pandas as pd

from stepmark.reports.analysis.comparisons import against_eager, steps_to_pay_off
from stepmark.reports.analysis.frames import latency
from stepmark.reports.analysis.workloads import SeedGroup, Workload, grouped
from stepmark.reports.render.run_tables import (
    Row,
    TableEntry,
    amount,
    export,
    over_seeds,
    score,
    step_time,
    table,
    target,
)
from stepmark.reports.text import counted, duration, interval, listed, number, size, times
from stepmark.suite.measure.parity import closeness
from stepmark.suite.records.results import Check, LayerRow

LONGEST_TABLE = 40
LAYERS_IN_BRIEF = 10


def speed(workload: Workload) -> pd.DataFrame:
    return table(
        {
            "Cell": group.label,
            "Step": step_time(group),
            "Compile": amount(group.mean(lambda cell: cell.compile_seconds), duration),
            "Peak memory": amount(group.mean(lambda cell: cell.peak_memory_bytes), size),
            "Device memory": amount(group.mean(lambda cell: cell.peak_device_memory_bytes), size),
            "Threads": listed(str(cell.threads) for cell in group.timed if cell.threads) or None,
            "Processes": amount(sum(len(cell.rounds) or 1 for cell in group.timed) or None, "{:,}".format),
            **_gain_from_compiling(workload, group),
        }
        for group in workload.groups
    )


def _gain_from_compiling(workload: Workload, group: SeedGroup) -> Row:
    comparison = against_eager(workload, group)
    gain = pays_off = None
    if comparison and (ratio := comparison.ratio):
        gain = TableEntry(
            f"{times(ratio)} as fast" if ratio.clear else "no clear difference", interval(ratio)
        )
        if (steps := steps_to_pay_off(comparison)) is not None:
            pays_off = TableEntry(
                f"after about {counted(int(float(f'{steps:.2g}')), 'step')}" if steps else "at once"
            )
        elif ratio.high < 1:
            pays_off = TableEntry("never")
    elif comparison:
        gain = TableEntry("not compared", comparison.remark)
    return {"Against eager": gain, "Compiling pays off": pays_off}


def choices(workload: Workload) -> pd.DataFrame:
    rows: list[Row] = []
    for group in workload.groups:
        made = [f"{name}: {value}" for cell in group.cells for name, value in cell.choices.items()]
        made += [f"export: {repair}" for cell in group.cells if cell.onnx for repair in cell.onnx.repairs]
        if made:
            rows.append({"Cell": group.label, "Choices and workarounds": " · ".join(dict.fromkeys(made))})
    return table(rows)


def training(workload: Workload) -> pd.DataFrame:
    metrics = dict.fromkeys([workload.metric, *(name for c in workload.cells for name in c.metrics or {})])
    return table(
        {
            "Cell": _marked(group),
            "Seeds": str(len(group.trained)) if len(group.cells) > 1 else None,
            **{name: score(group, name) for name in metrics},
            "Worst residual": listed(filter(None, (cell.worst_residual for cell in group.trained))) or None,
            "Target": target(group),
            "Time to target": _time_to_target(group),
            "Training time": over_seeds(
                [c.train_seconds for c in group.trained if c.train_seconds], duration
            ),
            **_export_columns(group),
        }
        for group in workload.groups
        if group.trained
    )


def _marked(group: SeedGroup) -> TableEntry:
    return (
        TableEntry(group.label, "parity mismatch", "bad")
        if group.parity == "mismatch"
        else TableEntry(group.label)
    )


def _time_to_target(group: SeedGroup) -> TableEntry | None:
    seconds = [cell.seconds_to_target for cell in group.trained if cell.seconds_to_target is not None]
    entry = over_seeds(seconds, duration)
    if entry and len(seconds) < len(group.trained):
        # A mean over the seeds that got there flatters, so say how many did.
        note = "; ".join(filter(None, [entry.note, f"{len(seconds)} of {len(group.trained)} seeds"]))
        return TableEntry(entry.text, note, numeric=True)
    return entry


def _export_columns(group: SeedGroup) -> Row:
    files = [cell.onnx for cell in group.cells if cell.onnx]
    return {
        "ONNX": export(group),
        "Export error": amount(
            max((f.max_error for f in files if f.max_error is not None), default=None), number
        ),
        "File": amount(max((f.size_bytes for f in files if f.size_bytes), default=None), size),
    }


def inference(workload: Workload) -> pd.DataFrame:
    """Calls are pooled over the seeds that ran on one machine."""
    batches = sorted({timing.batch for cell in workload.cells for timing in cell.inference})
    several_machines = len({cell.machine for cell in workload.cells if cell.inference}) > 1
    rows: list[Row] = []
    for group in workload.groups:
        timings = [(cell, timing) for cell in group.cells for timing in cell.inference if timing.seconds]
        by_runtime = grouped(
            timings,
            lambda pair: (pair[1].runtime, pair[1].provider, pair[1].form, pair[1].threads, pair[0].machine),
        )
        for (runtime, provider, form, threads, machine), found in by_runtime.items():
            is_wrong = runtime != group.backend and any(c.onnx and c.onnx.status != "ok" for c, _ in found)
            row: dict[str, TableEntry | str | None] = {
                "Trained by": _marked(group),
                "Runtime": TableEntry(runtime, "the export is wrong", "bad") if is_wrong else runtime,
                "Form": form or "not recorded",
                "Ran on": TableEntry(provider, machine if several_machines else ""),
                "Threads": str(threads or "not recorded"),
            }
            for batch in batches:
                seconds = [s for _, timing in found if timing.batch == batch for s in timing.seconds]
                row[f"Batch {batch:,}"] = _latency(seconds, batch) if seconds else None
            rows.append(row)
    return table(rows)


def _latency(seconds: list[float], batch: int) -> TableEntry | None:
    figures = latency(seconds, batch)
    tail = "p99" if len(seconds) >= 100 else f"slowest of {len(seconds)}:"
    rate = figures["rows_per_second"]
    rate_text = (
        f"{number(rate / 1e6)}M" if rate >= 1e6 else f"{number(rate / 1e3)}k" if rate >= 1e3 else number(rate)
    )
    note = f"{tail} {duration(figures['p99_seconds'])} · {rate_text} rows/s"
    return amount(figures["median_seconds"], duration, note)


def layers(workload: Workload) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The layer table in brief and whole, with each group's worst parity check beside its layer.

    Only a long table has a brief form: its first rows that fail, and then those nearest to failing.
    """
    rows: dict[str, dict[str, TableEntry | str | None]] = {
        f"layer {layer.position}": {
            "Layer": TableEntry(layer.position, "" if _is_named_by_type(layer) else layer.type),
            "Output": TableEntry("×".join(map(str, layer.shape)), numeric=True),
            "Parameters": amount(layer.parameters or None, "{:,}".format),
        }
        for layer in (workload.model.layers if workload.model else [])
    }
    shares: dict[str, float] = {}
    for group in workload.groups:
        checks = (check for cell in group.cells for check in cell.parity.checks)
        for place, found in grouped(checks, lambda c: f"layer {c.layer}" if c.layer else c.quantity).items():
            worst = max(found, key=lambda check: (not check.passed, closeness(check)))
            rows.setdefault(place, {"Layer": worst.layer or place})[group.label] = _checked(worst)
            shares[place] = max(shares.get(place, 0), closeness(worst) if worst.passed else inf)
    if len(rows) <= LONGEST_TABLE:
        return table([]), table(rows.values())
    chosen = sorted((place for place in rows if place in shares), key=lambda place: -shares[place])
    brief = [row for place, row in rows.items() if place in chosen[:LAYERS_IN_BRIEF]]
    return table(brief), table(rows.values())


def _is_named_by_type(layer: LayerRow) -> bool:
    """As "blocks.0.add#2" is."""
    return layer.position.rpartition(".")[2].partition("#")[0] == layer.type


def _checked(worst: Check) -> TableEntry:
    text = "not finite" if worst.error is None else number(worst.error, 2)
    if worst.passed:
        return TableEntry(text, f"of {number(worst.rounding, 2)}", numeric=True)
    return TableEntry(text, f"{worst.quantity}, over {number(worst.rounding, 2)}", "bad", numeric=True)


def weights(workload: Workload, seed: int) -> pd.DataFrame:
    """A single linear layer's weights, in the user's units."""
    rows: dict[tuple[str, str | None], dict[str, TableEntry | str | None]] = {}
    for group in workload.groups:
        picture = next((cell.picture for cell in group.cells if cell.picture and cell.seed == seed), {})
        for weight in picture.get("weights", []):
            term = "bias" if weight["input"] is None else f"weight of {weight['input']}"
            row = {"Output": weight["output"], "Term": term, "True": amount(weight["true"], "{:.5g}".format)}
            row = rows.setdefault((weight["output"], weight["input"]), row)
            row[group.label] = amount(weight["learnt"], "{:.5g}".format)
    return table(rows.values())
