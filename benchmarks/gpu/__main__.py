"""python -m benchmarks.gpu SUITE"""

from benchmarks.support import command

SUITES = {
    "speed": ("speed:main", "each backend, beside dense bfloat16 and PyTorch"),
    "first_call": ("first_call:main", "a process's first product, which compiles"),
    "trial": ("trial:main", "checks, speed, tuning and a profile, in ten minutes"),
    "counts": ("counts:main", "launches, waves and a roofline on three cards; needs no GPU"),
    "sass": ("sass:main", "SASS instructions for each weight; needs no GPU"),
    "metal": ("metal:main", "StableHLO operations on each Metal plugin; needs no Mac"),
    "metal_bytes": ("metal_bytes:main", "memory and traffic on the MLX plugins; run by .ci/metal"),
}

if __name__ == "__main__":
    command.run(__package__, SUITES)
