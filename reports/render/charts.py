"""Small matplotlib charts as inline SVG. Titles and legends are HTML, so that they wrap on a phone."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from stepmark.reports.analysis.workloads import SeedGroup
from stepmark.reports.text import one_line

GREY = "#8792a2"
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_STYLE = {
    "svg.fonttype": "none",  # text stays text, in any script that the reader's browser has a font for
    "text.parse_math": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "lines.linewidth": 1.4,
    "lines.markersize": 3.5,
    **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 0),
    **dict.fromkeys(["xtick.color", "ytick.color", "axes.labelcolor"], "#5a6575"),
}


@dataclass(frozen=True)
class Pen:
    label: str
    colour: str
    dashes: tuple[float, ...] = ()

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}


@dataclass(frozen=True)
class Palette:
    """A backend has one colour all over the page; its mode and device decide the dashes."""

    backends: Sequence[str]

    def pen(self, group: SeedGroup) -> Pen:
        dashes = {
            (True, True): (),
            (True, False): (4, 2),
            (False, True): (1, 1),
            (False, False): (5, 1.5, 1, 1.5),
        }
        return Pen(
            group.label + (" (parity mismatch)" if group.parity == "mismatch" else ""),
            _COLOURS[self.backends.index(group.backend) % len(_COLOURS)],
            dashes[group.device == "cpu", group.mode != "eager"],
        )


@dataclass
class Chart:
    title: str
    note: str = ""
    legend: list[Pen] = field(default_factory=list)
    svg: Markup = field(default_factory=Markup)

    def use(self, pen: Pen) -> dict[str, Any]:
        if pen not in self.legend:
            self.legend.append(pen)
        return pen.line


@contextmanager
def chart_axes(
    chart: Chart, x_label: str, y_label: str = "", left: float = 0.14, right: float = 0.96
) -> Iterator[Axes]:
    """Yields axes, and leaves what was drawn on them in `chart.svg`."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # Missing glyphs are the browser's to find, and a flat or empty series still draws.
        warnings.simplefilter("ignore", UserWarning)
        figure = Figure(figsize=(3.6, 2.2))
        # Fixed margins: working them out would draw every chart twice.
        left += 0.03 * bool(y_label)
        axes = figure.add_axes((left, 0.18, right - left, 0.79))
        axes.set_xlabel(short(x_label, 50))
        axes.set_ylabel(short(y_label, 30))
        axes.xaxis.set_label_coords(0.5, -0.13)
        axes.yaxis.set_label_coords(-0.16, 0.5)
        for axis in (axes.xaxis, axes.yaxis):
            plain_ticks(axis)
        yield axes
        svg = StringIO()
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    chart.svg = _inline(svg.getvalue())


def short(text: str, most: int) -> str:
    text = one_line(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def tick_text(value: float, _position: object = None) -> str:
    if value == 0 or 1e-3 <= abs(value) < 1e6:
        return f"{value:,.6g}"
    mantissa, exponent = f"{value:.4e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def plain_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(tick_text))


def log_if_wide(axes: Axes, which: str, values: Sequence[float | None]) -> None:
    """Makes the axis logarithmic where the values are positive and span a factor of ten."""
    numbers = np.array(values, dtype=float)
    numbers = numbers[np.isfinite(numbers)]
    if not numbers.size or numbers.min() <= 0 or numbers.max() < 10 * numbers.min():
        return
    axes.set(**{f"{which}scale": "log"})
    span = numbers.max() / numbers.min()
    subs = (1, 2, 5) if span < 30 else (1, 3) if span < 300 else (1,)
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(subs=subs, numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(tick_text))


def _inline(document: str) -> Markup:
    """Drops the prologue, the page-wide style, the groups' ids (the same in every chart) and idle digits."""
    svg = re.sub(r"<style.*?</style>", "", document[document.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r"<(?:path|use) [^>]*>", lambda tag: re.sub(r"(\.\d\d)\d+|\s(?=\s)", r"\1", tag[0]), svg)
    return Markup(re.sub(r">\s+<", "><", svg))
