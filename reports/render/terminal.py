"""The summary that ends a run. Everything is printed as rich Text, so users' names are never markup."""

import pandas as pd
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stepmark.reports.analysis.answers import answers, troubles_of
from stepmark.reports.analysis.comparisons import rankings
from stepmark.reports.analysis.workloads import workloads_of
from stepmark.reports.render import run_tables
from stepmark.reports.text import one_line
from stepmark.suite.records.results import Results

_STYLES = {"good": "green", "bad": "bold red", "warn": "yellow"}
_SHORT_METRICS = {"relative_l2": "rel L2", "accuracy": "acc", "cross_entropy": "CE", "residual": "resid"}


def print_summary(results: Results, console: Console) -> None:
    workloads = workloads_of(results)
    if not workloads:
        console.print("No cell was run.")
        return
    overview = run_tables.overview(workloads)
    # A narrow terminal loses the columns that matter least, rather than having its words folded.
    for column in ("Memory", "Compile"):
        if (
            console.measure(_compact(overview), options=console.options.update(width=10_000)).maximum
            > console.width
        ):
            overview = overview.drop(columns=column, errors="ignore")
    console.print(_compact(overview))
    if (seeds := len({cell.seed for cell in results.cells})) > 1:
        console.print(Text(f"Figures are means over up to {seeds} seeds."))
    console.print()
    agreement, speed, targets, exports = answers(workloads)
    for answer in (agreement, targets, exports, speed):
        headline = (one_line(answer.headline), _STYLES.get(answer.tone, "bold"))
        console.print(Text.assemble(answer.question, " ", headline, ". ", one_line(answer.detail)))
    for ranking in rankings(workloads):
        _print_indented(console, Text(one_line(f"{ranking.name}: {ranking.verdict}")))
    if not (speedups := run_tables.devices(workloads)).empty:
        console.print("Speed-up over the CPU:")
        for model, cell, _, _, speedup, device in speedups.itertuples(index=False):
            _print_indented(console, Text(one_line(f"{model}, {cell}, {device}: {speedup}")))
    if found := troubles_of(workloads):
        console.print("\nNeeds attention:")
    for trouble in found:
        place = one_line(f"{trouble.workload.name}, {trouble.where}")
        kind = (trouble.kind, _STYLES[trouble.tone])
        _print_indented(console, Text.assemble(place, ": ", kind, ": ", one_line(trouble.reason)))


def _print_indented(console: Console, text: Text) -> None:
    console.print(Padding(text, (0, 0, 0, 2), expand=False))


def _compact(overview: pd.DataFrame) -> Table:
    shown = overview.map(lambda entry: Text(one_line(entry.text), _STYLES.get(entry.tone, "")))
    shown.loc[overview["Model"].duplicated(), "Model"] = ""
    if "Metric" in shown:
        shown["Metric"] = overview["Metric"].map(lambda e: Text(one_line(_SHORT_METRICS.get(e.text, e.text))))
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for name, entries in overview.items():
        numeric = any(entry.numeric for entry in entries)
        table.add_column(str(name), justify="right" if numeric else "left", overflow="fold")
    for row in shown.itertuples(index=False):
        table.add_row(*row)
    return table
