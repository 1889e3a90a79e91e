"""stepmark export"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from stepmark.backends import session
from stepmark.runner import run
from stepmark.runs import exporting, selection
from stepmark.runs.pool import WorkerPool
from stepmark.runs.progress import Terminal
from stepmark.settings.options import Options
from stepmark.suite.errors import ExitCode, InputError, Unsupported, WorkerError, worst
from stepmark.suite.spec import Spec
from stepmark.suite.spec.problem import Problem
from stepmark.suite.storage.weights_file import with_weights


def _trained(problem: Problem, options: Options) -> tuple[Problem | None, ExitCode]:
    with TemporaryDirectory() as scratch, Terminal(Console()) as terminal:
        for mode in ("compiled", "eager"):
            out = Path(scratch, mode)
            (cell,) = run(
                [problem.spec], replace(options, modes=(mode,), out=out, export=False), terminal
            ).cells
            if cell.status != "unsupported":
                break
        if cell.parity.status == "mismatch":
            print(cell.parity.reason)
        trained = with_weights(problem, out / cell.weights) if cell.weights else None
        return trained, selection.exit_code([cell], options)


def export(
    spec: Spec, options: Options, out: Path, weights: Path | None, outputs: tuple[str, ...]
) -> ExitCode:
    backend = selection.asked_slots(options)[0].backend
    formulas = exporting.output_formulas(spec, outputs) if outputs else None
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"--out {out}: should be a file whose name ends in .onnx")
    with WorkerPool(options) as pool:
        problem = pool.draw(spec, 0, weights)
    trained, code = (problem, ExitCode.OK) if weights else _trained(problem, options)
    if trained is None:
        return code
    with WorkerPool(options) as pool:
        framework = pool.framework(backend)
        try:
            framework.call(session.start, framework.setup)
        except Unsupported as error:
            raise InputError(f"--backend {backend}: {error}") from None
        except WorkerError as error:
            print(f"{out}: failed: while starting {backend}: {error}")
            return ExitCode.CRASHED
        record = exporting.export(pool, backend, pool.onnx_runtime("cpu", 1), trained, out, formulas=formulas)
    if record.status != "ok":
        print(f"{out}: {record.status}: {record.reason}")
        return worst([code, ExitCode.CRASHED if record.cause == "broke" else ExitCode.CHECK_FAILED])
    print(f"{out}: {record.size_bytes:,} bytes, opset {record.opset}, outputs {', '.join(formulas or 'y')}")
    print(
        f"verified at batch sizes {record.batch_sizes}: off by {record.max_error:.1e} of the scale, "
        f"where rounding explains {record.allowed_error:.1e}"
    )
    if record.repairs:
        print(f"repairs: {'; '.join(record.repairs)}")
    return code
