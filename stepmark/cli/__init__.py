"""The command line. Heavy modules are imported inside the commands, so help and `list` answer at once."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Exit, Option

from stepmark import __version__
from stepmark.cli import flags, spec_arguments
from stepmark.cli.gate_command import gate
from stepmark.suite.errors import ExitCode, InputError, WorkerError

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
SomeSpecs = Annotated[list[str], Argument(metavar="SPEC...", help="Reference models' names or .toml files.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"stepmark {__version__}")
        raise Exit


@app.callback()
def _stepmark(
    version: Annotated[bool, Option("--version", callback=_version, help="Show the version.")] = False,
) -> None:
    """Write a model once; train, compare, time and export it under PyTorch and MindSpore."""


@app.command()
def run(
    specs: flags.Specs = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    device: flags.Devices = None,
    threads: flags.Threads = None,
    seeds: flags.Seeds = 1,
    full: flags.Full = False,
    sweep: Annotated[
        list[str] | None, Option("--set", metavar="KEY=V1,V2", help="Run once for each value.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: a new folder under results/.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Finish the run in --out, or else the latest one.")
    ] = False,
    timeout: flags.Timeout = None,
    checkpoint_every: Annotated[
        int | None, Option(min=1, metavar="STEPS", help="Default: a tenth of them.")
    ] = None,
    processes: Annotated[
        int | None,
        Option(min=1, max=1000, metavar="N", help="Time each cell in N processes. Default: as ratios need."),
    ] = None,
    stock: Annotated[
        bool, Option("--stock", help="Leave out stepmark's environment settings for speed.")
    ] = False,
    inference: Annotated[bool, Option(help="Time the forward pass and the ONNX file.")] = True,
    tf32: Annotated[
        bool, Option("--tf32", help="Let a GPU round to TF32. Parity is then unchecked.")
    ] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Run the Ith of N parts.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Dask scheduler's workers.")
    ] = None,
    python: flags.Pythons = None,
    data_dir: flags.DataDir = None,
) -> None:
    """Check parity, train, time, export, verify and report. With no SPEC, the reference suite."""
    from stepmark.cli.run_command import run
    from stepmark.runs import folders
    from stepmark.settings import config, sweeps
    from stepmark.settings.options import Options, split_names
    from stepmark.suite.adapter import MODES

    command = folders.without_place(sys.argv[1:])
    if resume and not specs:
        stored = folders.stored_command(out := out or folders.latest())
        if command[: len(stored)] != stored:
            # Of two values for one option the later counts, so what is given now wins.
            sys.argv[1:] = [*stored, *command[1:], "--resume", "--out", str(out)]
            app(prog_name="stepmark")
    options = Options(
        split_names(backend),
        split_names(mode),
        split_names(device),
        threads=threads,
        seeds=seeds,
        timeout=timeout,
        out=out,
        resume=resume,
        checkpoint_every=checkpoint_every,
        processes=processes,
        stock_modes=MODES if stock else (),
        tf32=tf32,
        inference=inference,
        shard=sweeps.shard(shard) if shard is not None else None,
        cluster=cluster,
        pythons=config.interpreters_for_run(python or (), cluster),
        command=command,
    )
    raise Exit(run(spec_arguments.load(specs, python, full, data_dir, sweeps.variants(sweep or ())), options))


@app.command("list")
def list_models() -> None:
    """The reference models."""
    from stepmark.suite.loading import spec_files

    default = spec_files.default_suite()
    for name in spec_files.reference_models():
        description = spec_files.read(spec_files.find(name))["description"]
        print(f"{name:<14}{description}{'' if name in default else ' (not in the default suite)'}")


@app.command()
def check(
    specs: SomeSpecs, full: flags.Full = False, python: flags.Pythons = None, data_dir: flags.DataDir = None
) -> None:
    """Validate specs and their data; print layers, shapes and parameter counts."""
    from stepmark.cli.check_command import check

    check(spec_arguments.load(specs, python, full, data_dir))


@app.command()
def parity(
    specs: flags.Specs = None,
    backend: flags.Backends = None,
    mode: flags.Modes = None,
    device: flags.Devices = None,
    threads: flags.Threads = None,
    seeds: flags.Seeds = 1,
    full: flags.Full = False,
    weights: flags.Weights = None,
    timeout: flags.Timeout = None,
    python: flags.Pythons = None,
    data_dir: flags.DataDir = None,
    pytorch: flags.Module = None,
    shape: flags.RowShape = None,
    tokens: flags.Tokens = None,
    batch: flags.Batch = None,
    args: flags.ModuleArgs = None,
) -> None:
    """Hold each backend against the float64 reference, in detail."""
    from stepmark.cli.parity_command import parity
    from stepmark.settings import config
    from stepmark.settings.options import Options, split_names

    backends, modes, devices = map(split_names, (backend, mode, device))
    options = Options(
        backends, modes, devices, threads, seeds, timeout, pythons=config.interpreters(python or ())
    )
    if pytorch is None:
        if (shape, tokens, batch, args) != (None,) * 4:
            raise InputError("--input, --tokens, --batch and --args go with --pytorch")
        raise Exit(parity(spec_arguments.load(specs, python, full, data_dir), options, weights))
    if specs or full:
        raise InputError("--pytorch: stands in for a spec, so give neither a SPEC nor --full")
    raise Exit(
        parity([spec_arguments.of_module(pytorch, shape, tokens, batch, args, python)], options, weights)
    )


@app.command()
def export(
    spec: Annotated[str, Argument(metavar="SPEC", help="A reference model's name or a .toml file.")],
    backend: Annotated[str, Option(metavar="NAME", help="Whose exporter writes the file.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .onnx file to write.")],
    weights: flags.Weights = None,
    outputs: Annotated[
        str | None, Option(metavar="NAMES", help="For an equation, such as u,u_x,residual.")
    ] = None,
    full: flags.Full = False,
    python: flags.Pythons = None,
    data_dir: flags.DataDir = None,
) -> None:
    """Write one verified ONNX file. Trains first, unless given weights."""
    from stepmark.cli.export_command import export
    from stepmark.settings import config
    from stepmark.settings.options import Options, split_names

    options = Options(
        (backend,), devices=("cpu",), processes=1, inference=False, pythons=config.interpreters(python or ())
    )
    raise Exit(
        export(
            spec_arguments.load([spec], python, full, data_dir)[0],
            options,
            out,
            weights,
            split_names(outputs),
        )
    )


@app.command()
def port(
    spec: Annotated[str, Argument(metavar="SPEC", help="A .toml file that names a PyTorch module.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for model.py and model.ckpt.")],
    weights: flags.Weights = None,
    full: flags.Full = False,
    python: flags.Pythons = None,
    data_dir: flags.DataDir = None,
) -> None:
    """Write a PyTorch module as MindSpore source, and hold it to the original."""
    from stepmark.cli.port_command import port
    from stepmark.settings import config
    from stepmark.settings.options import Options

    options = Options(
        ("mindspore",),
        devices=("cpu",),
        processes=1,
        inference=False,
        pythons=config.interpreters(python or ()),
    )
    raise Exit(port(spec_arguments.load([spec], python, full, data_dir)[0], options, out, weights))


app.command()(gate)


@app.command()
def report(
    results: Annotated[
        list[Path], Argument(metavar="RESULTS...", help="results.json files, or their folders.")
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: beside a single file, or else report/.")
    ] = None,
) -> None:
    """Make reports from saved results. Shards are merged, and repeated runs compared."""
    from stepmark.cli.report_command import report

    report(results, out)


@app.command()
def doctor(python: flags.Pythons = None, data_dir: flags.DataDir = None) -> None:
    """Which backends, devices, compilers and data sets work here, and the fix for each that doesn't."""
    from stepmark.cli.doctor_command import doctor
    from stepmark.settings import config
    from stepmark.settings.options import Options

    doctor(Options(pythons=config.interpreters(python or ())), data_dir)


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    import json

    from stepmark.suite.loading.schema import json_schema

    print(json.dumps(json_schema(), indent=1))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="stepmark")
    except InputError as error:
        print(f"stepmark: {error}", file=sys.stderr)
        sys.exit(ExitCode.BAD_INPUT)
    except WorkerError as error:
        print(f"stepmark: {error}", file=sys.stderr)
        sys.exit(ExitCode.CRASHED)
    except MemoryError as error:
        print(f"stepmark: out of memory. {error}".rstrip(), file=sys.stderr)
        sys.exit(ExitCode.CRASHED)
    except OSError as error:
        print(
            f"stepmark: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}",
            file=sys.stderr,
        )
        sys.exit(ExitCode.CRASHED)
