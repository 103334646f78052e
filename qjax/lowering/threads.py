"""Starts a thread, even once the main one has ended, as a server's may have."""

import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_waiting = queue.SimpleQueue[Callable[[], None]]()


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_next(_: int | None) -> None:
    _waiting.get()()


def in_thread(task: Callable[[], T]) -> Future[T]:
    """A pool would refuse the task after the main thread's end."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run).start()
    except RuntimeError:  # So does `threading` in Python 3.12.0 to 3.12.2, but not the C API.
        _waiting.put(run)
        if ctypes.pythonapi.PyThread_start_new_thread(_run_next, None) == -1:
            _waiting.get()
            raise
    return future
