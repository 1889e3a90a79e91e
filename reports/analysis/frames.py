"""Results as tidy DataFrames."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stepmark.reports.analysis.workloads import is_timed
from stepmark.suite.records.results import Cell, Results
from stepmark.suite.storage.results_file import read_results

KEYS = ["model", "variant", "backend", "mode", "device", "seed"]
# Types are stated, so that a column keeps its type where it is empty or has gaps.
_KEY_TYPES = dict.fromkeys(KEYS, "string") | {"seed": "int64"}
_CELL_TYPES = {
    **dict.fromkeys(["status", "reason", "parity"], "string"),
    **dict.fromkeys(["step_seconds", "compile_seconds", "train_seconds", "seconds_to_target"], "float64"),
    "target_met": "boolean",
    **dict.fromkeys(["peak_memory_bytes", "peak_device_memory_bytes", "threads"], "Int64"),
    "onnx": "string",
    "onnx_max_error": "float64",
    "onnx_size_bytes": "Int64",
    **dict.fromkeys(
        ["onnx_path", "onnx_provider", "choices", "device_name", "machine", "spec_hash"], "string"
    ),
}
_STEP_TYPES = {"block": "int64", "seconds": "float64"}
_HISTORY_TYPES = {
    "step": "int64",
    **dict.fromkeys(["seconds", "loss", "metric"], "float64"),
    "metric_name": "string",
}
_PARITY_TYPES = {
    **dict.fromkeys(["quantity", "layer", "where"], "string"),
    "error": "float64",
    "rounding": "float64",
    "passed": "bool",
}
_INFERENCE_TYPES = {
    "runtime": "string",
    "provider": "string",
    "form": "string",
    "threads": "Int64",
    "batch": "int64",
    "calls": "int64",
    **dict.fromkeys(["median_seconds", "p99_seconds", "rows_per_second"], "float64"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    """Every frame starts with model, variant, backend, mode, device and seed, and can be joined on them."""

    cells: pd.DataFrame  # one row a cell; a column for each metric, and "set.KEY" for each swept value
    steps: pd.DataFrame  # one row a timed block
    history: pd.DataFrame  # one row a point of a learning curve
    parity: pd.DataFrame  # one row a compared quantity
    inference: pd.DataFrame  # one row a runtime and batch size

    @classmethod
    def of(cls, results: Results) -> Frames:
        cells = results.cells
        metric_names = {spec_hash: model.metric for spec_hash, model in results.models.items()}
        steps = ((c, {"block": i, "seconds": s}) for c in cells for i, s in enumerate(c.step_seconds))
        history = (
            (cell, vars(point) | {"metric_name": metric_names.get(cell.spec_hash)})
            for cell in cells
            for point in cell.history
        )
        parity = ((c, asdict(check) | {"passed": check.passed}) for c in cells for check in c.parity.checks)
        inference = (
            (cell, vars(timing) | latency(timing.seconds, timing.batch))
            for cell in cells
            for timing in cell.inference
            if timing.seconds
        )
        return cls(
            cells_frame(cells),
            _frame(steps, _STEP_TYPES),
            _frame(history, _HISTORY_TYPES),
            _frame(parity, _PARITY_TYPES),
            _frame(inference, _INFERENCE_TYPES),
        )

    def __repr__(self) -> str:
        sizes = (f"{field.name}: {len(getattr(self, field.name)):,} rows" for field in fields(self))
        return f"Frames({', '.join(sizes)})"

    def _repr_html_(self) -> str:
        preview = self.cells[[*KEYS, "status", "parity", "step_seconds", "target_met", "onnx"]]
        # The class keeps a notebook from typesetting a "$" in a name as mathematics.
        return f"<p>{self!r}</p>{preview.to_html(max_rows=60, classes='tex2jax_ignore mathjax_ignore')}"


def load_results(path: str | PathLike[str]) -> Frames:
    """Reads a results file, or the results.json in a run's folder."""
    return Frames.of(read_results(Path(path)))


def latency(seconds: Sequence[float], batch: int) -> dict[str, float]:
    """The 99th percentile is one of the calls, so it is the slowest where there are fewer than 100."""
    return {
        "calls": len(seconds),
        "median_seconds": float(np.median(seconds)),
        "p99_seconds": float(np.percentile(seconds, 99, method="inverted_cdf")),
        "rows_per_second": batch * len(seconds) / sum(seconds) if sum(seconds) else np.nan,
    }


def settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def cells_frame(cells: Sequence[Cell]) -> pd.DataFrame:
    frame = _frame(((cell, _cell_row(cell)) for cell in cells), _CELL_TYPES)
    metrics = pd.DataFrame([cell.metrics or {} for cell in cells], dtype="float64")
    swept = pd.DataFrame([cell.variant for cell in cells]).add_prefix("set.")
    return pd.concat([frame, metrics, swept], axis="columns")


def _cell_row(cell: Cell) -> dict[str, Any]:
    onnx = {f"onnx_{name}": value for name, value in vars(cell.onnx).items()} if cell.onnx else {}
    return (vars(cell) | onnx) | {
        "parity": cell.parity.status,
        "step_seconds": np.mean(cell.step_seconds) if is_timed(cell) else None,
        "onnx": onnx.get("onnx_status"),
        "choices": settings(cell.choices),
    }


def _frame(rows: Iterable[tuple[Cell, dict[str, Any]]], types: dict[str, str]) -> pd.DataFrame:
    records = [
        [
            cell.model,
            settings(cell.variant),
            cell.backend,
            cell.mode,
            cell.device,
            cell.seed,
            *map(row.get, types),
        ]
        for cell, row in rows
    ]
    return pd.DataFrame(records, columns=[*KEYS, *types]).astype(_KEY_TYPES | types)
