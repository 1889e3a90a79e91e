"""`stepmark gate`. Whatever is slow to import waits until the command runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from stepmark.cli import flags

Settings = list[str] | None


def gate(
    targets: Annotated[
        Settings, Argument(metavar="[SPEC or PYTEST_FILE]...", help="Default: the reference suite.")
    ] = None,
    base_ref: Annotated[str | None, Option(metavar="GIT_REF", help="The base is this revision.")] = None,
    base_python: Annotated[str | None, Option(metavar="PATH", help="The base's interpreter.")] = None,
    base_env: Annotated[Settings, Option(metavar="K=V", help="A variable for the base only.")] = None,
    head_env: Annotated[Settings, Option(metavar="K=V", help="A variable for the head only.")] = None,
    baseline: Annotated[Path | None, Option(metavar="RESULTS_JSON", help="A stored run as the base.")] = None,
    threshold: Annotated[float, Option(metavar="PERCENT", help="A slowdown of this size must not pass.")] = 3,
    threshold_for: Annotated[Settings, Option(metavar="NAME=PERCENT", help="The same, for some.")] = None,
    budget: Annotated[
        float | None,
        Option(
            min=0.001, max=1e9, metavar="SECONDS", help="For sampling. Default: 50, or 30 pairs if longer."
        ),
    ] = None,
    min_time: Annotated[
        float, Option(min=0.001, max=1e6, metavar="SECONDS", help="For each process and benchmark.")
    ] = 0.1,
    time_only: Annotated[
        bool, Option("--time-only", help="Judge specs on time alone, without training.")
    ] = False,
    calibrate: Annotated[bool, Option("--calibrate", help="Measure what this machine can resolve.")] = False,
    keyword: Annotated[
        str | None, Option("-k", metavar="EXPRESSION", help="Pick tests, as in pytest.")
    ] = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    device: Annotated[str | None, Option(metavar="NAMES", help="cpu,gpu. Default: cpu.")] = None,
    threads: Annotated[int | None, Option(min=1, max=4096, help="Default: turns are taken on one.")] = None,
    seeds: flags.Seeds = 1,
    full: flags.Full = False,
    timeout: flags.Timeout = None,
    data_dir: flags.DataDir = None,
    python: flags.Pythons = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder under results/.")] = None,
) -> None:
    """Compare two sides and give a verdict."""
    from stepmark.gate import calibration, compare
    from stepmark.gate.pairs.sides import Side, find_interpreter, parse_environment
    from stepmark.gate.pairs.thresholds import Thresholds
    from stepmark.gate.specs.spec_hosts import Selection
    from stepmark.reports.render.gate_report import terminal
    from stepmark.runs import folders
    from stepmark.settings import config
    from stepmark.settings.options import Options, split_names
    from stepmark.suite.errors import InputError

    def say(progress: str) -> None:
        typer.echo(progress, err=True)

    # A folder that is named may be used again, and may hold the baseline.
    claimed = folders.claimed(out, resume=out is not None)
    with claimed as out, compare.recording(out, ["stepmark", *folders.without_place(sys.argv[1:])]) as record:
        live_base = base_ref is not None or base_python is not None or base_env
        if baseline and (live_base or time_only):
            raise InputError("--baseline stands in for the base: drop the --base-* options and --time-only")
        if calibrate and (live_base or baseline):
            raise InputError("--calibrate compares the head with itself: name no base")
        filters = (split_names(backend), split_names(mode), split_names(device))
        options = Options(*filters, threads, seeds, timeout, pythons=config.interpreters(python or ()))
        request = compare.Request(
            targets=targets or [],
            base=Side(
                "base",
                Path.cwd(),
                None if base_python is None else find_interpreter(base_python),
                parse_environment("--base-env", base_env or ()),
            ),
            head=Side("head", Path.cwd(), environment=parse_environment("--head-env", head_env or ())),
            base_ref=base_ref,
            baseline=baseline,
            thresholds=Thresholds.parse(
                threshold, threshold_for or (), config.settings().get("thresholds", {})
            ),
            budget=budget,
            min_time=min_time,
            keyword=keyword,
            time_only=time_only,
            selection=Selection(options, full, data_dir and data_dir.absolute(), threads or 1),
            out=out,
        )
        if not calibrate:
            compare.compare(request, record, say)
        elif found := compare.calibrate(request, record, say):
            typer.echo(f"{calibration.summary(found)}\nSaved in {out}")
            return
    typer.echo(f"{terminal(record)}\nSaved in {out}")
    raise typer.Exit(int(record.exit_code))
