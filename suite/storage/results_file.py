"""Reading and writing results.json."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from stepmark.suite.errors import InputError
from stepmark.suite.files import replacing
from stepmark.suite.records.results import FORMAT, Results

_RESULTS = TypeAdapter(Results)


def write_results(results: Results, path: Path) -> None:
    with replacing(path) as draft:
        draft.write_bytes(_RESULTS.dump_json(results))


def read_results(path: Path) -> Results:
    """Reads a results file, or the results.json in a run's folder."""
    if path.is_dir():
        path = path / "results.json"
    try:
        raw: Any = from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: damaged, or not JSON: {error}") from error
    if not (isinstance(raw, dict) and isinstance(raw.get("format"), int) and "cells" in raw):
        raise InputError(f"{path}: not a stepmark results file: it needs the keys 'format' and 'cells'")
    if raw["format"] > FORMAT:
        raise InputError(
            f"{path}: has format {raw['format']}, and this stepmark reads up to {FORMAT}; upgrade stepmark"
        )
    try:
        results = _RESULTS.validate_python(raw)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    for cell, stored in zip(results.cells, raw["cells"], strict=True):
        if "stock" not in stored:  # in such files, only compiled cells had any settings
            cell.stock = cell.mode == "eager"
    return results
