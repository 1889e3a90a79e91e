"""Several results files: shards become one run, and runs that hold the same cells stay apart."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from stepmark.reports.analysis.comparisons import backend_ratios
from stepmark.reports.text import listed
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Results

Labelled = tuple[str, Results]
_SHARD = re.compile(r"--shard[= ](\d{1,6})/(\d{1,6})")


@dataclass(frozen=True, eq=False)
class MergedRun:
    """Files that hold no cell twice, and their merged results."""

    label: str
    files: Sequence[Labelled]
    results: Results

    @property
    def commands(self) -> list[str]:
        commands = (results.command for _, results in self.files if results.command)
        return list(dict.fromkeys(shlex.join(["stepmark", *c[c[0] == "stepmark" :]]) for c in commands))

    @property
    def missing_shards(self) -> str:
        shards = {(int(i), int(n)) for command in self.commands for i, n in _SHARD.findall(command)}
        expected = max((n for _, n in shards), default=0)
        return f"{len(shards)} of {expected}" if len(shards) < expected else ""


def created(results: Results) -> datetime | None:
    try:
        return datetime.fromisoformat(results.created).astimezone(timezone.utc)
    except ValueError:
        return None


def _oldest_first(files: Sequence[Labelled]) -> list[Labelled]:
    """Keeps the given order where a file has no date."""
    dated = all(created(results) for _, results in files)
    return sorted(files, key=lambda file: str(created(file[1])) if dated else "")


def separate_runs(files: Sequence[Labelled]) -> list[MergedRun]:
    """Oldest first. A file joins the run before it, unless that holds one of its cells already."""
    batches: list[list[Labelled]] = []
    held: set[object] = set()
    for label, results in _oldest_first(files):
        keys = {cell.key for cell in results.cells}
        if not batches or held & keys:
            batches.append([])
            held.clear()
        batches[-1].append((label, results))
        held |= keys
    return [
        MergedRun(listed((label for label, _ in batch), most=3), batch, merge(batch)) for batch in batches
    ]


def merge(runs: Sequence[Labelled]) -> Results:
    """One Results of files that share no cell. A cell's paths stay relative to its own file's folder."""
    if not runs:
        raise InputError("no results to report")
    merged = Results(
        stepmark=listed(results.stepmark for _, results in runs),
        created=_oldest_first(runs)[0][1].created,
        command=_common_command(runs),
        complete=all(results.complete for _, results in runs),
    )
    holders: dict[object, str] = {}
    for label, results in runs:
        names = {}
        for name, machine in results.machines.items():
            names[name] = name
            # Two files may give one id to different machines, which must not then be taken for one.
            while merged.machines.setdefault(names[name], machine) != machine:
                names[name] += "+"
        merged.models |= results.models
        for cell in results.cells:
            if cell.key in holders:
                raise InputError(
                    f"{holders[cell.key]} and {label} both hold {cell.title} ({cell.backend}, {cell.mode}, "
                    f"{cell.device}, seed {cell.seed}), so they can be compared but not merged"
                )
            holders[cell.key] = label
            merged.cells.append(replace(cell, machine=names.get(cell.machine, cell.machine)))
    merged.comparisons = backend_ratios(merged)
    return merged


def _common_command(runs: Sequence[Labelled]) -> list[str]:
    """The unsharded command, where the files' commands differ in nothing else."""
    if len(runs) == 1:
        return list(runs[0][1].command)
    commands = {tuple(shlex.split(_SHARD.sub("", shlex.join(results.command)))) for _, results in runs}
    return list(commands.pop()) if len(commands) == 1 else []
