"""stepmark parity"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepmark.runs import selection
from stepmark.runs.cell_groups import blank_cell
from stepmark.runs.cells import CellRun
from stepmark.runs.local import jobs
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Terminal, name, status, teller
from stepmark.settings.options import Options
from stepmark.suite.errors import ExitCode, InputError
from stepmark.suite.measure.parity import closeness
from stepmark.suite.records.results import Cell, Check
from stepmark.suite.spec import Spec

MOST_ROWS = 20


def parity(specs: Sequence[Spec], options: Options, weights: Path | None) -> ExitCode:
    console = Console(highlight=False)
    cells: list[Cell] = []
    with WorkerPool(options) as pool, Terminal(console) as terminal:
        slots = selection.slots(pool)
        for spec, seed in jobs(specs, options):
            for cell in _checked(pool, spec, seed, slots, weights, terminal):
                cells.append(cell)
                show(cell, console)
    if missing := selection.absent(cells, options):
        raise InputError("\n".join(missing))
    return selection.exit_code(cells, options)


def _checked(
    pool: WorkerPool,
    spec: Spec,
    seed: int,
    slots: Sequence[selection.Slot],
    weights: Path | None,
    terminal: Terminal,
) -> Iterator[Cell]:
    """To save memory, only the next cell's worker starts while one is checked."""

    def starting(slot: selection.Slot) -> tuple[CellRun, Future[None]]:
        run = CellRun(pool, blank_cell(spec, seed, slot, pool.options), None)
        return run, pool.meanwhile(run.start)

    upcoming = map(starting, slots)
    following = next(upcoming, None)
    problem = pool.draw(spec, seed, weights)
    judge = Judge(pool, problem, teller(terminal, f"{spec.name}: computing the reference"))
    while following:
        run, start = following
        start.result()
        following = next(upcoming, None)
        if run.cell.status == "ok":
            run.check(problem, judge, teller(terminal, name(run.cell)), thorough=True)
        run.close()
        yield run.cell


def _worst(checks: Sequence[Check]) -> list[Check]:
    """In their own order. The first that failed is always among them, since the rest may follow from it."""
    failed = [check for check in checks if not check.passed]
    ranked = dict.fromkeys(map(id, [*failed[:1], *sorted(checks, key=closeness, reverse=True)]))
    shown = list(ranked)[:MOST_ROWS]
    return [check for check in checks if id(check) in shown]


def show(cell: Cell, console: Console) -> None:
    word, reason = (
        (cell.parity.status, cell.parity.reason) if cell.status == "ok" else (cell.status, cell.reason)
    )
    console.print(Text.assemble((f"{name(cell)}: ", "bold"), status(word)), soft_wrap=True)
    table = Table(
        "worst case of each quantity", "off by", "rounding explains", "", box=None, header_style="dim"
    )
    table.columns[0].overflow = "fold"  # a module's names can be long
    checks = cell.parity.checks
    for check in _worst(checks):
        error = "no number" if check.error is None else f"{check.error:.1e}"
        table.add_row(
            Text(check.where),
            error,
            f"{check.rounding:.1e}",
            Text(*status("ok" if check.passed else "mismatch")),
        )
    if table.rows:
        console.print(table)
    if len(checks) > MOST_ROWS:
        failed = sum(not check.passed for check in checks)
        console.print(
            f"These are the worst {MOST_ROWS} of {len(checks):,} checks, of which {failed:,} failed."
        )
    console.print(Text(f"{reason}\n" if reason else ""), soft_wrap=True)
