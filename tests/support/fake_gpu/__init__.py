"""Makes the CPU pass for a GPU, so that public calls run the very kernels that a card would get.

XLA's CPU compiler takes all that is around a kernel, and the emulator runs the kernel itself. That
is much quicker than `mock_cuda`, works on every jax, and serves for AMD too.
"""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax

from qjax.lowering import backend, first_use
from qjax.lowering.gpu import driver
from tests.support import emulator
from tests.support.fake_gpu import ffi
from tests.support.fake_gpu.hip import Hip

_hip = functools.cache(Hip)  # Handlers are registered for good, with their driver's addresses.


def _launch(frame):
    if frame.extension:
        return ffi.describe(frame)
    call = ffi.attributes(frame)
    if call["code"].startswith(b"\x7fELF"):
        return _hip().call_handler(frame)
    assert b".entry %s(" % call["name"] in call["code"]
    emulator.run(call["code"].decode(), call["programs"], call["threads"], ffi.buffers(frame))


@functools.cache
def _register():
    ffi.register(driver.TARGET, _launch)


@contextlib.contextmanager
def emulated(device, *, first_use_check=False):
    """Within it, qjax takes the CPU for `device`. Gives the mock driver, if that is AMD's."""

    def device_for(platform, *, exporting=False):
        local = jax.devices("cpu")[0] if first_use_check else None
        return dataclasses.replace(device, exporting=exporting, local=local)

    _register()
    with contextlib.ExitStack() as stack:
        for module in "qjax._ops.primitive", "qjax._ops.explain":
            stack.enter_context(mock.patch(f"{module}.device_for", device_for))
        stack.enter_context(mock.patch.object(first_use, "_passed", set()))
        stack.enter_context(mock.patch.object(backend, "_disabled", {}))
        # JAX keeps what it has lowered for the CPU, whichever device that was taken for.
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        yield stack.enter_context(_hip().installed()) if device.platform == "rocm" else None
