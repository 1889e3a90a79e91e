"""Messages between stepmark and its own workers, which may have another Python and another NumPy."""

import pickle
import sys
from pathlib import Path
from typing import IO, Any

# Names the folder for a worker's temporary files, which goes when the worker does, however it ends.
SCRATCH = "STEPMARK_SCRATCH"


def _array(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    return np.frombuffer(content, dtype).reshape(shape)


class _Pickler(pickle.Pickler):
    # The pickles of arrays and paths name private modules that differ between versions.
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):
            return Path, (str(value),)
        if np := sys.modules.get("numpy"):
            if isinstance(value, np.ndarray):
                flat = np.ascontiguousarray(value).reshape(-1)
                return _array, (bytearray(flat.view(np.uint8).data), value.dtype.str, value.shape)
            if isinstance(value, np.generic):
                return type(value.item()), (value.item(),)
        return NotImplemented


def send(stream: IO[bytes], message: Any) -> None:
    _Pickler(stream, protocol=5).dump(message)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    return pickle.load(stream)
