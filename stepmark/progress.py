"""What the terminal shows while a run goes on."""

from statistics import fmean
from time import monotonic

from rich.console import Console
from rich.live import Live
from rich.text import Text

from stepmark.reports.text import duration
from stepmark.suite.results import Cell, Progress

_COLOURS = {"ok": "green", "met": "green", "unsupported": "yellow", "unchecked": "yellow"}


class Silent:
    def working(self, cell: Cell, doing: str) -> None:
        pass

    def progress(self, cell: Cell, steps: int, point: Progress | None) -> None:
        pass

    def finished(self, cell: Cell) -> None:
        pass

    def exported(self, cell: Cell) -> None:
        pass


def name(cell: Cell) -> str:
    device, seed = " gpu" if cell.device == "gpu" else "", f" seed {cell.seed}" if cell.seed else ""
    return f"{cell.title} {cell.backend} {cell.mode}{device}{seed}"


def status(word: str) -> tuple[str, str]:
    return word, _COLOURS.get(word, "bold red")


class Terminal:
    """Draws only when it is told something, so that no thread of ours runs beside a timed block."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._shown = monotonic()

    def __enter__(self) -> "Terminal":
        if self._console.is_terminal:
            self._live.start()
            self._live.update(Text("starting workers", "dim"), refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def working(self, cell: Cell, doing: str) -> None:
        self._live.update(Text(f"{name(cell)}: {doing}", "dim"), refresh=self._console.is_terminal)
        self._shown = monotonic()

    def progress(self, cell: Cell, steps: int, point: Progress | None) -> None:
        if point and monotonic() - self._shown > (0.5 if self._console.is_terminal else 15):
            doing = f"step {point.step:,} of {steps:,}, loss {point.loss:.3g}, {point.seconds:.1f} s"
            self.working(cell, doing)
            if not self._console.is_terminal:
                self._print(cell, doing)

    def _print(self, cell: Cell, *parts: str | tuple[str, str]) -> None:
        self._console.print(Text.assemble(f"{name(cell):<34} ", *parts), soft_wrap=True)

    def finished(self, cell: Cell) -> None:
        self._live.update(Text(""))
        if cell.status != "ok":
            self._print(cell, status(cell.status), f": {cell.reason}")
            return
        parts: list[str | tuple[str, str]] = [
            f"{duration(fmean(cell.step_seconds)):>9} a step   parity ",
            status(cell.parity.status),
        ]
        if cell.target_met is not None:
            parts += ["   target ", status("met" if cell.target_met else "missed")]
        self._print(cell, *parts)

    def exported(self, cell: Cell) -> None:
        assert cell.onnx
        if cell.onnx.status != "ok":
            self._print(cell, "ONNX ", status(cell.onnx.status), f": {cell.onnx.reason}")
