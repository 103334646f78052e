"""The facts about devices from which the backends derive their defaults."""

import re
from typing import NamedTuple

from qjax.lowering.backend import Device


class Hardware(NamedTuple):
    """A family of devices.

    Attributes:
      subgroup_size: lanes that work in lockstep.
      cores: multiprocessors.
    """

    name: str
    subgroup_size: int
    cores: int


# For a GPU that is only described: patterns for its product name. The first match counts.
_PRODUCTS = {
    "cuda": (
        (r"\bG?H[128]00?\b", "sm_90"),
        (r"\b(A[18]00|A30)\b", "sm_80"),
        (r"\bG?B[23]00\b", "sm_100"),
        (r"RTX 40[6-9]0\b|\bAda\b|\bL(4|20|40S?)\b", "sm_89"),
        (r"RTX 50[6-9]0\b|Blackwell", "sm_120"),
        (r"Tesla|Quadro|TITAN|GTX|RTX 20[678]0\b|\bT\d+G?\b", "sm_75"),
        ("", "sm_86"),
    ),
    "rocm": (
        (r"\bMI100\b", "gfx908"),
        (r"\bMI2[15]0", "gfx90a"),
        (r"\bMI3(0[08]|25)", "gfx942"),
        (r"\bMI35[05]", "gfx950"),
        (r"\b(RX 6[89][05]0|W6800)", "gfx1030"),
        (r"\b(RX 7900|W7[89]00)", "gfx1100"),
        (r"\b(RX 7[78]00|W7700)", "gfx1101"),
        (r"\bRX 7600", "gfx1102"),
        (r"\bRX 9060", "gfx1200"),
        (r"\b(RX 9070|R9700)", "gfx1201"),
    ),
}

# Multiprocessors, for such a GPU if it has more or fewer than is usual in its family.
_CORES = {
    "H100 PCIe": 114,
    "B200": 148,
    "RTX 3090": 82,
    "RTX 4090": 128,
    "RTX 5090": 170,
    "RTX PRO 6000": 188,
    "L40": 142,
}

# By patterns for the platform and the architecture. The first match counts, so each platform ends
# with what is safe to assume of a model that is not known.
_FAMILIES = (
    ("cuda", "sm_90", Hardware("hopper", 32, 132)),
    ("cuda", r"sm_(80|10\d)", Hardware("nvidia_server", 32, 108)),
    ("cuda", ".*", Hardware("nvidia", 32, 84)),
    ("rocm", r"gfx1\d\d\d|.*Radeon.*", Hardware("rdna", 32, 96)),
    ("rocm", ".*", Hardware("cdna", 64, 304)),
    ("mps|mtl|metal|METAL", ".*", Hardware("apple", 32, 16)),
    ("oneapi|sycl", ".*", Hardware("intel", 16, 56)),
    ("tpu", ".*", Hardware("tpu", 128, 1)),
    ("cpu", ".*", Hardware("cpu", 8, 1)),
    (".*", ".*", Hardware("other", 32, 1)),
)


def architecture(device: Device) -> str:
    """A GPU's, such as "sm_90" or "gfx942". Where that cannot be told, the device's kind."""
    if device.platform == "cuda" and re.fullmatch(r"\d+\.\d", device.capability):
        return "sm_" + device.capability.replace(".", "")
    if device.platform == "rocm" and (
        name := re.search(r"gfx\w+", f"{device.capability} {device.kind}")
    ):
        return name[0]
    products = _PRODUCTS.get(device.platform, ())
    return next(
        (name for pattern, name in products if re.search(pattern, device.kind)), device.kind
    )


def identify(device: Device) -> Hardware:
    """The family of a device, with its own number of multiprocessors if that is known."""
    family = next(
        hardware
        for platform, pattern, hardware in _FAMILIES
        if re.fullmatch(platform, device.platform) and re.fullmatch(pattern, architecture(device))
    )
    listed = next((count for name, count in _CORES.items() if name in device.kind), family.cores)
    is_gpu = device.platform in _PRODUCTS
    return family._replace(cores=getattr(device.local, "core_count", listed) if is_gpu else listed)
