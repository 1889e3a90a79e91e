"""stepmark port"""

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from rich.console import Console

from stepmark.backends import session, worker_only
from stepmark.runs import exporting
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Terminal, teller
from stepmark.settings.options import Options
from stepmark.suite.errors import ExitCode, InputError, Unsupported, WorkerError
from stepmark.suite.files import replacing
from stepmark.suite.measure.exports import Expectation
from stepmark.suite.measure.parity import closeness, failure
from stepmark.suite.measure.parity_words import capture_reason, describe
from stepmark.suite.records.results import Check
from stepmark.suite.spec import Spec
from stepmark.suite.spec.problem import Problem

# The source comes last, so that there is none without its weights.
FILES = ("model.ckpt", "model.py")


def _refuse_to_overwrite(out: Path) -> None:
    if not next(folder for folder in (out, *out.absolute().parents) if folder.exists()).is_dir():
        raise InputError(f"--out {out}: should be a folder")
    if found := [name for name in reversed(FILES) if (out / name).exists() or (out / name).is_symlink()]:
        raise InputError(
            f"--out {out}: already holds {' and '.join(found)}, which may have been changed; "
            "choose another folder, or remove that first"
        )


def _evaluation(pool: WorkerPool, problem: Problem) -> Expectation:
    """Where the module can't take one row, a larger batch's first stands in. That is wrong if rows mix."""
    expected = exporting.module_expectation(pool, problem, None)
    y, smaller = expected.outputs["y"], dict(expected.smaller_batches)
    mixes_rows = any(not np.allclose(outputs["y"], y[:size]) for size, outputs in smaller.items())
    if mixes_rows and np.array_equal(smaller[1]["y"], y[:1]):
        del smaller[1]
    return replace(expected, smaller_batches=smaller)


def _show(out: Path, spec: Spec, checks: list[Check], sizes: list[int]) -> None:
    lines = len((out / "model.py").read_text().splitlines())
    layers = {check.layer for check in checks if check.where.startswith("layer by layer")}
    print(f"{out / 'model.py'}: {lines:,} lines")
    print(f"{out / 'model.ckpt'}: {spec.network.size:,} trained weights")
    print("The port agrees with the module in float64:")
    print(f"  each of {len(layers):,} calls of a mindspore.nn layer, on its own, forward and backward")
    print("  in training mode, the output, the loss, every gradient, running statistics and dropout rates")
    print(f"  in evaluation mode, the output at batch sizes {sizes}, and under jit")
    print(f"The closest call: {describe(max(checks, key=closeness))}")


def port_with(pool: WorkerPool, spec: Spec, out: Path, weights: Path | None) -> ExitCode:
    if not spec.module:
        raise InputError(
            f'{spec.name}: has no PyTorch module to port; name one with [model] pytorch = "FILE.py:NAME"'
        )
    _refuse_to_overwrite(out)
    framework = pool.framework("mindspore")
    started = pool.meanwhile(framework.call, session.start, framework.setup)
    problem = pool.draw(spec, 0, weights)
    with TemporaryDirectory() as scratch:
        try:
            with Terminal(Console()) as terminal:
                started.result()
                draft = Path(scratch)
                places = framework.call(worker_only.port_saving.write, exporting.without_data(problem), draft)
                judge = Judge(pool, problem, teller(terminal, f"{spec.name}: computing the reference"))
                if reference := judge.layered:
                    expected = _evaluation(pool, problem)
                    teller(terminal, spec.name)("checking the port")
                    checks = framework.call(
                        worker_only.port_checking.check, problem, draft, places, reference, expected
                    )
        except Unsupported as error:
            raise InputError(f"{spec.name}: can't be ported here: {error}") from None
        except WorkerError as error:
            print(f"{spec.name}: failed, so nothing was written: {error}")
            return ExitCode.CRASHED
        if reference is None:
            print(f"{spec.name}: the port can't be checked, so nothing was written: {judge.why_unchecked}")
            return ExitCode.CRASHED if judge.cause == "broke" else ExitCode.NO_VERDICT
        if failed := failure([*reference.capture, *checks]):
            reason = capture_reason(failed) if failed in reference.capture else describe(failed)
            print(f"{spec.name}: mismatch, so nothing was written: {reason}")
            return ExitCode.CHECK_FAILED
        _refuse_to_overwrite(out)
        for name in FILES:
            with replacing(out / name) as path:
                shutil.copyfile(draft / name, path)
    _show(out, spec, checks, sorted([*expected.smaller_batches, len(expected.x)]))
    return ExitCode.OK


def port(spec: Spec, options: Options, out: Path, weights: Path | None) -> ExitCode:
    with WorkerPool(options) as pool:
        return port_with(pool, spec, out, weights)
