"""Whatever ends a worker or the parent: a clear message, nothing left behind, no finished cell lost."""

import json
import resource
import signal
from pathlib import Path

import pytest
from toy_runs import TOY, cells_in, outcome

from stepmark.backends.process.worker import Worker
from stepmark.runs.cell_groups import UNFINISHED
from stepmark.runs.selection import exit_code
from stepmark.settings.options import Options
from stepmark.suite import rendering
from stepmark.suite.errors import InputError

pytest_plugins = ["toy_runs"]

RUN = ("run", *TOY, "--out", "out")


def statuses():
    return [cell.status for cell in cells_in("out")]


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("kill", "failed", "while training: the worker was killed (SIGKILL)"),
        ("memory", "failed", "while training: out of memory"),
        ("hang", "timeout", "ran out of time (6 s) while training"),
    ],
)
def test_a_workers_end_costs_its_cell_alone(bench, fault, status, words):
    bench.set(TOY_FAULT=f"{fault} compiled 0")
    code, printed = bench.stepmark(*RUN, *(("--timeout", 6) if fault == "hang" else ()))
    assert code == 4
    assert words in printed
    assert statuses() == ["ok", status]
    assert cells_in("out")[0].onnx.status == "ok", "eager stands in"
    assert Path("out/report.html").exists()
    bench.assert_clean()


def test_a_killed_exporter_is_a_crash_and_keeps_the_weights(bench):
    bench.set(TOY_FAULT="export")
    (cell,) = bench.run("out", modes=["eager"])
    assert exit_code([cell], Options()) == 4 and "killed" in cell.onnx.reason
    assert Path("out", cell.weights).is_file() and not list(Path("out/onnx").iterdir())


def test_resuming_takes_added_options_and_relieves_the_stand_in(bench):
    bench.set(TOY_FAULT="kill compiled 0")
    assert bench.stepmark(*RUN)[0] == 4
    bench.set(TOY_FAULT="none")
    assert bench.stepmark("run", "--resume", "--out", "out", "--timeout", 600)[0] == 0
    bench.run("unbroken")
    assert outcome("out") == outcome("unbroken")
    assert json.loads(Path("out/results.json").read_text())["command"] == ["run", *TOY, "--timeout", "600"]


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_run_that_is_ended_resumes_to_the_same_weights(bench, ending, code):
    parent = bench.start(
        *("-m", "stepmark", "run", *TOY, "--seeds", "2"),
        environment={"TOY_FAULT": "hang compiled 1"},
        # A shell makes its background jobs deaf to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    bench.await_fault(parent)
    (folder,) = Path("results").iterdir()
    refused, why = bench.stepmark("run", "--resume")
    assert refused == 2 and "another run is writing there" in why

    parent.send_signal(ending)
    printed = parent.communicate()[0]
    assert parent.returncode == code and "Traceback" not in printed
    assert ending == signal.SIGKILL or f"stepmark run --resume --out {folder}" in printed
    bench.assert_clean()
    *finished, broken = cells_in(folder)
    assert [cell.status for cell in finished] == ["ok"] * 3 and broken.reason == UNFINISHED

    (folder / "checkpoints" / f".{'0' * 32}.npz").write_text("half a checkpoint")
    assert bench.stepmark("run", "--resume")[0] == 0
    assert cells_in(folder)[:3] == finished
    assert (folder / broken.log).read_text().count("step 2 ") == 1, "it went on from its checkpoint"
    assert not (folder / "checkpoints").exists()
    bench.run("unbroken", seeds=2)
    assert outcome(folder) == outcome("unbroken")


def test_eager_trains_on_resuming_where_compiled_turns_out_unsupported(bench):
    bench.run("out")
    results = json.loads(Path("out/results.json").read_text())
    Path("out/results.json").write_text(json.dumps(results | {"cells": results["cells"][:1]}))
    bench.set(TOY_FAULT="unsupported compiled 0")
    eager, compiled = bench.run("out", resume=True)
    assert compiled.status == "unsupported" and eager.target_met and eager.onnx.status == "ok"


def test_no_room_for_the_results_keeps_the_last_whole_file(bench):
    bench.run("one-seed")
    room = Path("one-seed/results.json").stat().st_size * 3 // 2

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    parent = bench.start("-B", "-m", "stepmark", *RUN, "--seeds=2", preexec_fn=limit)
    printed = parent.communicate()[0]
    assert parent.returncode == 4 and "Traceback" not in printed
    assert "results.json: File too large" in printed and "--resume" in printed
    assert statuses() == ["ok", "ok", "ok", "failed"] and not list(Path("out").rglob(".*"))
    bench.assert_clean()
    assert [cell.status for cell in bench.run("out", seeds=2, resume=True)] == ["ok"] * 4


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_a_worker_stops_the_run(bench):
    Path("out/logs").mkdir(parents=True)
    Path("out/logs/line-toy-compiled-cpu-seed0.log").symlink_to("/dev/full")
    code, printed = bench.stepmark(*RUN)
    assert code == 4 and "No space left on device" in printed and "--resume" in printed
    assert statuses() == ["ok", "failed"]
    bench.assert_clean()


@pytest.mark.parametrize(
    "command", [("report", "out"), ("run", "--resume", "--out", "out"), (*RUN, "--resume")]
)
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 1, "cells": [{"mod', "damaged"),
        ('{"format": 1, "cells": [{}]}', "damaged at cells.0.model"),
        ('{"format": 2, "cells": []}', "upgrade stepmark"),
    ],
)
def test_a_results_file_that_cannot_be_read_is_left_alone(bench, command, text, words):
    Path("out").mkdir()
    Path("out/results.json").write_text(text)
    code, printed = bench.stepmark(*command)
    assert code == 2 and words in printed
    assert Path("out/results.json").read_text() == text


def test_a_damaged_checkpoint_or_a_changed_spec_is_refused(bench):
    bench.set(TOY_FAULT="kill eager 0")
    bench.run("out", modes=["eager"])
    (checkpoint,) = Path("out/checkpoints").iterdir()
    checkpoint.write_bytes(checkpoint.read_bytes()[:500])
    with pytest.raises(InputError, match=r"\.npz: damaged .* delete it"):
        bench.run("out", modes=["eager"], resume=True)
    Path("line.toml").write_text(Path("line.toml").read_text().replace("0.02", "0.03"))
    with pytest.raises(InputError, match="line has changed since this run began"):
        bench.run("out", modes=["eager"], resume=True)


def test_rendered_programs_go_with_their_worker(bench):
    with Worker() as worker:
        folder = worker.call(rendering._folder)
    assert not folder.exists()
