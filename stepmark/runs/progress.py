"""What the terminal shows while a run goes on."""

import threading
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from stepmark.reports.text import one_line
from stepmark.suite.records.results import Cell, Progress

_COLOURS = {"ok": "green", "met": "green", "unsupported": "yellow", "unchecked": "yellow"}
# Seconds between two signs of life. They are rare, so as to take no measurable share of a timed block.
TERMINAL_PERIOD, LOG_PERIOD = 1.0, 15.0


class Listener(Protocol):
    def working(self, doing: str) -> None: ...

    def progress(self, cell: Cell, steps: int, point: Progress | None) -> None: ...

    def finished(self, cell: Cell) -> None: ...

    def exported(self, cell: Cell) -> None: ...


class Silent:
    def working(self, doing: str) -> None:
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


def teller(listener: Listener, subject: str) -> Callable[[str], None]:
    """Passes on how far one piece of work has come."""
    listener.working(subject)
    return lambda phrase: listener.working(f"{subject}, {phrase}")


def status(word: str) -> tuple[str, str]:
    return word, _COLOURS.get(word, "bold red")


class Terminal:
    """Shows what is going on: on a terminal in a line that is redrawn, in a log after each silence."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._doing = "starting workers"
        self._began = self._printed = monotonic()
        self._ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Terminal":
        if self._console.is_terminal:
            self._live.start()
        self._show()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._heartbeat.join()
        self._live.stop()

    def _beat(self) -> None:
        while not self._ended.wait(TERMINAL_PERIOD):
            self._show()

    def _show(self) -> None:
        minutes, seconds = divmod(int(monotonic() - self._began), 60)
        line = Text(f"[{minutes}:{seconds:02}] {one_line(self._doing)}", "dim")
        if self._console.is_terminal:
            self._live.update(line, refresh=True)
        elif monotonic() - self._printed >= LOG_PERIOD:
            self._printed = monotonic()
            self._console.print(line, soft_wrap=True)

    def working(self, doing: str) -> None:
        self._doing = doing

    def progress(self, cell: Cell, steps: int, point: Progress | None) -> None:
        if point:
            self.working(f"{name(cell)}: step {point.step:,} of {steps:,}, loss {point.loss:.3g}")

    def _print(self, cell: Cell, *parts: str | tuple[str, str]) -> None:
        self._printed = monotonic()
        self._console.print(Text.assemble(f"{name(cell):<34} ", *parts), soft_wrap=True)

    def finished(self, cell: Cell) -> None:
        if cell.status != "ok":
            self._print(cell, status(cell.status), f": {cell.reason}")
            return
        # No step time yet: one process can be several times slower than the next.
        parts: list[str | tuple[str, str]] = ["parity ", status(cell.parity.status)]
        if cell.target_met is not None:
            parts += ["   target ", status("met" if cell.target_met else "missed")]
        self._print(cell, *parts)

    def exported(self, cell: Cell) -> None:
        assert cell.onnx
        if cell.onnx.status != "ok":
            self._print(cell, "ONNX ", status(cell.onnx.status), f": {cell.onnx.reason}")
