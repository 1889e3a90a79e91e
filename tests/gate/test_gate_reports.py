"""What the gate writes: users' names stay text, and the page works offline on a phone."""

import json
from xml.etree import ElementTree

import pytest
from browsing import OVERFLOW
from markdown_it import MarkdownIt

from stepmark.reports.render.gate_report import write_gate
from stepmark.suite.stats.verdicts import Pair
from stepmark.suite.storage.gate_results import Benchmark, Difference, Finding, Gate, Growth, Origin

pytest_plugins = ["browsing"]

NAME = "=测试|<b>&amp;</b>*x*[a](b)]]>" + "w" * 80


@pytest.fixture
def folder(tmp_path):
    pairs = [Pair(1, [1.0], [1.1], [0.0])] * 3
    benchmarks = [
        Benchmark(NAME, "slower", 1.1, (1.08, 1.12), 3, 1e-3, 1.1e-3, grew=[Growth(NAME, 1, 2)], pairs=pairs),
        Benchmark("crashed", "failed", reason=f"{NAME}\x1b\udc80"),
        Benchmark(
            "large", "same", 1.0, (0.99, 1.01), redefined=True, checks=[Finding("memory", False, NAME)]
        ),
        Benchmark("noisy", "inconclusive", 1.0, (0.0, 5e21)),
        Benchmark("added", "new"),
    ]
    gate = Gate(benchmarks=benchmarks, skipped={NAME: NAME}, differences=[Difference(NAME, NAME, "b")])
    gate.not_compared, gate.origins = {NAME: NAME}, [Origin(NAME, NAME, None)]
    gate.conclude()
    write_gate(gate, tmp_path)
    return tmp_path


def test_json(folder):
    record = json.loads((folder / "gate.json").read_text())
    assert (record["format"], record["verdict"]) == (1, "error")
    assert record["benchmarks"][0].items() >= {"name": NAME, "ratio": 1.1, "interval": [1.08, 1.12]}.items()


def test_junit(folder):
    suite = ElementTree.parse(folder / "gate.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["7", "2", "3", "1"]
    assert suite[0].get("name") == NAME
    assert suite[1].find("error").text.startswith(NAME)


def test_markdown(folder):
    parser = MarkdownIt().enable("table")
    html = parser.render((folder / "gate.md").read_text(encoding="utf-8"))
    tree = ElementTree.fromstring(f"<div>{html}</div>")
    rows = [[cell.text for cell in row] for row in tree.find("table/tbody")]
    assert rows[0] == [NAME, "slower", "+10.0%", "+8.0% to +12.0%", "3%", "1.00 ms", "1.10 ms", "3"]
    assert rows[2][1] == "same, redefined, memory failed"
    assert not {element.tag for element in tree.iter()} & {"b", "em", "a"}


def test_page(folder, browser):
    address, events = (folder / "gate.html").as_uri(), []
    with browser.new_context(viewport={"width": 400, "height": 800}, offline=True) as context:
        page = context.new_page()
        for kind in ("request", "console", "pageerror"):
            page.on(kind, events.append)
        page.goto(address)
        assert page.evaluate(OVERFLOW) == 0
        assert page.locator(".answer strong").inner_text() == "Error"
        assert page.locator("h3").all_inner_texts()[:3] == ["crashed", "noisy", NAME]
        assert "Not compared" in page.locator("h2").all_inner_texts()
        assert page.locator("details td").all_text_contents() == [NAME, NAME, "not loaded"]
        assert [event.url for event in events] == [address]
