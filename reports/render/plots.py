"""Charts of speed and progress: learning curves, the spread of step times, and sweeps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from stepmark.reports.analysis.frames import settings
from stepmark.reports.analysis.workloads import SeedGroup, Workload, grouped
from stepmark.reports.render.charts import (
    GREY,
    Chart,
    Palette,
    Pen,
    chart_axes,
    log_if_wide,
    short,
    tick_text,
)

MAX_CURVES = 10  # seeds of one group
MAX_DOTS = 60  # blocks of one group


def learning_curves(workload: Workload, palette: Palette) -> Iterator[Chart]:
    histories = [
        (palette.pen(group), cell.history)
        for group in workload.groups
        for cell in group.cells[:MAX_CURVES]
        if cell.history
    ]
    several_seeds = len(histories) > len({pen for pen, _ in histories})
    for field, name in (("loss", "Training loss"), ("metric", f"Test {workload.metric}")):
        curves = [(pen, [p for p in history if getattr(p, field) is not None]) for pen, history in histories]
        values = [getattr(point, field) for _, points in curves for point in points]
        if not values or (field == "metric" and workload.groups[0].random_data):
            continue
        bound = workload.target.get(workload.metric) if field == "metric" else None
        for along, against, label in (("step", "steps", "step"), ("seconds", "time", "seconds of training")):
            chart = Chart(f"{name} against {against}", "One line a seed." if several_seeds else "")
            with chart_axes(chart, label) as axes:
                for index, (pen, points) in enumerate(curves):
                    # Frameworks that agree draw one curve: the first is wider, to show under the rest.
                    width = 0.9 if several_seeds else 3.6 if index == 0 and along == "step" else 1.3
                    x, y = ([getattr(point, part) for point in points] for part in (along, field))
                    axes.plot(x, y, linewidth=width, marker="o" if len(x) == 1 else "", **chart.use(pen))
                if bound is not None:
                    axes.axhline(bound, linewidth=1, **chart.use(Pen("target", GREY, (3, 2))))
                if workload.metric != "accuracy" or field == "loss":
                    log_if_wide(axes, "y", [*values, bound])
            yield chart


def step_spread(workload: Workload, palette: Palette) -> Iterator[Chart]:
    groups = [group for group in workload.groups if group.timed]
    if not groups:
        return
    chart = Chart("Spread of step times", "A dot is one timed block, a bar the mean.")
    if any(group.obstacle for group in groups):
        chart.note += " Grey: parity mismatch."
    everything: list[float] = []
    labels = [short(group.label, 26) for group in groups]
    with chart_axes(chart, "milliseconds a step", left=0.05 + 0.017 * max(map(len, labels))) as axes:
        for row, group in enumerate(groups):
            blocks = 1e3 * np.sort([seconds for cell in group.timed for seconds in cell.step_seconds])
            blocks = blocks[np.linspace(0, len(blocks) - 1, min(len(blocks), MAX_DOTS)).round().astype(int)]
            heights = row + np.random.default_rng(0).uniform(-0.2, 0.2, len(blocks))
            colour = GREY if group.obstacle else palette.pen(group).colour
            axes.plot(blocks, heights, "o", color=colour, alpha=0.45, markeredgewidth=0)
            axes.plot([1e3 * (group.step_seconds or 0)] * 2, [row - 0.33, row + 0.33], color=colour)
            everything += blocks.tolist()
        axes.set_yticks(range(len(groups)), labels)
        axes.set_ylim(len(groups) - 0.4, -0.6)
        _scale_times(axes, "x", everything)
    yield chart


def _scale_times(axes: Axes, which: str, times: Sequence[float]) -> None:
    """A linear axis of times starts at zero, so that a small difference looks small."""
    log_if_wide(axes, which, times)
    if times and (axes.get_xscale() if which == "x" else axes.get_yscale()) == "linear":
        axes.set(**{f"{which}lim": (0, 1.08 * max(times))})


def plot_step_times(
    axes: Axes, chart: Chart, points: Sequence[tuple[Any, SeedGroup]], palette: Palette
) -> None:
    """One line for each backend, mode and device, through the groups whose speed counts."""
    sound = [(x, group) for x, group in points if not group.obstacle]
    times: list[float] = []
    for line in grouped(sound, lambda point: point[1].key).values():
        line.sort(key=lambda point: point[0])
        milliseconds = [1e3 * (group.step_seconds or 0) for _, group in line]
        axes.plot([x for x, _ in line], milliseconds, marker="o", **chart.use(palette.pen(line[0][1])))
        times += milliseconds
    _scale_times(axes, "y", times)
    if len({cell.machine for _, group in sound for cell in group.timed}) > 1:
        chart.note += " The points come from different machines."
    if any(group.parity == "mismatch" for _, group in points):
        chart.note += " Cells with a parity mismatch are left out."


def sweeps(workloads: list[Workload], palette: Palette) -> Iterator[Chart]:
    """Step time against each swept value, with the other swept values held still."""
    lines: dict[tuple[str, str, str], list[tuple[Any, SeedGroup]]] = {}
    for workload in workloads:
        model, variant = workload.cells[0].model, workload.cells[0].variant
        for key, value in variant.items():
            others = settings({name: held for name, held in variant.items() if name != key})
            lines.setdefault((model, key, others), []).extend((value, group) for group in workload.groups)
    for (model, key, others), points in lines.items():
        labels = list(dict.fromkeys(str(value) for value, _ in points))
        if len(labels) < 2:
            continue
        chart = Chart(f"{model}: step time against {key}", f"With {others}." if others else "")
        with chart_axes(chart, key, "milliseconds a step") as axes:
            if all(type(value) in (int, float) for value, _ in points):
                values = sorted({value for value, _ in points})
                plot_step_times(axes, chart, points, palette)
                log_if_wide(axes, "x", values)
                if len(values) <= 6 and axes.get_xscale() == "log":
                    axes.set_xticks(values, map(tick_text, values))
            else:
                plot_step_times(axes, chart, [(labels.index(str(v)), group) for v, group in points], palette)
                axes.set_xticks(
                    range(len(labels)), [short(label, max(48 // len(labels), 4)) for label in labels]
                )
        yield chart
