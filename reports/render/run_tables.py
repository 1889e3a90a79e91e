"""The tables about a whole run, as DataFrames of entries that HTML, Markdown and the terminal all show."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import pandas as pd

from stepmark.reports.analysis.answers import troubles_of
from stepmark.reports.analysis.comparisons import Ranking, device_speedups, rankings
from stepmark.reports.analysis.workloads import SeedGroup, Workload, grouped
from stepmark.reports.text import counted, duration, interval, listed, metric_value, size, times
from stepmark.suite.records.results import Cell, Results


@dataclass(frozen=True)
class TableEntry:
    text: str
    note: str = ""
    tone: str = ""
    numeric: bool = False
    anchor: str = ""
    bar: float | None = None  # a length from 0 to 1

    def __str__(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text


Row = Mapping[str, TableEntry | str | None]
_TONES = {"ok": "good", "unchecked": "warn", "unsupported": "warn"}


def table(rows: Iterable[Row]) -> pd.DataFrame:
    """Columns in which no row has a value are left out."""
    frame = pd.DataFrame(list(rows), dtype=object).dropna(axis="columns", how="all")
    return frame.map(
        lambda value: value if isinstance(value, TableEntry) else TableEntry("" if pd.isna(value) else value)
    )


def amount(value: float | None, show: Callable[[float], str], note: str = "") -> TableEntry | None:
    return None if value is None else TableEntry(show(value), note, numeric=True)


def over_seeds(values: Sequence[float], show: Callable[[float], str]) -> TableEntry | None:
    """The mean, with the range where there are several."""
    if not values:
        return None
    return amount(fmean(values), show, f"{show(min(values))} to {show(max(values))}" if values[1:] else "")


def status(word: str | None, note: str = "") -> TableEntry | None:
    return None if word is None else TableEntry(word, note, _TONES.get(word, "bad"))


def link(workload: Workload, name: str | None = None) -> TableEntry:
    return TableEntry(name or workload.name, anchor=workload.anchor)


def step_time(group: SeedGroup) -> TableEntry:
    if group.step_seconds is None:
        word = next((cell.status for cell in group.cells if cell.status != "ok"), "not timed")
        return TableEntry(word, tone=_TONES.get(word, "bad"), numeric=True)
    machines = len({cell.machine for cell in group.timed})
    notes = {
        "parity mismatch": group.parity == "mismatch",
        f"{len(group.timed)} of {len(group.cells)} seeds": len(group.timed) < len(group.cells),
        f"on {machines} machines": machines > 1,
    }
    note = ", ".join(text for text, applies in notes.items() if applies)
    return TableEntry(duration(group.step_seconds), note, "bad" if group.obstacle else "", numeric=True)


def score(group: SeedGroup, metric: str) -> TableEntry | None:
    entry = over_seeds(group.scores(metric), metric_value)
    return replace(entry, note="random data: means nothing") if entry and group.random_data else entry


def target(group: SeedGroup) -> TableEntry | None:
    verdicts = [cell.target_met for cell in group.cells if cell.target_met is not None]
    if not verdicts:
        return None
    text = f"{sum(verdicts)} of {len(verdicts)}" if verdicts[1:] else "met" if verdicts[0] else "missed"
    return TableEntry(text, tone="good" if all(verdicts) else "bad")


def export(group: SeedGroup) -> TableEntry | None:
    records = [cell.onnx for cell in group.cells if cell.onnx]
    word = min((record.status for record in records), key=lambda word: word == "ok", default=None)
    if word == "ok" and group.device == "gpu" and any(str(r.provider).startswith("CPU") for r in records):
        return TableEntry("ok on CPU", tone="warn")
    return status(word)


def overview(workloads: list[Workload]) -> pd.DataFrame:
    only_cpu = all(group.device == "cpu" for workload in workloads for group in workload.groups)
    return table(
        {
            "Model": link(workload),
            "Backend": group.backend,
            "Mode": group.mode,
            "Device": None if only_cpu else group.device,
            "Step": step_time(group),
            "Compile": amount(group.mean(lambda cell: cell.compile_seconds), duration),
            "Memory": amount(group.mean(lambda cell: cell.peak_memory_bytes), size),
            "Parity": status(group.parity),
            **_reached(workload, group),
            "Target": target(group),
            "ONNX": export(group),
        }
        for workload in workloads
        for group in workload.groups
    )


def _reached(workload: Workload, group: SeedGroup) -> Row:
    if group.trained and group.random_data:  # the terminal shows no notes, so the figure is left out
        return {"Metric": "random data", "Reached": None}
    return {"Metric": workload.metric if group.trained else None, "Reached": score(group, workload.metric)}


def ranking(workloads: list[Workload]) -> pd.DataFrame:
    return table(
        {
            "Model": link(row.workload, row.name),
            "Verdict (95% interval)": row.verdict,
            **{f"{group.backend} step": _with_bar(group, row) for group in row.groups},
        }
        for row in rankings(workloads)
    )


def _with_bar(group: SeedGroup, row: Ranking) -> TableEntry:
    compared = [g for c in row.comparisons if c.ratio for g in (c.first, c.second)]
    if group not in compared or group.step_seconds is None:
        return step_time(group)
    return replace(step_time(group), bar=group.step_seconds / max(g.step_seconds or 0 for g in compared))


def devices(workloads: list[Workload]) -> pd.DataFrame:
    rows: list[Row] = []
    for workload in workloads:
        for comparison in device_speedups(workload):
            ratio, other = comparison.ratio, comparison.second
            if ratio is None:
                speedup = TableEntry("not compared", comparison.remark)
            else:
                text = times(ratio) if ratio.clear else "no clear difference"
                speedup = TableEntry(text, "; ".join(filter(None, [interval(ratio), comparison.remark])))
            rows.append(
                {
                    "Model": link(workload),
                    "Cell": f"{other.backend} {other.mode}",
                    "CPU step": step_time(comparison.first),
                    "Device step": step_time(other),
                    "Speed-up (95% interval)": speedup,
                    "Device": listed(cell.device_name or cell.device for cell in other.timed),
                }
            )
    return table(rows)


def attention(workloads: list[Workload]) -> pd.DataFrame:
    return table(
        {
            "Model": link(trouble.workload),
            "Cell": trouble.where,
            "Trouble": TableEntry(trouble.kind, tone=trouble.tone),
            "Reason": trouble.reason,
        }
        for trouble in troubles_of(workloads)
    )


def machines(results: Results) -> pd.DataFrame:
    cells = grouped(results.cells, lambda cell: cell.machine)
    return table(
        {
            "Machine": TableEntry(machine.hostname, name),
            "Processor": TableEntry(machine.processor, counted(machine.cores, "core")),
            "Memory": size(machine.memory_bytes),
            "Cards": listed(c.device_name for c in cells.get(name, []) if c.device_name and c.device != "cpu")
            or None,
            "System": machine.system,
            "Cells": amount(len(cells.get(name, [])), "{:,}".format),
        }
        for name, machine in results.machines.items()
    )


def versions(results: Results) -> pd.DataFrame:
    by_backend = grouped((cell for cell in results.cells if cell.versions), lambda cell: cell.backend)
    return table({"Backend": name, "Versions": versions_of(cells)} for name, cells in by_backend.items())


def versions_of(cells: Iterable[Cell]) -> str:
    by_name = grouped((pair for cell in cells for pair in cell.versions.items()), lambda pair: pair[0])
    return ", ".join(f"{name} {listed(version for _, version in pairs)}" for name, pairs in by_name.items())
