"""Merging and comparing files, and the formats other than the page."""

import csv
import subprocess
import sys
from dataclasses import replace
from io import StringIO
from xml.etree import ElementTree

import made_up
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import cell, results, trained
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from stepmark.reports import text
from stepmark.reports.analysis.frames import KEYS, Frames, load_results
from stepmark.reports.analysis.merging import merge, separate_runs
from stepmark.reports.render.terminal import print_summary
from stepmark.reports.render.trends import Trends
from stepmark.reports.render.write import write_reports
from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Parity, Results
from stepmark.suite.storage.results_file import write_results

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = st.text("\\`*_[]()<>|&;~$#!@:/.-+= \n1a中", min_size=1, max_size=12)


def day(number):
    return f"2026-03-{number:02}T12:00:00+00:00"


def shards(whole, created=1):
    return [
        (
            f"shard-{i}",
            replace(
                whole, cells=whole.cells[i::3], created=day(created), command=["run", "--shard", f"{i + 1}/3"]
            ),
        )
        for i in range(3)
    ]


def trends(*cells):
    return Trends(
        separate_runs([(f"r{i}", results(c, created=day(i))) for i, c in enumerate(cells, start=1)])
    )


def printed(run):
    console = Console(file=StringIO(), width=100)
    print_summary(run, console)
    return console.file.getvalue()


def test_shards_merge_into_exactly_the_unsharded_run():
    whole = made_up.suite(models=2, seeds=2)
    merged = merge(shards(whole))
    assert sorted(merged.cells, key=lambda c: c.key) == sorted(whole.cells, key=lambda c: c.key)
    assert replace(merged, cells=[]) == replace(whole, cells=[])


def test_files_that_share_a_cell_or_no_files_refuse_to_merge():
    with pytest.raises(InputError, match="one and two both hold line"):
        merge([("one", results(cell())), ("two", results(cell()))])
    with pytest.raises(InputError, match="no results"):
        merge([])


def test_two_machines_with_one_id_stay_two():
    other = results(cell(backend="beta"), machines={"m1": replace(made_up.MACHINE, processor="Another")})
    merged = merge([("one", results(cell())), ("two", other)])
    assert [merged.machines[c.machine].processor for c in merged.cells] == ["Made-up CPU", "Another"]


def test_two_sharded_runs_are_told_apart_by_date_and_a_missing_shard_is_noticed():
    whole = made_up.suite(models=1)
    earlier, later = separate_runs([*shards(whole, created=9)[:2], *shards(whole, created=2)])
    assert (len(earlier.results.cells), earlier.missing_shards) == (4, "")
    assert (later.results.created, later.missing_shards) == (day(9), "2 of 3")


@pytest.mark.parametrize(
    ("later", "headline", "shown"),
    [
        (cell(step=2e-3), "Not measured", "2.00× the time"),
        (cell(step=5e-4), "Not measured", "0.500× the time"),
        (cell(step=2e-3, choices={"ONEDNN_MAX_CPU_ISA": "AVX2"}), "Not comparable", "different settings"),
        (cell(step=2e-3, machine="m2"), "Not comparable", "different machines"),
        (cell(step=2e-3, spec_hash="new"), "Not comparable", "different specs"),
        (cell(step=2e-3, threads=8), "Not comparable", "different thread counts"),
        (cell(step=1e-4, parity=Parity("mismatch")), "1 stopped working", "100 µs (parity mismatch)"),
        (cell(status="failed"), "1 stopped working", "failed"),
    ],
)
def test_runs_side_by_side(later, headline, shown):
    compared = trends(cell(), later)
    assert compared.answer().headline == headline
    assert shown in str(compared.step_times()["2. r2"][0])


def test_many_runs_show_the_first_and_the_latest_five():
    assert list(trends(*[cell()] * 9).step_times().columns[2:]) == [f"{i}. r{i}" for i in (1, 5, 6, 7, 8, 9)]


def test_frames_are_tidy_and_join_on_their_keys(tmp_path):
    run = made_up.suite(models=2, seeds=2)
    write_results(run, tmp_path / "results.json")
    frames = load_results(str(tmp_path))
    cells = frames.cells.set_index(KEYS)
    assert cells.index.is_unique
    means = frames.steps.groupby(KEYS)["seconds"].mean()
    assert cells["step_seconds"].to_dict() == pytest.approx(means.to_dict())
    assert cells["mse"].dropna().tolist() == [c.metrics["mse"] for c in run.cells if c.metrics]
    assert (
        repr(frames)
        == "Frames(cells: 16 rows, steps: 320 rows, history: 480 rows, parity: 112 rows, inference: 48 rows)"
    )


def test_empty_frames_keep_their_columns_and_types():
    empty, full = Frames.of(Results()), Frames.of(made_up.suite(models=1))
    for name in ("cells", "steps", "history", "parity", "inference"):
        assert getattr(empty, name).dtypes.equals(getattr(full, name).dtypes.drop("mse", errors="ignore"))


def test_a_failed_cell_has_no_step_time_and_a_notebook_shows_names_as_text():
    frames = Frames.of(results(cell("<b>x</b>", status="failed", variant={"batch": 8})))
    assert frames.cells["step_seconds"].isna().all()
    assert frames.cells["set.batch"].tolist() == [8]
    assert "<b>" not in frames._repr_html_()


def test_users_text_stays_text_in_csv_and_markdown(tmp_path):
    name, reason = "=1+1|<b>模型</b>", "@SUM(A1)\n*two* lines"
    run = results(trained(name, variant={"k": "-x", "n": -1}), cell("other", status="failed", reason=reason))
    write_reports([("+run", run)], tmp_path)
    with (tmp_path / "cells.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["run"], first["model"], first["set.k"]) == ("'+run", f"'{name}", "'-x")
    assert (float(first["set.n"]), float(first["mse"]), first["peak_memory_bytes"]) == (-1, 0.01, "")
    assert second["reason"] == f"'{reason}"
    page = ElementTree.fromstring(f"<p>{MARKDOWN.render((tmp_path / 'summary.md').read_text('utf-8'))}</p>")
    assert {f"{name} [k=-x, n=-1]", "@SUM(A1) *two* lines"} <= {td.text for td in page.iter("td")}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(MARKUP.filter(str.strip))
def test_markdown_shows_any_text_as_it_is(words):
    source = f"{text.markdown(words)}\n\n{text.markdown_table(['head'], [[words]])}"
    page = ElementTree.fromstring(f"<div>{MARKDOWN.render(source)}</div>")
    assert page.find("p").text == page.find(".//td").text == " ".join(words.split())


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(st.characters(exclude_categories=())))
def test_printable_text_survives_xml(words):
    element = ElementTree.Element("case", name=text.printable(words))
    assert ElementTree.fromstring(ElementTree.tostring(element)).get("name") == text.printable(words)


def test_figures_keep_three_digits_across_a_change_of_unit():
    assert [text.duration(s) for s in (9.9996e-4, 9.994e-4, 0.99999, 125.4)] == [
        "1.00 ms",
        "999 µs",
        "1.00 s",
        "125 s",
    ]
    assert [text.number(x) for x in (0, 99.96, -0.0123, 1e-4, 12345.6)] == [
        "0",
        "100",
        "-0.0123",
        "1.00e-4",
        "12,346",
    ]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_terminal_table_has_one_line_a_cell_in_100_columns(device):
    wide = {"step": 1.23e-2, "compile_seconds": 0.0123, "peak_memory_bytes": 1_230_000_000, "device": device}
    run = results(trained("pinn-burgers", "mindspore", metrics={"relative_l2": 1.234e-3}, **wide))
    run.models["hash-pinn-burgers"].metric = "relative_l2"
    header, row, gap, *rest = printed(run).splitlines()
    assert (header.split()[0], gap) == ("Model", "")
    assert "pinn-burgers mindspore compiled" in row
    assert "1.234e-3" in row
    assert max(map(cell_len, [header, row, *rest])) <= 100


def test_the_terminal_gives_each_reason_and_obeys_no_markup():
    run = made_up.troubled()
    run.cells.append(cell("[red]模型[/x]:smile:", status="failed", reason="[/bold]\x1b[2J"))
    output = printed(run)
    for expected in (
        "SIGSEGV",
        "no C++ compiler",
        "layer 3 gradient is off",
        "[red]模型[/x]:smile:",
        "[/bold]",
    ):
        assert expected in output
    assert "\x1b" not in output
    assert printed(Results()) == "No cell was run.\n"


def test_the_terminal_summary_and_the_frames_do_not_import_matplotlib():
    code = "import sys, stepmark.reports.render.terminal, stepmark.reports.analysis.frames\n"
    code += "print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
