"""Runs mypy on the source under its installed names, which mypy can only learn from a tree of folders."""

import subprocess
import sys
from pathlib import Path
from shutil import rmtree

ROOT = Path(__file__).resolve().parents[1]
TREE = ROOT / "build" / "typed"
BESIDE = ("backends", "reports", "suite")

if __name__ == "__main__":
    rmtree(TREE, ignore_errors=True)
    (TREE / "stepmark").mkdir(parents=True)
    for source in [*(ROOT / "stepmark").iterdir(), *(ROOT / name for name in BESIDE)]:
        (TREE / "stepmark" / source.name).symlink_to(source)
    command = ["mypy", f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"]
    done = subprocess.run(
        [sys.executable, "-m", *command, "-p", "stepmark", *sys.argv[1:]],
        cwd=TREE,
        stdout=subprocess.PIPE,
        text=True,
    )
    for line in done.stdout.splitlines():
        print(
            line.removeprefix("stepmark/")
            if line.startswith(tuple(f"stepmark/{n}/" for n in BESIDE))
            else line
        )
    sys.exit(done.returncode)
