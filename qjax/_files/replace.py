"""The one way in which qjax writes a file: whole or not at all, and with nothing left behind."""

import contextlib
import io
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# By default these end the process at once, and run no `finally`.
_ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]

_drafts: dict[Path, int] = {}  # Each with the process that writes it, since a fork copies this.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place if the block ends well."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise io.UnsupportedOperation(  # Both an OSError and a ValueError.
            f"Cannot write {str(target)!r}: it exists, and is not a regular file."
        )
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(target)!r}: its folder does not exist.")
    with _draft_beside(target) as draft:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


@contextlib.contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Makes a folder if there is none, and removes it again unless the block ends well."""
    if folder.is_dir():
        yield
        return
    if folder.exists():
        raise NotADirectoryError(f"Cannot write into {str(folder)!r}: it is a file, not a folder.")
    if not folder.parent.is_dir():
        raise FileNotFoundError(f"Cannot make {str(folder)!r}: its parent does not exist.")
    folder.mkdir()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # Someone else has put a file there.
            folder.rmdir()
        raise


@contextlib.contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """A name under which nothing outlives the block."""
    draft = target.with_name(f".qjax-{uuid.uuid4().hex}.partial")
    may_handle = threading.current_thread() is threading.main_thread()
    handled = [end for end in _ENDINGS if may_handle and signal.getsignal(end) is signal.SIG_DFL]
    _drafts[draft] = os.getpid()
    try:
        for number in handled:
            signal.signal(number, _end_without_drafts)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        del _drafts[draft]
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _end_without_drafts(number: int, _frame: object) -> None:
    for draft, writer in list(_drafts.items()):
        if writer == os.getpid():
            draft.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise SystemExit(128 + number)  # A container's first process is not ended by its own signal.
