"""The kernels and variables of a module, which comes as PTX or as a cubin."""

import functools
import os
import re
import struct
import subprocess
from typing import NamedTuple

from tests.support.mock_cuda.models import toolkit

_ENTRY = re.compile(r"(?:\.visible\s+)?\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_NO_BITS = 8  # The type of an ELF section that is all zeros.


class Kernel(NamedTuple):
    name: str
    ptx: str  # A module with this kernel alone.
    parameters: int
    ours: bool


class Module(NamedTuple):
    kernels: dict[str, Kernel]
    variables: dict[str, bytes]
    ours: bool  # XLA compiles its own PTX, so only qjax's reaches the driver.


@functools.cache
def read(image, capability):
    """Raises `CalledProcessError` for PTX that a driver would not compile for such a card."""
    if image.startswith(b"\x7fELF"):
        sections = _sections(image)
        lines = b"".join(body for name, body in sections if name.startswith(".nv_debug_ptx_txt"))
        ptx = lines.replace(b"\0", b"\n").decode()
        return Module(_kernels(ptx, ours=False), _symbols(sections), ours=False)
    command = [toolkit() / "bin" / "ptxas", f"-arch=sm_{capability}", "-O0", "-o", os.devnull, "-"]
    subprocess.run(command, input=image, check=True)
    return Module(_kernels(image.decode(), ours=True), {}, ours=True)


def _kernels(ptx, ours):
    entries = list(_ENTRY.finditer(ptx))
    limits = [entry.start() for entry in entries] + [len(ptx)]
    return {
        entry[1]: Kernel(
            entry[1], ptx[: limits[0]] + ptx[entry.start() : end], entry[2].count(".param"), ours
        )
        for entry, end in zip(entries, limits[1:], strict=True)
    }


def _string(table, start):
    return table[start:].partition(b"\0")[0].decode()


def _sections(elf):
    """The name and the bytes of each."""
    first, stride, count, names = struct.unpack_from("<40xQ10x3H", elf)
    headers = [struct.unpack_from("<2I16x2Q", elf, first + i * stride) for i in range(count)]
    bodies = [
        bytes(size) if type == _NO_BITS else elf[start : start + size]
        for _, type, start, size in headers
    ]
    return [(_string(bodies[names], h[0]), body) for h, body in zip(headers, bodies, strict=True)]


def _symbols(sections):
    named = dict(sections)
    return {
        _string(named[".strtab"], name): sections[section][1][start : start + size]
        for name, section, start, size in struct.iter_unpack("<I2xH2Q", named[".symtab"])
        if section < len(sections)
    }
