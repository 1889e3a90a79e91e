"""report.html in a real browser."""

from contextlib import contextmanager
from dataclasses import replace

import made_up
import pytest
from browsing import OVERFLOW
from made_up import cell, results, trained

from stepmark.reports.render import write
from stepmark.suite.records.results import Check, LayerRow, Parity, Progress, Results

pytest_plugins = ["browsing"]

A4_TEXT_WIDTH = 688


@contextmanager
def opened(browser, folder, *runs):
    """The page at a phone's width. It may fetch nothing, log nothing and not scroll sideways."""
    write.write_reports([(f"run-{number}", run) for number, run in enumerate(runs)], folder)
    address, requests, messages = (folder / "report.html").as_uri(), [], []
    with browser.new_context(viewport={"width": 400, "height": 800}, offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror"):
            page.on(event, lambda message: messages.append(str(message)))
        page.goto(address)
        assert page.evaluate(OVERFLOW) == 0
        yield page
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert messages == []


def test_the_default_report_is_small_complete_and_prints(browser, tmp_path):
    with opened(browser, tmp_path, made_up.suite()) as page:
        assert (tmp_path / "report.html").stat().st_size < 3e6
        assert page.locator(".answer strong").all_inner_texts() == ["Yes", "alpha, on 4 of 7", "Yes", "Yes"]
        assert page.locator("#model-1 figure > b").all_inner_texts() == [
            "Training loss against steps",
            "Training loss against time",
            "Test mse against steps",
            "Test mse against time",
            "Spread of step times",
            "The fit to u",
        ]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [28] * 40
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert page.locator("main > :last-child pre").inner_text() == "stepmark run"
        assert "could not be drawn" not in page.content()
        page.set_viewport_size({"width": 1280, "height": 720})
        assert page.locator("table").first.bounding_box()["y"] < 400
        page.emulate_media(media="print")
        page.set_viewport_size({"width": A4_TEXT_WIDTH, "height": 1000})
        assert page.evaluate(OVERFLOW) == 0


def test_failed_and_unsupported_cells_are_shown_with_their_reasons(browser, tmp_path):
    run = made_up.troubled()
    with opened(browser, tmp_path, run) as page:
        reasons = [c.reason or c.parity.reason or c.onnx.reason for c in run.cells[1:]]
        for reason in reasons:
            box = page.get_by_text(reason).bounding_box()
            assert box["x"] + box["width"] <= 400
        assert "as fast" not in page.inner_text("body")


def test_users_text_stays_text(browser, tmp_path):
    name = '=<i id="planted">模型</i></svg>|$\\x$&amp;{{1}}"' + "long" * 30
    cells = [
        trained(
            name,
            name,
            seed=0,
            variant={name: f"{kind}{name}"},
            picture=made_up.picture(kind, name),
            choices={name: name},
            versions={name: name},
        )
        for kind in ("curve", "classes", "solution_2d")
    ]
    run = results(*cells, cell("other", status="failed", reason=name), command=["run", name])
    run.models[f"hash-{name}"].description = name
    with opened(browser, tmp_path, run) as page:
        assert page.locator("#planted").count() == 0
        assert page.locator("#model-1 h2").inner_text() == cells[0].title
        assert page.locator("#model-1 svg text", has_text="模型</i></svg>|$\\x$").count() > 0
        assert page.locator("pre").inner_text() == f"stepmark run '{name}'"


def test_sweeps_devices_and_several_runs(browser, tmp_path):
    def sweep(slowdown, created):
        cells = [
            cell(step=slowdown * step, variant={"batch": batch}, spec_hash=str(batch), device=device)
            for batch in (256, 16)
            for device, step in (("cpu", 1e-5 * batch), ("gpu", 4e-4))
        ]
        return results(*cells, created=created)

    with opened(
        browser, tmp_path, sweep(2, "2026-03-09T08:00:00Z"), sweep(1, "2026-03-02T08:00:00Z")
    ) as page:
        assert page.locator(".answer strong").last.inner_text() == "Not measured"
        chart = page.locator("figure", has_text="line: step time against batch")
        assert chart.locator(".key").all_inner_texts() == ["alpha compiled", "alpha compiled on gpu"]
        assert {"16", "256"} <= set(chart.locator("svg text").all_text_contents())
        assert "Mar" in page.locator("figure", has_text="line [batch=16]: step time").text_content()
        assert "6.40×" in page.inner_text("body")


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([Results()], "0 cells"),
        ([replace(results(trained()), models={}, machines={})], "Test mse against steps"),
        ([results(trained(picture={"kind": "curve"}))], "could not be drawn"),
        ([results(trained(history=[Progress(1, 0.0, float("inf"), None)]))], "Training loss against time"),
        ([results(trained(), created="")] * 2, "line: step time"),
        ([results(trained())] * 2, "line: mse"),
    ],
    ids=["empty", "no model", "damaged picture", "diverged", "no dates", "one date"],
)
def test_sparse_results_still_make_a_page(browser, tmp_path, runs, expected):
    with opened(browser, tmp_path, *runs) as page:
        assert expected in page.inner_text("body")


def test_models_past_the_limit_keep_their_tables(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MAX_CHARTED_MODELS", 1)
    with opened(browser, tmp_path, results(cell(), cell("second"))) as page:
        assert page.locator("#model-2 figure").count() == 0
        assert "1.00 ms" in page.inner_text("#model-2")
        assert "for the first 1 model only" in page.inner_text("#model-2")


def test_a_deep_modules_page_folds_its_layers_and_marks_random_data(browser, tmp_path):
    names = [f"<b>blocks</b>.{number}.attention.output.dense" for number in range(500)]
    checks = [Check("output", name, name, 1e-3 if name == names[321] else 1e-6, 1e-5) for name in names]
    run = results(trained(parity=Parity("mismatch", "off", checks), target_met=None))
    (model,) = run.models.values()
    model.layers, model.random_data = [LayerRow(name, "dense", [64, 8], 72) for name in names], True
    with opened(browser, tmp_path, run) as page:
        shown = page.locator(".layers tbody tr:visible")
        assert shown.count() == 10 and names[321] in shown.last.inner_text()
        assert "random data: means nothing" in page.inner_text("#model-1")
        assert "Test mse" not in page.inner_text("#model-1") and not page.locator(".layers b").count()
        page.click("#model-1 summary")
        assert shown.count() == 510 and page.evaluate(OVERFLOW) == 0
    assert "random data" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "cells.csv").read_text().splitlines()[0].endswith(",random_data")
