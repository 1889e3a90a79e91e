"""How long reports take to build and how large they are, beside pandas' own HTML of the same results.

    python benchmarks/report_size.py results/RUN

The run's cells are also repeated under other model names, and under other seeds, up to 1,000 cells.
"""

import sys
import tempfile
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from time import perf_counter

from stepmark.suite.records.results import Results
from stepmark.suite.storage.results_file import read_results

CELLS = 1000


def repeated(run: Results, as_seeds: bool) -> Results:
    copies = (
        replace(cell, seed=cell.seed + CELLS * i) if as_seeds else replace(cell, model=f"{cell.model}-{i}")
        for i in count()
        for cell in run.cells
    )
    return replace(run, cells=list(islice(copies, CELLS)))


def main(path: Path) -> None:
    run = read_results(path)
    start = perf_counter()
    from stepmark.reports.analysis.frames import Frames
    from stepmark.reports.render.write import write_reports

    print(f"imports: {perf_counter() - start:.1f} s")
    cases = {"the run": run, "more models": repeated(run, False), "more seeds": repeated(run, True)}
    for name, results in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            start = perf_counter()
            write_reports([(name, results)], Path(folder))
            seconds = perf_counter() - start
            megabytes = Path(folder, "report.html").stat().st_size / 1e6
        start = perf_counter()
        for frame in vars(Frames.of(results)).values():
            frame.to_html()
        ratio = seconds / (perf_counter() - start)
        print(
            f"{name}: {len(results.cells)} cells, {megabytes:.2f} MB, {seconds:.1f} s, {ratio:.2f}× to_html"
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
