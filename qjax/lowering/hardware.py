"""The facts about devices from which the backends derive their defaults."""

import re
from typing import NamedTuple

from qjax.lowering.backend import Device


class Hardware(NamedTuple):
    """A family of devices.

    Attributes:
      name: the key under which a backend keeps its tiles for the family.
      subgroup_size: lanes that work in step.
      cores: about how many programs it takes to give each multiprocessor one.
    """

    name: str
    subgroup_size: int
    cores: int


# By patterns for the platform and the kind. The first match counts, so each platform ends with
# what is safe to assume of a model that is not known.
_FAMILIES = (
    ("cuda", r"\bG?H[128]00?\b", Hardware("hopper", 32, 132)),
    ("cuda", r"\b(A[18]00|A30|G?B[23]00)\b", Hardware("nvidia_server", 32, 108)),
    (
        "cuda",
        r"Tesla|Quadro|TITAN|GTX|RTX 20[678]0\b|\bT\d+G?\b",
        Hardware("before_ampere", 32, 40),
    ),
    ("cuda", "", Hardware("nvidia", 32, 84)),
    ("rocm", r"gfx1[012]\d\d|Radeon", Hardware("rdna", 32, 96)),
    ("rocm", "", Hardware("cdna", 64, 304)),
    ("mps|mtl|metal|METAL", "", Hardware("apple", 32, 16)),
    ("oneapi|sycl", "", Hardware("intel", 16, 56)),
    ("tpu", "", Hardware("tpu", 128, 1)),
    ("cpu", "", Hardware("cpu", 8, 1)),
    (".*", "", Hardware("other", 32, 1)),
)


def identify(device: Device) -> Hardware:
    """The family of a device."""
    return next(
        hardware
        for platform, kind, hardware in _FAMILIES
        if re.fullmatch(platform, device.platform) and re.search(kind, device.kind)
    )
