"""Draws the pictures that stepmark.suite.measure.plot_data stores."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.image import imsave

from stepmark.reports.analysis.workloads import Workload, grouped
from stepmark.reports.render import model_tables
from stepmark.reports.render.charts import GREY, Chart, Palette, Pen, chart_axes, plain_ticks
from stepmark.reports.text import number
from stepmark.suite.aliases import Array

Picture = dict[str, Any]
Drawn = list[tuple[Pen, Picture]]


@dataclass(frozen=True)
class Classes:
    label: str
    names: list[str]
    confusion: list[list[tuple[int, float]]]  # each count with its share of the row
    images: list[tuple[str, str, str]]  # base64 PNG, true label, predicted label
    note: str


@dataclass
class Learnt:
    note: str = ""
    charts: list[Chart] = field(default_factory=list)
    classes: list[Classes] = field(default_factory=list)
    weights: pd.DataFrame = field(default_factory=pd.DataFrame)


def learnt(workload: Workload, palette: Palette) -> Learnt | None:
    """One picture for each backend, all from the first seed that has any."""
    pictured = [(group, cell) for group in workload.groups for cell in group.cells if cell.picture]
    if not pictured:
        return None
    seed = min(cell.seed for _, cell in pictured)
    by_backend = grouped((pair for pair in pictured if pair[1].seed == seed), lambda pair: pair[0].backend)
    drawn = [(palette.pen(group), cell.picture or {}) for (group, cell), *_ in by_backend.values()]
    try:
        first = drawn[0][1]
        found = Learnt(
            f"What was learnt is shown for seed {seed}."
            if any(cell.seed != seed for _, cell in pictured)
            else ""
        )
        if first["kind"] == "classes":
            found.classes = [_classes(pen.label, picture) for pen, picture in drawn]
            return found
        draw = {"curve": _fit, "scatter": _fit, "solution_1d": _curves, "solution_2d": _maps}[first["kind"]]
        found.charts = [chart for index in range(len(first["outputs"])) for chart in draw(drawn, index)]
        found.weights = model_tables.weights(workload, seed)
        if first["output_count"] > len(first["outputs"]):
            found.note += f" Only the first {len(first['outputs'])} of {first['output_count']} outputs."
        return found
    except (LookupError, TypeError, ValueError) as error:
        # A picture is free-form in the file, and a damaged one should not cost the rest of the report.
        return Learnt(f"The stored picture could not be drawn: {error!r}")


def _floats(values: list[float | None]) -> Array:
    return np.array(values, dtype=float)


def _fit(drawn: Drawn, index: int) -> Iterator[Chart]:
    first = drawn[0][1]
    name, true = first["outputs"][index]["name"], _floats(first["outputs"][index]["true"])
    if first["kind"] == "curve":
        chart = Chart(f"The fit to {name}", "Dots are test data.")
        with chart_axes(chart, first["input"], name) as axes:
            axes.plot(_floats(first["x"]), true, "o", color=GREY, alpha=0.5, markeredgewidth=0)
            for width, (pen, picture) in zip(_widths(drawn), drawn, strict=True):
                predicted = _floats(picture["outputs"][index]["predicted"])
                axes.plot(_floats(picture["curve_x"]), predicted, linewidth=width, **chart.use(pen))
    else:
        chart = Chart(f"Predicted against true {name}", "On test data. A perfect fit lies on the grey line.")
        with chart_axes(chart, "true", "predicted") as axes:
            axes.plot(*[[np.nanmin(true), np.nanmax(true)]] * 2, color=GREY, linewidth=0.8)
            for width, (pen, picture) in zip(_widths(drawn), drawn, strict=True):
                output = picture["outputs"][index]
                dots = {"color": chart.use(pen)["color"], "markersize": 1 + width, "markeredgewidth": 0}
                axes.plot(_floats(output["true"]), _floats(output["predicted"]), "o", **dots)
    yield chart


def _widths(drawn: Drawn) -> list[float]:
    return [3.6, *[1.3] * (len(drawn) - 1)]


def _curves(drawn: Drawn, index: int) -> Iterator[Chart]:
    first = drawn[0][1]
    name = first["outputs"][index]["name"]
    for part, title in (
        ("predicted", f"The solution {name}"),
        ("error", f"Error in {name}: learnt minus true"),
    ):
        if part in first["outputs"][index]:
            chart = Chart(title)
            with chart_axes(chart, first["variables"][0]) as axes:
                for width, (pen, picture) in zip(_widths(drawn), drawn, strict=True):
                    values = _floats(picture["outputs"][index][part])
                    axes.plot(_floats(picture["x"]), values, linewidth=width, **chart.use(pen))
            yield chart


def _maps(drawn: Drawn, index: int) -> Iterator[Chart]:
    pen, first = drawn[0]
    name = first["outputs"][index]["name"]
    held = (
        f"{variable} = {low:g}" if low == high else f"{variable} from {low:g} to {high:g}"
        for variable, (low, high) in first["slice"].items()
    )
    where = f" At {', '.join(held)}." if first["slice"] else ""
    values = _floats(first["outputs"][index]["predicted"])
    yield _map(Chart(f"The solution {name}", f"From {pen.label}.{where}"), first, values, cmap="viridis")
    for pen, picture in drawn:
        output = picture["outputs"][index]
        if "error" in output:
            errors = _floats(output["error"])
            limit = np.nanmax(np.abs(errors), initial=0) or 1
            chart = Chart(
                f"Error in {name}: {pen.label}", f"At most {number(output['largest_error'])}.{where}"
            )
            yield _map(chart, picture, errors, cmap="RdBu_r", vmin=-limit, vmax=limit)


def _map(chart: Chart, picture: Picture, values: Array, **colours: Any) -> Chart:
    x, y = _floats(picture["x"]), _floats(picture["y"])
    with chart_axes(chart, picture["variables"][0], picture["variables"][1], right=0.8) as axes:
        axes.grid(False)
        image: Any
        if picture["grid"]:
            image = axes.pcolormesh(x, y, values.reshape(len(x), len(y)).T, rasterized=True, **colours)
        else:
            image = axes.scatter(x, y, c=values, s=9, linewidths=0, rasterized=True, **colours)
        bar = axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)))
        plain_ticks(bar.ax.yaxis)
    return chart


def _classes(label: str, picture: Picture) -> Classes:
    names = picture["classes"]
    notes = {
        "It counts every position that has a label.": picture.get("by_position"),
        f"The {len(names)} commonest of {picture['class_count']:,} classes.": picture["class_count"]
        > len(names),
    }
    return Classes(
        label,
        names,
        [
            [(int(count), count / (sum(row) or 1)) for count in row]
            for _, row in zip(names, picture["confusion"], strict=True)
        ],
        [(_png(image), image["true"], image["predicted"]) for image in picture["images"]],
        " ".join(note for note, applies in notes.items() if applies),
    )


def _png(image: Picture) -> str:
    pixels = np.frombuffer(b64decode(image["pixels"]), np.uint8).reshape(image["shape"])
    png = BytesIO()
    imsave(
        png, np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy(), format="png", metadata={"Software": ""}
    )
    return b64encode(png.getvalue()).decode()
