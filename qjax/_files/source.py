"""A file that is read for as long as a model is open, and that may be changed meanwhile."""

import contextlib
import os
import stat
import threading
import time
import weakref
from collections.abc import Iterator

import numpy as np

from qjax._mover import aligned_empty
from qjax.formats.qarray.repack import RowReader

_TICK_SECONDS = 0.01  # The most by which a file's time stamp lags the clock.


class Changed(ValueError):
    """The file is no longer what was opened."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Puts what is being read into the errors that do not name it."""
    try:
        yield
    except Changed:
        raise
    except ValueError as error:
        raise ValueError(f"Cannot read {what}: {error}") from None


def refuse_stand_ins(start: bytes) -> None:
    """Raises if a file that begins so is what a failed download leaves."""
    if not start:
        raise ValueError("it is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the model. Fetch that with `git lfs pull`.")


def refuse_pickle(start: bytes) -> None:
    """Raises if a file that begins so is one, bare or in PyTorch's zip."""
    if start.startswith((b"\x80", b"PK\x03\x04")):
        raise ValueError(
            "it is a pickle checkpoint, which can run any code when it is read. Use the model's "
            "safetensors files, or convert it to them with PyTorch."
        )


class Source:
    """A file as it was when it was opened. It may be renamed or deleted, but not written to.

    It is read, not mapped: touching a mapped page that has been cut off kills the process.
    """

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file. Give the path of the model's file.")
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._seeking = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._opened = os.fstat(self._file.fileno())
        self.size = self._opened.st_size
        # A change within the same tick as the last would leave the time stamp as it is.
        if abs(time.time() - self._opened.st_mtime) < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS)

    def read(self, start: int, size: int) -> np.ndarray:
        raw = np.empty(size, np.uint8)
        self.read_into(raw, start)
        return raw

    def read_array(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = aligned_empty(shape, dtype)
        self.read_into(array.reshape(-1).view(np.uint8), start)
        return array

    def rows(self, start: int, size: int) -> RowReader:
        """Reads rows of `size` bytes, which begin at `start`."""
        return lambda first, n: self.read(start + first * size, n * size).reshape(n, size)

    def read_into(self, raw: np.ndarray, start: int) -> None:
        """Fills a vector of bytes, or raises `Changed`."""
        done = 0
        while done < len(raw) and (count := self._read_some(raw[done:], start + done)):
            done += count
        now = os.fstat(self._file.fileno())
        if done < len(raw) or (now.st_size, now.st_mtime_ns) != (
            self.size,
            self._opened.st_mtime_ns,
        ):
            raise Changed(
                f"{self.path!r} has been changed or cut short since it was opened. Load it again."
            )

    def _read_some(self, raw: np.ndarray, start: int) -> int:
        if os.name == "posix":  # Forked workers share the file's position, so none may use it.
            return os.preadv(self._file.fileno(), [raw[: 1 << 30].data], start)
        with self._seeking:
            self._file.seek(start)
            return self._file.readinto(raw.data)
