"""Launches a kernel on an NVIDIA GPU. XLA itself loads the PTX, and puts it in its graphs."""

import jax
import numpy as np

from qjax._compat.rules import PTX_CALL
from qjax.lowering.gpu.kernel import Compiled, Kernel


def _ptx(kernel: Kernel) -> str:
    return kernel.machine.assembly(kernel.ir)


def compiled(kernel: Kernel) -> Compiled:
    return kernel.with_code(_ptx(kernel))


def launch(kernel: Compiled, *operands: jax.Array) -> jax.Array:
    sizes = {"grid_x": kernel.programs, "block_x": kernel.threads, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    return jax.ffi.ffi_call(PTX_CALL, kernel.result, input_output_aliases=dict(kernel.aliases))(
        *operands,
        name=kernel.name,
        kernel_type="ptx",
        kernel_data=kernel.code,
        **{name: np.int32(size) for name, size in sizes.items()},
    )
