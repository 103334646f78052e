"""The cards that the mock can play, by NVIDIA's data sheets."""

import functools
import importlib.metadata
import re
from pathlib import Path
from typing import NamedTuple

DRIVER_VERSION = 13010  # CUDA 13.1, which is neither the plugin's version nor the toolkit's.


class Model(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    threads: int  # On each multiprocessor, as is the shared memory.
    shared_kilobytes: int


MODELS = {
    "a100": Model("NVIDIA A100-SXM4-80GB", 80, 108, 2048, 164),
    "rtx4090": Model("NVIDIA GeForce RTX 4090", 89, 128, 1536, 100),
    "h100": Model("NVIDIA H100 80GB HBM3", 90, 132, 2048, 228),
}


@functools.cache
def toolkit():
    """The folder of NVIDIA's wheels, with `include/cuda.h` and `bin/ptxas`."""
    return Path(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13"))


def attributes(model):
    """What `cuDeviceGetAttribute` gives, by the attribute's number. All others are zero."""
    values = {
        "COMPUTE_CAPABILITY_MAJOR": model.capability // 10,
        "COMPUTE_CAPABILITY_MINOR": model.capability % 10,
        "MULTIPROCESSOR_COUNT": model.multiprocessors,
        "MAX_THREADS_PER_MULTIPROCESSOR": model.threads,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": model.threads // 64,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": model.shared_kilobytes << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (model.shared_kilobytes - 1) << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": 1 << 10,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 1 << 16,
        "MAX_REGISTERS_PER_BLOCK": 1 << 16,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_BLOCK_DIM_X": 1024,
        "MAX_BLOCK_DIM_Y": 1024,
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": 2**31 - 1,
        "MAX_GRID_DIM_Y": 2**16 - 1,
        "MAX_GRID_DIM_Z": 2**16 - 1,
        "WARP_SIZE": 32,
        "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED": 1,
        # For XLA's cost model. These are an A100's.
        "CLOCK_RATE": 1_410_000,
        "MEMORY_CLOCK_RATE": 1_593_000,
        "GLOBAL_MEMORY_BUS_WIDTH": 5120,
        "L2_CACHE_SIZE": 40 << 20,
    }
    header = (toolkit() / "include" / "cuda.h").read_text()
    numbers = dict(re.findall(r"CU_DEVICE_ATTRIBUTE_(\w+)\s*=\s*(\d+)", header))
    return {int(numbers[name]): value for name, value in values.items()}
