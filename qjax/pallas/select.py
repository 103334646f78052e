"""Which microkernel a product gets. A new one is a file in `microkernels/`, and a row here."""

from qjax.pallas.microkernels import NO_FEATURES, Features, Microkernel
from qjax.pallas.microkernels.floats import FloatMicrokernel, LevelMicrokernel
from qjax.pallas.microkernels.int8 import Int8Microkernel, SimtInt8Microkernel
from qjax.pallas.microkernels.tensor_core import TensorCoreMicrokernel
from qjax.pallas.microkernels.zero_point import ZeroPointMicrokernel
from qjax.pallas.problem import Problem

MICROKERNELS: tuple[type[Microkernel], ...] = (  # The fastest first.
    TensorCoreMicrokernel,
    ZeroPointMicrokernel,
    SimtInt8Microkernel,
    Int8Microkernel,
    LevelMicrokernel,
    FloatMicrokernel,
)


def microkernel_for(
    problem: Problem, features: Features = NO_FEATURES, rows: int | None = None
) -> Microkernel:
    """`rows` are those of x in a tile, if weights are decoded for that tile alone."""
    return next(filter(None, (each.of(problem, features, rows) for each in MICROKERNELS)))
