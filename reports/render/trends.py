"""Runs that hold the same cells: side by side, and over time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timezone
from math import log
from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from stepmark.reports.analysis.answers import Answer
from stepmark.reports.analysis.merging import MergedRun, created
from stepmark.reports.analysis.workloads import SeedGroup, Workload, grouped, workloads_of
from stepmark.reports.render.charts import Chart, Palette, chart_axes, log_if_wide
from stepmark.reports.render.plots import plot_step_times
from stepmark.reports.render.run_tables import Row, TableEntry, score, step_time, table, versions_of
from stepmark.reports.text import listed
from stepmark.reports.text import number as figure
from stepmark.suite.records.results import Cell, Results

MAX_COLUMNS = 6


@dataclass(frozen=True)
class Sighting:
    """One group in one run. Runs are numbered from 1, oldest first."""

    number: int
    run: MergedRun
    workload: Workload
    group: SeedGroup

    @property
    def title(self) -> str:
        return self.group.cells[0].title

    @property
    def column(self) -> str:
        return f"{self.number}. {self.run.label}"


def date_text(results: Results) -> str:
    moment = created(results)
    return f"{moment:%Y-%m-%d %H:%M} UTC" if moment else results.created


class Trends:
    def __init__(self, runs: list[MergedRun]) -> None:
        self.runs = runs
        self.sightings = [
            Sighting(number, run, workload, group)
            for number, run in enumerate(runs, start=1)
            for workload in workloads_of(run.results)
            for group in workload.groups
        ]
        self._rows = list(grouped(self.sightings, lambda s: (s.title, s.group.key)).values())

    def run_table(self) -> pd.DataFrame:
        return table(
            {
                "Run": f"{number}. {run.label}",
                "Date": date_text(run.results),
                "Machine": listed(f"{m.hostname} ({m.processor})" for m in run.results.machines.values()),
                "Versions": versions_of(run.results.cells) or None,
            }
            for number, run in enumerate(self.runs, start=1)
        )

    def step_times(self) -> pd.DataFrame:
        """Each figure is compared with the first sound one in its row."""
        rows = []
        for sightings in self._rows:
            shown = self._shown(sightings)
            base = next((s for s in shown if not s.group.obstacle), None)
            rows.append(self._row(sightings[0], {s.column: _against(s, base) for s in shown}))
        return table(rows)

    def scores(self) -> pd.DataFrame:
        rows = []
        for sightings in self._rows:
            if trained := [s for s in self._shown(sightings) if s.group.trained]:
                metric = trained[-1].workload.metric
                entries = {s.column: _score(s, trained[0], metric) for s in trained}
                rows.append(self._row(trained[0], entries, metric))
        return table(rows)

    def _shown(self, sightings: list[Sighting]) -> list[Sighting]:
        return [s for s in sightings if self._has_column(s.number)]

    def _has_column(self, number: int) -> bool:
        return number == 1 or number > len(self.runs) - MAX_COLUMNS + 1

    def _row(self, first: Sighting, entries: Row, metric: str | None = None) -> Row:
        columns = (f"{n}. {run.label}" for n, run in enumerate(self.runs, start=1) if self._has_column(n))
        return {"Model": first.title, "Cell": first.group.label, "Metric": metric} | {
            column: entries.get(column) for column in columns
        }

    def answer(self) -> Answer:
        """The latest run against each cell's previous appearance. Runs take no turns, so a change of the
        code can't be told from one of the machine, and there is no verdict on speed."""
        names: dict[str, list[str]] = {}
        changes: list[tuple[float, str]] = []
        for *earlier, last in self._rows:
            name, now = f"{last.title} ({last.group.label})", last.group
            if last.number < len(self.runs):
                kind = "Not in the latest run"
            elif not earlier:
                kind = "Only in the latest run"
            elif (before := earlier[-1].group).obstacle:
                kind = "Not comparable"
            elif now.obstacle:
                kind = "Stopped working"
            elif differences := _differences(now, before):
                kind = f"Not comparable ({listed(differences)})"
            else:
                changes.append((_quotient(now, before), name))
                continue
            names.setdefault(kind, []).append(name)
        detail = [f"{kind}: {listed(found, most=3)}." for kind, found in sorted(names.items(), reverse=True)]
        if changes:
            largest = sorted(changes, key=lambda change: -abs(log(change[0])))[:3]
            detail += [
                f"Largest changes: {listed(f'{name} {figure(by)}× the time' for by, name in largest)}.",
                "The machine alone can do that between separate runs; `stepmark gate` measures a change.",
            ]
        question = "Did speed change since the run before?"
        if stopped := names.get("Stopped working"):
            return Answer(question, f"{len(stopped):,} stopped working", "warn", " ".join(detail))
        return Answer(question, "Not measured" if changes else "Not comparable", "plain", " ".join(detail))

    def charts(self, palette: Palette) -> Iterator[Chart]:
        dated = all(created(run.results) for run in self.runs)
        for title, sightings in grouped(self.sightings, lambda s: s.title).items():
            when = {s.number: created(s.run.results) if dated else s.number for s in sightings}
            if len(when) < 2:
                continue
            redefined = len({s.group.cells[0].spec_hash for s in sightings}) > 1
            note = "The spec changed between runs." if redefined else ""
            chart = Chart(f"{title}: step time", note)
            with chart_axes(chart, "UTC" if dated else "run", "milliseconds a step") as axes:
                plot_step_times(axes, chart, [(when[s.number], s.group) for s in sightings], palette)
                _time_axis(axes, dated)
            yield chart
            metric = sightings[-1].workload.metric
            scored = [(s, fmean(values)) for s in sightings if (values := s.group.scores(metric))]
            if scored and not sightings[-1].group.random_data:
                chart = Chart(f"{title}: {metric}", note)
                with chart_axes(chart, "UTC" if dated else "run") as axes:
                    for pen, points in grouped(scored, lambda pair: palette.pen(pair[0].group)).items():
                        x: list = [when[s.number] for s, _ in points]
                        axes.plot(x, [value for _, value in points], marker="o", **chart.use(pen))
                    log_if_wide(axes, "y", [value for _, value in scored])
                    _time_axis(axes, dated)
                yield chart


def _time_axis(axes: Axes, dated: bool) -> None:
    if dated:
        locator = AutoDateLocator(timezone.utc, minticks=2, maxticks=5)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator, timezone.utc))
    else:
        axes.locator_params("x", integer=True)


def _quotient(now: SeedGroup, before: SeedGroup) -> float:
    assert now.step_seconds and before.step_seconds
    return now.step_seconds / before.step_seconds


def _differences(now: SeedGroup, before: SeedGroup) -> list[str]:
    """What else than a change of the code is known to differ."""
    facts: dict[str, Callable[[Cell], object]] = {
        "machines": lambda cell: cell.machine,
        "specs": lambda cell: cell.spec_hash,
        "thread counts": lambda cell: cell.threads,
        "cards": lambda cell: cell.device_name,
        "settings": lambda cell: frozenset(item for item in cell.choices.items() if item[0].isupper()),
    }
    return [
        f"different {what}"
        for what, fact in facts.items()
        if set(map(fact, now.timed)) != set(map(fact, before.timed))
    ]


def _against(sighting: Sighting, base: Sighting | None) -> TableEntry:
    entry, group = step_time(sighting.group), sighting.group
    if base is None or sighting is base or group.obstacle:
        return entry
    notes = [
        f"{figure(_quotient(group, base.group))}× the time",
        *_differences(group, base.group),
        entry.note,
    ]
    return replace(entry, note=" · ".join(filter(None, notes)))


def _score(sighting: Sighting, first: Sighting, metric: str) -> TableEntry | None:
    entry, group = score(sighting.group, metric), sighting.group
    notes = {
        "target missed": any(cell.target_met is False for cell in group.cells),
        "parity mismatch": group.parity == "mismatch",
    }
    tone = "bad" if any(notes.values()) else ""
    raw = [any(cell.has_raw_residual for cell in each.group.cells) for each in (sighting, first)]
    notes["defined differently"] = metric == "residual" and raw[0] != raw[1]
    notes["different specs"] = group.cells[0].spec_hash != first.group.cells[0].spec_hash
    words = [text for text, applies in notes.items() if applies]
    return entry and replace(entry, note=" · ".join(filter(None, [entry.note, *words])), tone=tone)
