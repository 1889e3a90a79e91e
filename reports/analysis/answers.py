"""The four questions of a run answered in plain words, and the cells that need attention."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stepmark.reports.analysis.comparisons import RANKED_MODE, Ranking, rankings
from stepmark.reports.analysis.workloads import Workload, backends_of, grouped
from stepmark.reports.text import counted, interval, listed, metric_value, number, target_in_words, times
from stepmark.suite.records.results import Cell
from stepmark.suite.stats.ratios import FEWEST_PAIRS


@dataclass(frozen=True)
class Answer:
    question: str
    headline: str
    tone: str
    detail: str


@dataclass(frozen=True)
class Trouble:
    """Something wrong with, or missing from, some cells of one workload."""

    workload: Workload
    where: str
    kind: str
    reason: str

    @property
    def tone(self) -> str:
        return "warn" if self.kind in ("unsupported", "parity unchecked") else "bad"


def answers(workloads: list[Workload]) -> list[Answer]:
    return [_agreement(workloads), _speed(workloads), _targets(workloads), _exports(workloads)]


def _cells(workloads: list[Workload], chosen: Callable[[Cell], object]) -> list[Cell]:
    return [cell for workload in workloads for cell in workload.cells if chosen(cell)]


def _names(cells: list[Cell]) -> str:
    return listed((f"{cell.title} ({cell.backend})" for cell in cells), most=4)


def _agreement(workloads: list[Workload]) -> Answer:
    question = "Do the frameworks agree?"
    wrong = _cells(workloads, lambda cell: cell.parity.status == "mismatch")
    right = _cells(workloads, lambda cell: cell.status == "ok" and cell.parity.status == "ok")
    unchecked = _cells(workloads, lambda cell: cell.status == "ok" and cell.parity.status == "unchecked")
    ran = counted(len(right) + len(wrong) + len(unchecked), "cell")
    detail = f"The float64 reference is matched to within rounding in {len(right):,} of {ran}."
    if unchecked:
        detail += f" Not checked: {_names(unchecked)}."
    if wrong:
        return Answer(question, "No", "bad", f"Different numbers in {_names(wrong)}. {detail}")
    if not right:
        return Answer(question, "Not checked", "warn", "No cell was checked against the float64 reference.")
    if unchecked:
        return Answer(question, "Partly checked", "warn", detail)
    backends = backends_of(right)
    if len(backends) == 1:
        return Answer(question, f"Only {backends[0]} ran", "plain", detail)
    backends = backends_of(_cells(workloads, lambda cell: cell.status != "unsupported"))
    if partial := [
        b.name for b in workloads if len({g.backend for g in b.groups if g.parity}) < len(backends)
    ]:
        detail += f" Not run under every framework: {listed(partial, most=4)}."
        headline = "Not compared" if len(partial) == len(workloads) else "Yes, where they ran"
        return Answer(question, headline, "warn", detail)
    return Answer(question, "Yes", "good", detail)


def _speed(workloads: list[Workload]) -> Answer:
    question = "Which is faster?"
    everything = rankings(workloads)
    ranked = [ranking for ranking in everything if ranking.ratios]
    unranked = listed((ranking.name for ranking in everything if not ranking.ratios), most=4)
    if not ranked:
        needs = (
            f"No ratio was measured. That takes sound {RANKED_MODE} cells of two frameworks that took turns "
            f"in one run, in {FEWEST_PAIRS} or more fresh processes."
        )
        return Answer(question, "Not ranked", "plain", needs)
    by_winner = grouped(ranked, lambda ranking: ranking.winner)
    ties = by_winner.pop(None, [])
    sentences = [_wins(str(winner), won) for winner, won in by_winner.items()]
    if ties:
        sentences.append(f"No clear difference on {listed((ranking.name for ranking in ties), most=4)}.")
    if unranked:
        sentences.append(f"Not ranked: {unranked}.")
    if len(by_winner) == 1:
        [(winner, won)] = by_winner.items()
        headline = f"{winner}, on {len(won)} of {len(ranked)}" if len(everything) > 1 else str(winner)
    else:
        headline = "It depends on the model" if by_winner else "No clear difference"
    return Answer(question, headline, "plain", " ".join(sentences))


def _wins(winner: str, won: list[Ranking]) -> str:
    leads = sorted((min(ranking.ratios, key=lambda r: r.ratio) for ranking in won), key=lambda r: r.ratio)
    if len(won) == 1:
        return f"{winner} is {times(leads[0])} as fast ({interval(leads[0])}) on {won[0].name}."
    names = listed((ranking.name for ranking in won), most=7)
    return f"{winner} is {times(leads[0])} to {times(leads[-1])} as fast on {names}."


def _unfinished(workloads: list[Workload], finished: Callable[[Cell], object]) -> list[Cell]:
    """One cell for each training that was meant to get this far, and broke off or was left out."""
    return [
        cells[0]
        for workload in workloads
        for cells in grouped(workload.cells, lambda cell: (cell.backend, cell.device, cell.seed)).values()
        if not any(map(finished, cells)) and any(cell.status != "unsupported" for cell in cells)
    ]


def _targets(workloads: list[Workload]) -> Answer:
    question = "Were the targets met?"
    met = _cells(workloads, lambda cell: cell.target_met)
    missed = _cells(workloads, lambda cell: cell.target_met is False)
    with_target = [workload for workload in workloads if workload.target]
    unfinished = _unfinished(with_target, lambda cell: cell.target_met is not None)
    total = len(met) + len(missed) + len(unfinished)
    detail = f"Met in {len(met):,} of {counted(total, 'training')}, on data that was not trained on."
    if unfinished:
        detail += f" Not trained to the end: {_names(unfinished)}."
    if missed:
        return Answer(question, "No", "bad", f"Missed by {_names(missed)}. {detail}")
    if unfinished:
        return Answer(question, "Partly" if met else "Not known", "warn", detail)
    if not met:
        return Answer(question, "None to meet", "plain", "No model that has a target was trained.")
    return Answer(question, "Yes", "good", detail)


def _exports(workloads: list[Workload]) -> Answer:
    question = "Do the exports hold?"
    good = [cell.onnx for cell in _cells(workloads, bool) if cell.onnx and cell.onnx.status == "ok"]
    broken = _cells(workloads, lambda cell: cell.onnx and cell.onnx.status != "ok")
    absent = _unfinished(workloads, lambda cell: cell.onnx)
    files = counted(len(good) + len(broken), "ONNX file")
    detail = f"Verified against the trained model: {len(good):,} of {files}."
    if errors := [onnx.max_error for onnx in good if onnx.max_error is not None]:
        detail += f" Their largest error is {number(max(errors), 2)} of the output's scale."
    if absent:
        detail += f" Not exported: {_names(absent)}."
    if broken:
        return Answer(question, "No", "bad", f"Wrong or failed: {_names(broken)}. {detail}")
    if not good:
        return Answer(question, "Nothing exported", "plain", "No cell got as far as an ONNX file.")
    return Answer(question, "Partly", "warn", detail) if absent else Answer(question, "Yes", "good", detail)


def troubles_of(workloads: list[Workload]) -> list[Trouble]:
    """The worst first. Seeds with the same trouble share an entry."""
    found = []
    for workload in workloads:
        several_seeds = len({cell.seed for cell in workload.cells}) > 1
        for group in workload.groups:
            troubles = [(trouble, cell) for cell in group.cells for trouble in _troubles(workload, cell)]
            for (kind, reason), same in grouped(troubles, lambda pair: pair[0]).items():
                seeds = listed(str(cell.seed) for _, cell in same)
                where = (
                    f"{group.label}, seed{'s' * (len(same) > 1)} {seeds}" if several_seeds else group.label
                )
                found.append(Trouble(workload, where, kind, reason or "no reason was recorded"))
    return sorted(found, key=lambda trouble: trouble.tone != "bad")


def _troubles(workload: Workload, cell: Cell) -> Iterator[tuple[str, str | None]]:
    if cell.status != "ok":
        yield cell.status, cell.reason
    if cell.parity.status == "mismatch":
        first = next((check.where for check in cell.parity.checks if not check.passed), None)
        yield "parity mismatch", cell.parity.reason or first
    elif cell.parity.status == "unchecked" and cell.status == "ok":
        yield "parity unchecked", cell.parity.reason
    if cell.target_met is False:
        metrics = cell.metrics or {}
        reached = listed(f"{name} {metric_value(metrics.get(name))}" for name in workload.target or metrics)
        worst = f". The worst residual is that of {cell.worst_residual}" if cell.residuals else ""
        yield "target missed", f"reached {reached}; the target is {target_in_words(workload.target)}{worst}"
    if cell.onnx and cell.onnx.status != "ok":
        error = cell.onnx.max_error and f"off by {number(cell.onnx.max_error)} of the output's scale"
        yield f"export {cell.onnx.status}", cell.onnx.reason or error or None
