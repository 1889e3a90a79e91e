"""Cells sorted into workloads, and within those into groups that differ only by seed."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from statistics import fmean
from typing import TypeVar

from stepmark.suite.records.results import Cell, Model, Results
from stepmark.suite.stats.ratios import without_extremes

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def is_timed(cell: Cell) -> bool:
    samples = [cell.step_seconds, *(each.step_seconds for each in cell.rounds)]
    return cell.status == "ok" and all(blocks and all(0 < s < inf for s in blocks) for blocks in samples)


@dataclass(eq=False)
class SeedGroup:
    """One backend, mode and device; one cell for each seed."""

    backend: str
    mode: str
    device: str
    cells: list[Cell]
    random_data: bool = False  # then its metrics mean nothing

    @property
    def key(self) -> tuple[str, str, str]:
        return (self.backend, self.mode, self.device)

    @property
    def label(self) -> str:
        return f"{self.backend} {self.mode}{self.where}"

    @property
    def where(self) -> str:
        return "" if self.device == "cpu" else f" on {self.device}"

    @cached_property
    def timed(self) -> list[Cell]:
        return [cell for cell in self.cells if is_timed(cell)]

    @cached_property
    def trained(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.metrics is not None]

    @property
    def parity(self) -> str | None:
        """The worst over the seeds; None where nothing ran."""
        if any(cell.parity.status == "mismatch" for cell in self.cells):
            return "mismatch"
        statuses = {cell.parity.status for cell in self.cells if cell.status == "ok"}
        return "unchecked" if "unchecked" in statuses else "ok" if statuses else None

    @property
    def obstacle(self) -> str | None:
        """Why this group's speed is compared with nothing. One seed's mismatch discredits them all."""
        if self.parity == "mismatch":
            return "parity mismatch"
        if self.timed:
            return None
        return next((cell.status for cell in self.cells if cell.status != "ok"), "not timed")

    @cached_property
    def step_seconds(self) -> float | None:
        seeds = [fmean(cell.step_seconds) for cell in self.timed]
        return fmean(without_extremes(seeds, float)) if seeds else None

    def scores(self, metric: str) -> list[float]:
        return [cell.metrics[metric] for cell in self.cells if cell.metrics and metric in cell.metrics]

    def mean(self, figure: Callable[[Cell], float | None]) -> float | None:
        values = [value for cell in self.timed if (value := figure(cell)) is not None]
        return fmean(values) if values else None


@dataclass(eq=False)
class Workload:
    """One model with one set of swept values and one spec hash."""

    name: str
    anchor: str
    model: Model | None
    groups: list[SeedGroup]

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for group in self.groups for cell in group.cells]

    @property
    def metric(self) -> str:
        if self.model:
            return self.model.metric
        return next((name for cell in self.cells for name in cell.metrics or {}), "metric")

    @property
    def target(self) -> dict[str, float]:
        return self.model.target if self.model else {}

    def find(self, backend: str, mode: str, device: str) -> SeedGroup | None:
        return next((group for group in self.groups if group.key == (backend, mode, device)), None)


def workloads_of(results: Results) -> list[Workload]:
    by_spec = grouped(results.cells, lambda cell: (cell.title, cell.spec_hash))
    definitions = Counter(title for title, _ in by_spec)
    backends = backends_of(results.cells)
    workloads = []
    for index, ((title, spec_hash), cells) in enumerate(by_spec.items(), start=1):
        cells.sort(key=lambda c: (c.device, backends.index(c.backend), c.mode == "compiled", c.seed))
        by_setup = grouped(cells, lambda cell: (cell.backend, cell.mode, cell.device))
        name = title if definitions[title] == 1 else f"{title} (spec {spec_hash[:8]})"
        model = results.models.get(spec_hash)
        groups = [
            SeedGroup(*setup, seeds, bool(model and model.random_data)) for setup, seeds in by_setup.items()
        ]
        workloads.append(Workload(name, f"model-{index}", model, groups))
    return workloads


def backends_of(cells: Iterable[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.backend for cell in cells))
