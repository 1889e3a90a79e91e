"""A run's work on this machine: each spec and seed in turn, and then the later rounds of timing."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stepmark.runs import selection
from stepmark.runs.cell_groups import CellGroup
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Listener
from stepmark.runs.rounds import LaterRounds
from stepmark.settings.options import Options
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Cell
from stepmark.suite.spec import Spec

Job = tuple[Spec, int]


def jobs(specs: Sequence[Spec], options: Options) -> list[Job]:
    """Shards share out models and seeds, so cells that are compared with each other stay together."""
    units = list(dict.fromkeys((spec.name, seed) for spec in specs for seed in range(options.seeds)))
    number, count = options.shard or (1, 1)
    if not (own := set(sorted(units)[number - 1 :: count])):
        raise InputError(
            f"--shard {number}/{count}: selects nothing; there are {len(units)} models times seeds"
        )
    return [(spec, seed) for spec in specs for seed in range(options.seeds) if (spec.name, seed) in own]


def run_here(
    work: Sequence[Job],
    options: Options,
    folder: Path,
    earlier: Mapping[Any, Cell],
    keep: Callable[..., None],
    listener: Listener,
) -> None:
    """One group's exports overlap with the next one's start. Nothing runs beside what is timed."""
    with WorkerPool(options) as pool:
        slots = selection.slots(pool)
        later_rounds, previous = LaterRounds(pool, keep, listener), None
        for spec, seed in work:
            group = CellGroup(pool, spec, seed, slots, folder, earlier, keep, listener)
            if not group.is_done:
                group.prepare()
                group.wait()
                if previous:
                    previous.finish()
                group.measure()
                group.export()
                previous = group
            later_rounds.add(spec, seed, group.cells)
        if previous:
            previous.finish()
        later_rounds.run()
