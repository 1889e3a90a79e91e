"""A run's folder: who may write to it, and what its files are called."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from stepmark.suite.errors import InputError
from stepmark.suite.records.results import Cell
from stepmark.suite.storage.results_file import read_results

RESULTS = "results.json"
HOME = Path("results")
_DRAFT = "." + "[0-9a-f]" * 32 + ".*"


def latest() -> Path:
    if not (runs := list(HOME.glob(f"*/{RESULTS}"))):
        raise InputError(f"--resume: there is no run under {HOME}/; name its folder with --out")
    return max(runs, key=lambda path: path.stat().st_mtime).parent


def without_place(arguments: Sequence[str]) -> list[str]:
    """A command line less --out and --resume, which is what repeats a run elsewhere."""
    return [
        argument
        for before, argument in zip(("", *arguments), arguments, strict=False)
        if before != "--out" and argument.partition("=")[0] not in ("--out", "--resume")
    ]


def stored_command(folder: Path) -> list[str]:
    """What the run in the folder was started with. A folder that holds none gets the default run."""
    if not (folder / RESULTS).exists():
        return ["run"]
    if (command := read_results(folder).command)[:1] != ["run"]:
        raise InputError(f"--resume: {folder} was not started from the command line; name its specs again")
    return command


def _new() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d-%H%M%S")
    for number in count(1):
        with suppress(FileExistsError):
            folder = HOME / (stamp if number == 1 else f"{stamp}-{number}")
            folder.mkdir()
            return folder
    raise AssertionError


def _sweep_drafts(folder: Path) -> None:
    """Removes what a run that was killed had half written."""
    for place in (".", "checkpoints", "onnx", "weights"):
        for draft in (folder / place).glob(_DRAFT):
            draft.unlink()


@contextmanager
def claimed(out: Path | None, resume: bool) -> Iterator[Path]:
    """The folder to write to, which no other run is using and whose results are not someone else's."""
    try:
        (out or HOME).mkdir(parents=True, exist_ok=True)
        folder = out or (latest() if resume else _new())
        lock = FileLock(folder / ".lock", timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder}: another run is writing there; choose another --out") from None
    except OSError as error:
        raise InputError(f"{out or HOME}: can't hold results: {error.strerror}") from None
    try:
        if (folder / RESULTS).exists() and not resume:
            raise InputError(
                f"{folder}: holds a run already; choose another --out, or add --resume to finish it"
            )
        if (folder / RESULTS).exists():
            _sweep_drafts(folder)
        yield folder
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if not out:
            with suppress(OSError):
                folder.rmdir()  # only the empty one of a run that was refused


def cell_file(cell: Cell, folder: str, suffix: str) -> str:
    """Relative to the run's folder."""
    title = re.sub(r"[^\w.=-]+", "_", cell.title).strip("_.")[:60]
    if title != cell.title:
        title += "-" + hashlib.sha256(cell.title.encode()).hexdigest()[:6]
    return f"{folder}/{title}-{cell.backend}-{cell.mode}-{cell.device}-seed{cell.seed}{suffix}"
