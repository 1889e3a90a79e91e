"""Where the cache is, and writing files so that a crash or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from uuid import uuid4

from stepmark.suite.errors import InputError


def cache_folder() -> Path:
    from platformdirs import user_cache_path  # workers import this module, and have no platformdirs

    return Path(os.environ.get("STEPMARK_CACHE_DIR") or user_cache_path("stepmark")).absolute()


def writable(cache: Path) -> Path:
    """Makes a folder of the cache, and shows that it takes files."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache).close()
    except OSError as error:
        raise InputError(
            f"{cache}: the cache can't be written to ({error.strerror}); "
            "set STEPMARK_CACHE_DIR to a folder that can"
        ) from None
    return cache


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}{path.suffix}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
