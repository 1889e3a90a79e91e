"""A worker's entry point. It is run by path, so the interpreter needs no stepmark of its own."""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[:] = [
        entry for entry in sys.path if Path(entry).resolve() != here
    ]  # it would hide users' modules
    # Import stepmark alone from the parent's installation, and none of the packages beside it.
    spec = importlib.util.spec_from_file_location("stepmark", Path(sys.argv[1], "__init__.py"))
    assert spec and spec.loader
    sys.modules["stepmark"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["stepmark"])

    from stepmark.backends.process.serving import serve

    serve()
