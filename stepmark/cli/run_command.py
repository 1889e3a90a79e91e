"""stepmark run"""

from collections.abc import Sequence

from rich.console import Console

from stepmark.runner import run_and_report
from stepmark.runs import folders, selection
from stepmark.runs.progress import Terminal
from stepmark.settings.options import Options
from stepmark.suite.errors import ExitCode
from stepmark.suite.spec import Spec


def run(specs: Sequence[Spec], options: Options) -> ExitCode:
    console = Console(highlight=False, markup=False, emoji=False)
    selection.asked_slots(options)
    with folders.claimed(options.out, options.resume) as folder:
        try:
            with Terminal(console) as terminal:
                results = run_and_report(folder, specs, options, terminal)
        except (KeyboardInterrupt, OSError):
            hint = f"The finished cells are in {folder}. To go on: stepmark run --resume --out {folder}"
            Console(stderr=True).print(hint, markup=False, highlight=False, soft_wrap=True)
            raise
    from stepmark.reports.render.terminal import print_summary

    console.print()
    print_summary(results, console)
    console.print(f"\nReport: {folder / 'report.html'}", soft_wrap=True)
    selection.require_named(results.cells, options)
    return selection.exit_code(results.cells, options)
