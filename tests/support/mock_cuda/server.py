"""The process that plays the cards, until the driver hangs up.

It is a process of its own because XLA calls the driver while other threads hold Python's lock.
A request is a line with a method of `Cards` and its arguments. The reply has a status, two
numbers and a text.
"""

import mmap
import sys
import traceback

import numpy as np

from tests.support import mock_cuda
from tests.support.mock_cuda.cards import Cards, DriverError, Status

_MEMORY_FILE, _REQUESTS = 3, 4  # Descriptors, as connection.c has set them.


def _answer(cards, request):
    method, *words = request.split()
    arguments = [int(word) if word.lstrip("-").isdecimal() else word for word in words]
    try:
        result = getattr(cards, method)(*arguments)
    except DriverError as error:
        return int(error.args[0]), 0, 0
    except Exception:  # A kernel's fault, or something that the mock lacks.
        traceback.print_exc()
        return int(Status.ILLEGAL_ADDRESS), 0, 0
    if isinstance(result, str):
        return 0, 0, 0, result
    return (0, *result) if isinstance(result, tuple) else (0, result or 0, 0)


def main(base):
    memory, given = np.frombuffer(mmap.mmap(_MEMORY_FILE, 0), np.uint8), mock_cuda.settings()
    with (
        open(given["log"], "a") as log,
        open(_REQUESTS) as requests,
        open(_REQUESTS, "w", closefd=False) as replies,
    ):
        sizes = {"count": given["count"], "capacity": given["memory"]}
        cards = Cards(memory, base, model=given["model"], log=log, **sizes)
        for request in requests:
            print(*_answer(cards, request), file=replies, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
