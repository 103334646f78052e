"""What the cards do for each of the driver's requests. A card is known by its number."""

import enum
import json
import subprocess
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

from tests.support import emulator
from tests.support.mock_cuda import modules
from tests.support.mock_cuda.models import DRIVER_VERSION, Model, attributes

# The first hits allocations too. Otherwise they hit only qjax's kernels.
FAULTS = ("no_memory", "invalid_ptx", "no_resources", "wrong_values", "bad_address")

_PAGE, _ALIGNMENT = 2 << 20, 256
_MOST_THREADS = 1 << 24  # The emulator would run out of memory.
_BLAS_TYPES = {0: np.float32, 2: np.float16, 14: bfloat16}
_ROW_MAJOR, _NO_EPILOGUE = 1, 1


class Status(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONTEXT = 201
    INVALID_PTX = 218
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900


class DriverError(Exception):
    """The call returns the `Status` that is the argument, and later calls may succeed."""


class _Allocation(NamedTuple):
    card: int
    end: int


class Cards:
    """Public methods answer requests, with up to two numbers or with a text."""

    def __init__(self, memory, base, *, model, count, capacity, log):
        self._memory, self._base, self._free = memory, base, base + _PAGE
        self._model, self._count, self._capacity, self._log = Model(*model), count, capacity, log
        self._attributes = attributes(self._model)
        self._allocations, self._variables, self._fault = {}, {}, None
        # Pairs of a card and an object, by their handles, of which none may be null.
        self._modules, self._kernels = [None], [None]

    def _note(self, kind, card, **details):
        print(json.dumps({"kind": kind, "card": card, **details}), file=self._log, flush=True)

    def inject(self, fault):
        assert fault in (*FAULTS, "None")
        self._fault = fault

    def _fail_if(self, fault, status):
        if self._fault == fault:
            raise DriverError(status)

    def version(self):
        return DRIVER_VERSION

    def count(self):
        return self._count

    def name(self):
        return self._model.name

    def attribute(self, number):
        return self._attributes.get(number, 0)

    def explain(self, status):
        return f"CUDA_ERROR_{Status(status).name}" if status in list(Status) else str(status)

    # Memory. Addresses are never used again, so that a stale one is an error.

    def reserve(self, size):
        start = self._free + -self._free % (_PAGE if size >= _PAGE else _ALIGNMENT)
        self._free = start + size
        return start

    def usage(self, card):
        """The bytes that are free, and all."""
        used = sum(a.end - start for start, a in self._allocations.items() if a.card == card)
        return self._capacity - used, self._capacity

    def map(self, card, start, size):
        if size > self.usage(card)[0] or self._fault == "no_memory":
            raise DriverError(Status.OUT_OF_MEMORY)
        self._note("allocate", card, bytes=size)
        self._allocations[start] = _Allocation(card, start + size)

    def unmap(self, start):
        del self._allocations[start]

    def _allocation_at(self, address):
        for start, allocation in self._allocations.items():
            if start <= address < allocation.end:
                return allocation
        raise emulator.EmulationError(f"nothing is allocated at {address:#x}")

    def owner(self, address):
        try:
            return self._allocation_at(address).card
        except emulator.EmulationError:
            raise DriverError(Status.INVALID_VALUE) from None

    def _from(self, address, card=None):
        """The bytes from `address` to the end of its allocation, which must be on any `card`."""
        if not address:
            return self._memory[:0]
        owner, end = self._allocation_at(address)
        if card not in (None, owner):
            raise emulator.EmulationError(f"card {card} cannot reach the memory of card {owner}")
        return self._memory[address - self._base : end - self._base]

    def copy(self, card, target, source, size):
        self._from(target)[:size] = self._from(source)[:size].reshape(size)

    def fill(self, card, target, value, width, count):
        self._from(target, card)[: width * count].view(f"u{width}").reshape(count)[:] = value

    # Modules and kernels, each of which belongs to the card on which it was loaded.

    def load(self, card, address, size):
        if card < 0:
            raise DriverError(Status.INVALID_CONTEXT)
        image = self._memory[address - self._base :][:size].tobytes()
        try:
            module = modules.read(image, self._model.capability)
        except subprocess.CalledProcessError:
            raise DriverError(Status.INVALID_PTX) from None
        if module.ours:
            self._fail_if("no_memory", Status.OUT_OF_MEMORY)
            self._fail_if("invalid_ptx", Status.INVALID_PTX)
        self._note("load", card, names=list(module.kernels), ours=module.ours)
        self._modules.append((card, module))
        return len(self._modules) - 1

    def variable(self, handle, name):
        card, module = self._modules[handle]
        if name not in module.variables:
            raise DriverError(Status.NOT_FOUND)
        contents = np.frombuffer(module.variables[name], np.uint8)
        if (handle, name) not in self._variables:
            start = self._variables[handle, name] = self.reserve(len(contents))
            self._allocations[start] = _Allocation(card, start + len(contents))
            self._from(start)[:] = contents
        return self._variables[handle, name], len(contents)

    def function(self, handle, name):
        card, module = self._modules[handle]
        if name not in module.kernels:
            raise DriverError(Status.NOT_FOUND)
        self._kernels.append((card, module.kernels[name]))
        return len(self._kernels) - 1, module.kernels[name].parameters

    def launch(self, card, handle, *numbers):
        owner, kernel = self._kernels[handle]
        grid, block, shared_bytes, pointers = numbers[:3], numbers[3:6], numbers[6], numbers[7:]
        if owner != card:
            raise DriverError(Status.INVALID_HANDLE)
        if max(grid[1:]) >> 16 or np.prod(block) > 1024:
            raise DriverError(Status.INVALID_VALUE)
        if np.prod(grid) * np.prod(block) > _MOST_THREADS:
            raise DriverError(Status.NOT_SUPPORTED)
        self._note("launch", card, name=kernel.name, ours=kernel.ours, grid=grid, block=block)
        buffers = [self._from(pointer, card) for pointer in pointers]
        if kernel.ours:
            self._fail_if("no_resources", Status.LAUNCH_OUT_OF_RESOURCES)
            if self._fault == "bad_address":
                buffers[-1] = buffers[-1][:0]
        # XLA's kernels have races that do no harm.
        options = {"shared_bytes": shared_bytes, "strict": kernel.ours}
        emulator.run(kernel.ptx, grid, block, buffers, **options)
        if kernel.ours and self._fault == "wrong_values":
            buffers[-1][:64] = 0

    def graph(self, card):
        self._note("graph", card)

    def matmul(self, card, transposes_a, transposes_b, epilogue, alpha, beta, *layouts):
        """cuBLAS's d = alpha * a @ b + beta * c. The factors come as the bits of floats."""
        if epilogue != _NO_EPILOGUE:
            raise DriverError(Status.NOT_SUPPORTED)
        a, b, c, d = (self._matrix(card, *layouts[i : i + 8]) for i in range(0, 32, 8))
        alpha, beta = np.uint32([alpha, beta]).view(np.float32)
        a, b = a.mT if transposes_a else a, b.mT if transposes_b else b
        self._note("matmul", card, shapes=[a.shape, b.shape, d.shape])
        with np.errstate(all="ignore"):
            product = alpha * (a.astype(np.float32) @ b.astype(np.float32))
            d[...] = product + beta * c.astype(np.float32) if beta else product

    def _matrix(self, card, address, type, order, rows, columns, leading, count, stride):
        if not address:
            return None
        dtype = np.dtype(_BLAS_TYPES[type])
        steps = (stride, leading, 1) if order == _ROW_MAJOR else (stride, 1, leading)
        strides = [step * dtype.itemsize for step in steps]
        return np.ndarray((count, rows, columns), dtype, self._from(address, card), 0, strides)
