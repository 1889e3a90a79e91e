"""Time and peak memory of loading a table, as a ratio to pandas.read_csv on the same file.

python benchmarks/tables.py [ROWS...]
"""

import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from stepmark.suite.data.tables import load_file

REPEATS = 9
# Each form: how a clean text is rewritten, and what pandas must be told to read it.
FORMS: dict[str, tuple[Callable[[str], str], dict[str, str]]] = {
    "clean": (str, {}),
    "semicolons": (lambda text: text.translate(str.maketrans(",.", ";,")), {"sep": ";", "decimal": ","}),
    "empty rows": (lambda text: text.replace("\n", "\n\n"), {}),
}


def table_text(rows: int) -> str:
    values = np.random.default_rng(0).uniform(0, 1000, (rows, 4))
    return "a,b,c,y\n" + ("%.2f,%.2f,%.2f,%.2f\n" * rows) % tuple(values.ravel().tolist())


def seconds(load: Callable[[], object]) -> float:
    start = time.perf_counter()
    load()
    return time.perf_counter() - start


def peak_megabytes(load: Callable[[], object]) -> float:
    tracemalloc.start()
    load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main(sizes: list[int]) -> None:
    print(f"{'form':<12}{'rows':>11}{'seconds':>9}{'× pandas':>10}{'peak MB':>9}{'× pandas':>10}")
    with TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for rows in sizes:
            text = table_text(rows)
            for form, (rewrite, options) in FORMS.items():
                path.write_text(rewrite(text))
                ours = partial(load_file, path, targets=["y"], inputs=None, classes=None)
                peer = partial(pd.read_csv, path, **options)
                taken, peer_taken = np.median(
                    [(seconds(ours), seconds(peer)) for _ in range(REPEATS)], axis=0
                )
                peak, peer_peak = peak_megabytes(ours), peak_megabytes(peer)
                print(
                    f"{form:<12}{rows:>11,}{taken:>9.2f}{taken / peer_taken:>10.1f}"
                    f"{peak:>9.0f}{peak / peer_peak:>10.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [100_000, 1_000_000])
