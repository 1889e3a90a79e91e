"""Runs that hold the same cells: side by side, and over time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timezone
from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from stepmark.reports.answers import Answer
from stepmark.reports.charts import Chart, Palette, drawing, log_if_wide
from stepmark.reports.comparisons import compare
from stepmark.reports.groups import Benchmark, Group, benchmarks_of, grouped
from stepmark.reports.merging import Run, created
from stepmark.reports.plots import plot_step_times
from stepmark.reports.tables import Entry, Row, score, step_time, table, versions_of
from stepmark.reports.text import listed
from stepmark.suite.results import Results

MAX_COLUMNS = 6


@dataclass(frozen=True)
class Sighting:
    """One group in one run. Runs are numbered from 1, oldest first."""

    number: int
    run: Run
    benchmark: Benchmark
    group: Group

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
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.sightings = [
            Sighting(number, run, benchmark, group)
            for number, run in enumerate(runs, start=1)
            for benchmark in benchmarks_of(run.results)
            for group in benchmark.groups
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
                metric = trained[-1].benchmark.metric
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
        """The latest run against each cell's previous appearance."""
        names: dict[str, list[str]] = {}
        for *earlier, last in self._rows:
            if earlier and last.number == len(self.runs):
                verdict = _change(last.group, earlier[-1].group)
            else:
                verdict = (
                    "Only in the latest run" if last.number == len(self.runs) else "Not in the latest run"
                )
            names.setdefault(verdict, []).append(f"{last.title} ({last.group.label})")
        unchanged = names.pop("unchanged", [])
        detail = [
            f"{verdict}: {listed(found, most=3)}." for verdict, found in sorted(names.items(), reverse=True)
        ]
        detail.append(f"No clear change in {len(unchanged):,} of {len(self._rows):,}.")
        counts = [
            f"{len(names[v]):,} {v.lower()}" for v in ("Slower", "Faster", "Stopped working") if v in names
        ]
        headline = ", ".join(counts) or ("No clear change" if unchanged else "Not comparable")
        tone = "warn" if names.keys() & {"Slower", "Stopped working"} else "plain"
        return Answer("Did speed change since the run before?", headline, tone, " ".join(detail))

    def charts(self, palette: Palette) -> Iterator[Chart]:
        dated = all(created(run.results) for run in self.runs)
        for title, sightings in grouped(self.sightings, lambda s: s.title).items():
            when = {s.number: created(s.run.results) if dated else s.number for s in sightings}
            if len(when) < 2:
                continue
            redefined = len({s.group.cells[0].spec_hash for s in sightings}) > 1
            note = "The spec changed between runs." if redefined else ""
            chart = Chart(f"{title}: step time", note)
            with drawing(chart, "UTC" if dated else "run", "milliseconds a step") as axes:
                plot_step_times(axes, chart, [(when[s.number], s.group) for s in sightings], palette)
                _time_axis(axes, dated)
            yield chart
            metric = sightings[-1].benchmark.metric
            scored = [(s, fmean(values)) for s in sightings if (values := s.group.scores(metric))]
            if scored:
                chart = Chart(f"{title}: {metric}", note)
                with drawing(chart, "UTC" if dated else "run") as axes:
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


def _change(now: Group, before: Group) -> str:
    if now.obstacle and not before.obstacle:
        return "Stopped working"
    comparison = compare(now, before, any_machine=True, separate_runs=True)
    if comparison.ratio is None:
        return "Not comparable"
    if comparison.differences:
        return f"Not comparable ({listed(comparison.differences)})"
    return "Slower" if comparison.ratio.low > 1 else "Faster" if comparison.ratio.high < 1 else "unchanged"


def _against(sighting: Sighting, base: Sighting | None) -> Entry:
    entry = step_time(sighting.group)
    if base is None or sighting is base or sighting.group.obstacle:
        return entry
    comparison = compare(sighting.group, base.group, any_machine=True, separate_runs=True)
    ratio, change, tone = comparison.ratio, "", ""
    if ratio:
        change = f"{ratio.times} the time" if ratio.clear else "no clear change"
        change += f", {ratio.interval}"
        if ratio.clear and not comparison.differences:
            tone = "bad" if ratio.value > 1 else "good"
    return replace(entry, note=" · ".join(filter(None, [change, comparison.remark, entry.note])), tone=tone)


def _score(sighting: Sighting, first: Sighting, metric: str) -> Entry | None:
    entry, group = score(sighting.group, metric), sighting.group
    notes = {
        "target missed": any(cell.target_met is False for cell in group.cells),
        "parity mismatch": group.parity == "mismatch",
    }
    tone = "bad" if any(notes.values()) else ""
    notes["different specs"] = group.cells[0].spec_hash != first.group.cells[0].spec_hash
    words = [text for text, applies in notes.items() if applies]
    return entry and replace(entry, note=" · ".join(filter(None, [entry.note, *words])), tone=tone)
