"""report.html, summary.md and cells.csv."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import pandas as pd

from stepmark.reports.analysis.answers import answers
from stepmark.reports.analysis.frames import cells_frame
from stepmark.reports.analysis.merging import Labelled, separate_runs
from stepmark.reports.analysis.workloads import backends_of, workloads_of
from stepmark.reports.render import model_tables, plots, run_tables
from stepmark.reports.render.charts import Palette
from stepmark.reports.render.learnt import learnt
from stepmark.reports.render.pages import render
from stepmark.reports.render.trends import Trends, date_text
from stepmark.reports.text import counted, listed, markdown, markdown_table, spreadsheet, target_in_words
from stepmark.suite.errors import InputError
from stepmark.suite.files import replacing

# Charts take most of a page's time and size, so they are limited; tables are not.
MAX_CHARTED_MODELS = 40
MAX_CHARTS_ACROSS_MODELS = 60


def write_reports(runs: Sequence[Labelled], out: Path) -> None:
    """Files that share no cell are merged. Of runs that do, the latest is shown in full."""
    if not runs:
        raise InputError("no results to report")
    report = _Report(runs)
    texts = {"report.html": report.html(), "summary.md": report.markdown(), "cells.csv": _csv(runs)}
    for name, text in texts.items():
        with replacing(out / name) as draft:
            # Without the byte-order mark, Excel takes a CSV file for the local code page.
            draft.write_bytes(text.encode("utf-8-sig" if name.endswith(".csv") else "utf-8"))


class _Report:
    def __init__(self, files: Sequence[Labelled]) -> None:
        self.runs = separate_runs(files)
        self.run = self.runs[-1]
        self.results = self.run.results
        self.workloads = workloads_of(self.results)
        self.trends = Trends(self.runs) if len(self.runs) > 1 else None
        self.answers = answers(self.workloads) + ([self.trends.answer()] if self.trends else [])

    @property
    def subtitle(self) -> str:
        cells = self.results.cells
        seeds = len({cell.seed for cell in cells})
        parts = [
            f"The latest of {len(self.runs)} runs: {self.run.label}" if self.trends else "",
            ", ".join(map(counted, (len(self.workloads), len(cells), seeds), ("model", "cell", "seed"))),
            f"merged from {len(self.run.files)} files" if len(self.run.files) > 1 else "",
            f"incomplete: {self.run.missing_shards} shards" if self.run.missing_shards else "",
            "" if self.results.complete else "incomplete: the run was interrupted",
            "stock settings" if cells and all(cell.stock for cell in cells) else "",
            listed((machine.processor for machine in self.results.machines.values()), most=3),
            date_text(self.results),
        ]
        return " · ".join(filter(None, parts))

    @cached_property
    def sections(self) -> list[tuple[str, str, pd.DataFrame]]:
        """The heading, note and table of each part that the page and the Markdown summary share."""
        found = [
            ("Needs attention", "", run_tables.attention(self.workloads)),
            ("Speed by model", "One training step, in compiled mode.", run_tables.ranking(self.workloads)),
            ("CPU beside GPU", "Under 1×, the CPU is faster.", run_tables.devices(self.workloads)),
        ]
        if self.trends:
            found += [
                ("Runs", "", self.trends.run_table()),
                (
                    "Step time side by side",
                    "Against the first in each row. Runs take no turns, so no interval was measured.",
                    self.trends.step_times(),
                ),
                ("Accuracy side by side", "", self.trends.scores()),
            ]
        note = "A cell is one model, backend, mode, device and seed. Rows give the mean over seeds."
        found.append(("All cells", note, run_tables.overview(self.workloads)))
        return [section for section in found if not section[2].empty]

    def html(self) -> str:
        palette = Palette(backends_of(cell for run in reversed(self.runs) for cell in run.results.cells))
        across = {"Sweeps": plots.sweeps(self.workloads, palette)}
        if self.trends:
            across["Trend"] = self.trends.charts(palette)
        charted = self.workloads[:MAX_CHARTED_MODELS]
        return render(
            "report.html",
            report=self,
            galleries={
                name: list(islice(charts, MAX_CHARTS_ACROSS_MODELS)) for name, charts in across.items()
            },
            gallery_limit=MAX_CHARTS_ACROSS_MODELS,
            charts={b: [*plots.learning_curves(b, palette), *plots.step_spread(b, palette)] for b in charted},
            pictures={workload: learnt(workload, palette) for workload in charted},
            tables=run_tables,
            model_tables=model_tables,
            target_in_words=target_in_words,
        )

    def markdown(self) -> str:
        parts = ["# stepmark report", markdown(self.subtitle)]
        parts.append(
            "\n".join(
                f"- {a.question} **{markdown(a.headline)}**. {markdown(a.detail)}" for a in self.answers
            )
        )
        for heading, note, frame in self.sections:
            rows = frame.map(str).itertuples(index=False)
            parts += [f"## {heading}", note, markdown_table(list(frame.columns), rows)]
        return "\n\n".join(filter(None, parts)) + "\n"


def _csv(files: Sequence[Labelled]) -> str:
    frame = cells_frame([cell for _, results in files for cell in results.cells])
    frame.insert(0, "run", [label for label, results in files for _ in results.cells])
    frame.insert(1, "created", [results.created for _, results in files for _ in results.cells])
    models = [results.models.get(cell.spec_hash) for _, results in files for cell in results.cells]
    if any(random := [bool(model and model.random_data) for model in models]):
        frame["random_data"] = random
    shown = frame.astype(object).apply(lambda column: pd.Series(map(_field, column), dtype=object))
    return shown.rename(columns=spreadsheet).to_csv(index=False, lineterminator="\r\n")


def _field(value: object) -> object:
    return spreadsheet(value) if isinstance(value, str) else value
