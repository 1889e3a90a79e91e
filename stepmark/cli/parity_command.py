"""stepmark parity"""

from collections.abc import Sequence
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
from stepmark.suite.records.results import Cell
from stepmark.suite.spec import Spec
from stepmark.suite.storage.weights_file import with_weights


def parity(specs: Sequence[Spec], options: Options, weights: Path | None) -> ExitCode:
    console, cells = Console(highlight=False), []
    with WorkerPool(options) as pool, Terminal(console) as terminal:
        slots = selection.slots(pool)
        for spec, seed in jobs(specs, options):
            problem = with_weights(pool.draw(spec, seed), weights) if weights else pool.draw(spec, seed)
            runs = [CellRun(pool, blank_cell(spec, seed, slot, options), None) for slot in slots]
            starts = [pool.meanwhile(run.start) for run in runs]
            judge = Judge(pool, problem, teller(terminal, f"{spec.name}: computing the reference"))
            for run, start in zip(runs, starts, strict=True):
                start.result()
                if run.cell.status == "ok":
                    run.check(problem, judge, teller(terminal, name(run.cell)), thorough=True)
                run.close()
                cells.append(run.cell)
                _show(run.cell, console)
    if missing := selection.absent(cells, options):
        raise InputError("\n".join(missing))
    return selection.exit_code(cells, options)


def _show(cell: Cell, console: Console) -> None:
    word, reason = (
        (cell.parity.status, cell.parity.reason) if cell.status == "ok" else (cell.status, cell.reason)
    )
    console.print(Text.assemble((f"{name(cell)}: ", "bold"), status(word)), soft_wrap=True)
    table = Table(
        "worst case of each quantity", "off by", "rounding explains", "", box=None, header_style="dim"
    )
    for check in cell.parity.checks:
        error = "no number" if check.error is None else f"{check.error:.1e}"
        table.add_row(
            Text(check.where),
            error,
            f"{check.rounding:.1e}",
            Text(*status("ok" if check.passed else "mismatch")),
        )
    if table.rows:
        console.print(table)
    console.print(Text(f"{reason}\n" if reason else ""), soft_wrap=True)
