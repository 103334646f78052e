"""What is particular to NVIDIA's driver, which takes a kernel as PTX."""

from qjax.lowering.gpu.driver import Driver
from qjax.lowering.gpu.kernel import Compiled, Kernel

DRIVER = Driver(
    platform="CUDA",
    files=["libcuda.so.1"],
    calls={
        "get_device": "cuCtxGetDevice",
        "load_module": "cuModuleLoadData",
        "get_function": "cuModuleGetFunction",
        "launch_kernel": "cuLaunchKernel",
        "get_error_name": "cuGetErrorName",
        "get_version": "cuDriverGetVersion",
    },
    describe=lambda number: f"driver for CUDA {number // 1000}.{number % 1000 // 10}",
)


def _ptx(kernel: Kernel) -> str:
    return kernel.machine.assembly(kernel.ir)


def compiled(kernel: Kernel) -> Compiled:
    return kernel.with_code(_ptx(kernel))
