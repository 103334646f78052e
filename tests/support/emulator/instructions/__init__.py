"""What each instruction means. Importing a module adds its instructions to the table."""

from tests.support.emulator.instructions import (  # noqa: F401
    accesses,
    amd,
    approximations,
    bits,
    collectives,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
)
from tests.support.emulator.instructions.table import operation_for

__all__ = ["operation_for"]
