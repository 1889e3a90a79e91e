"""stepmark report"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from stepmark.reports.analysis.merging import merge, separate_runs
from stepmark.reports.render.terminal import print_summary
from stepmark.reports.render.write import write_reports
from stepmark.runs.folders import RESULTS
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Results
from stepmark.suite.storage.results_file import read_results, write_results


def _seen_from(out: Path, results: Results, folder: Path) -> Results:
    """The same results, with paths that lead from `out` to their files."""

    def moved(path: str | None) -> str | None:
        return path and os.path.relpath(folder / path, out)

    cells = [
        replace(
            cell,
            weights=moved(cell.weights),
            log=moved(cell.log),
            onnx=cell.onnx and replace(cell.onnx, path=moved(cell.onnx.path)),
        )
        for cell in results.cells
    ]
    return replace(results, cells=cells)


def report(sources: Sequence[Path], out: Path | None) -> None:
    named = (source / RESULTS if source.is_dir() else source for source in sources)
    files = list({file.resolve(): file for file in named}.values())
    out = out or (files[0].parent if len(files) == 1 else Path("report"))
    labels = [file.absolute().parent.name if file.name == RESULTS else file.stem for file in files]
    if len(set(labels)) < len(labels):
        labels = [str(file) for file in files]
    runs = [
        (label, _seen_from(out, read_results(file), file.parent))
        for label, file in zip(labels, files, strict=True)
    ]
    if not any(results.cells for _, results in runs):
        raise InputError(f"{files[0]}: holds no cells")
    console = Console(highlight=False, markup=False, emoji=False)
    merged = merge(runs) if len(separate_runs(runs)) == 1 else None
    if (out / RESULTS).exists():
        # A run's report may be made anew, but neither it nor the results make way for another's.
        own = [merged] if merged and len(runs) > 1 else [results for _, results in runs]
        if _seen_from(out, read_results(out / RESULTS), out) not in own:
            raise InputError(f"{out}: holds other results already; choose another --out")
    if merged:
        if len(runs) > 1:
            write_results(merged, out / RESULTS)
        print_summary(merged, console)
    write_reports(runs, out)
    console.print(f"\nReport: {out / 'report.html'}", soft_wrap=True)
