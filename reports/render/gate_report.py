"""The gate's verdict for the terminal, a pull request, a CI server and a browser."""

from __future__ import annotations

import json
import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

from stepmark.reports import text
from stepmark.reports.render.pages import render
from stepmark.suite.errors import ExitCode
from stepmark.suite.files import replacing
from stepmark.suite.storage.gate_results import Benchmark, Gate

TITLES = {"pass": "Pass", "regression": "Regression", "inconclusive": "No verdict", "error": "Error"}
IDENTICAL = "No difference between the sides was named or found."
_HEADER = ["Benchmark", "Verdict", "Change", "Interval", "Threshold", "Base", "Head", "Pairs"]
_TONES = {ExitCode.OK: "good", ExitCode.NO_VERDICT: "warn"}


def change(ratio: float | None) -> str:
    if ratio is None:
        return text.MISSING
    return f"{ratio - 1:+.1%}" if ratio < 3 else f"{text.number(ratio)}×"


def _interval(benchmark: Benchmark) -> str:
    return " to ".join(map(change, benchmark.interval)) if benchmark.interval else text.MISSING


def verdict(benchmark: Benchmark) -> str:
    failed = [f"{check.subject} failed" for check in benchmark.checks if not check.passed]
    return ", ".join([benchmark.verdict, *["redefined"] * benchmark.redefined, *dict.fromkeys(failed)])


def headline(gate: Gate) -> str:
    counts = Counter(map(verdict, gate.benchmarks))
    counts.update("not compared" for _ in gate.not_compared)
    return gate.reason or "; ".join(f"{count} {name}" for name, count in counts.items())


def _row(benchmark: Benchmark) -> list[str]:
    return [
        *(benchmark.name, verdict(benchmark), change(benchmark.ratio), _interval(benchmark)),
        f"{benchmark.threshold_percent:g}%",
        *map(text.duration, (benchmark.base_seconds, benchmark.head_seconds)),
        str(len(benchmark.pairs) or text.MISSING),
    ]


def remarks(benchmark: Benchmark) -> list[str]:
    """What a reader needs to know beyond the table."""
    return [
        *([benchmark.reason] if benchmark.reason else []),
        *["the spec differs between the sides"] * benchmark.redefined,
        *(f"{check.subject}: {check.detail}" for check in benchmark.checks if not check.passed),
        *(
            f"{part.name} grew from {text.duration(part.base_seconds)} to {text.duration(part.head_seconds)}"
            " a step, under the profiler"
            for part in benchmark.grew
        ),
    ]


def _sections(gate: Gate) -> list[tuple[str, list[str]]]:
    differences = [f"{each.subject}: {each.base} → {each.head}" for each in gate.differences]
    sections = [
        *((benchmark.name, remarks(benchmark)) for benchmark in gate.benchmarks),
        ("Not compared", [f"{name}: {why}" for name, why in gate.not_compared.items()]),
        ("Skipped on both sides", [f"{name}: {why}" for name, why in gate.skipped.items()]),
        ("What differed (base → head)", differences or [IDENTICAL] * bool(gate.benchmarks)),
    ]
    return [(title, lines) for title, lines in sections if lines]


def time_line(benchmark: Benchmark) -> str:
    measured = f"  {change(benchmark.ratio)} ({_interval(benchmark)})" if benchmark.interval else ""
    return text.one_line(benchmark.name) + f": {verdict(benchmark)}{measured}"


def terminal(gate: Gate) -> str:
    lines = [time_line(benchmark) for benchmark in gate.benchmarks]
    for title, entries in _sections(gate):
        lines += ["", text.one_line(title), *(f"  {text.one_line(entry)}" for entry in entries)]
    return "\n".join([*lines, "", f"{TITLES[gate.verdict]}: {text.one_line(headline(gate))}"])


def markdown(gate: Gate) -> str:
    blocks = [f"## stepmark gate: {TITLES[gate.verdict]}", text.markdown(headline(gate))]
    if gate.benchmarks:
        blocks.append(text.markdown_table(_HEADER, map(_row, gate.benchmarks)))
    for title, entries in _sections(gate):
        blocks += [f"### {text.markdown(title)}", "\n".join(f"- {text.markdown(each)}" for each in entries)]
    return "\n\n".join(blocks) + "\n"


def junit(gate: Gate) -> str:
    """Whatever makes the command exit with another code than 0 is a failure or an error here too."""
    suite = ElementTree.Element("testsuite", name="stepmark gate", time=f"{gate.seconds:.3f}")

    def add(name: str, kind: str | None, message: str, details: list[str]) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname="stepmark.gate", name=name)
        if kind:
            ElementTree.SubElement(case, kind, message=message).text = "\n".join(details)
        else:
            ElementTree.SubElement(case, "system-out").text = "\n".join([message, *details])

    kinds = {ExitCode.OK: None, ExitCode.CHECK_FAILED: "failure"}
    for benchmark in gate.benchmarks:
        add(benchmark.name, kinds.get(benchmark.exit_code, "error"), time_line(benchmark), remarks(benchmark))
    for name, why in gate.not_compared.items():
        add(name, "error", f"not compared: {why}", [])
    for name, why in gate.skipped.items():
        add(name, "skipped", why, [])
    if gate.reason:
        add("gate", "error", gate.reason, [])
    suite.set("tests", str(len(suite)))
    for attribute, kind in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{kind}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return text.printable(ElementTree.tostring(root, encoding="unicode")) + "\n"


def _place(benchmark: Benchmark, ratio: float) -> float:
    """Where a ratio lies on the benchmark's own axis, from 0 to 100, with no change at 40."""
    assert benchmark.ratio
    reach = max(3 * benchmark.threshold_percent / 100, 1.6 * abs(benchmark.ratio - 1))
    return round(min(max(40 + 60 * (ratio - 1) / reach, 0), 100), 1)


def page(gate: Gate) -> str:
    return render(
        "gate.html",
        gate=gate,
        title=TITLES[gate.verdict],
        command=shlex.join(gate.command),
        identical=IDENTICAL,
        headline=headline(gate),
        tone=lambda code: _TONES.get(code, "bad"),
        verdict=verdict,
        change=change,
        interval=_interval,
        place=_place,
    )


def write_gate(gate: Gate, folder: Path) -> None:
    contents = {
        "gate.json": json.dumps(asdict(gate)),
        "gate.md": markdown(gate),
        "gate.xml": junit(gate),
        "gate.html": page(gate),
    }
    for name, content in contents.items():
        with replacing(folder / name) as draft:
            draft.write_text(content, encoding="utf-8")
