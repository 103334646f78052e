"""Checks of a quantized product against float64, for qjax's kernels and for your own.

Nothing here needs a test framework: a failure is an `AssertionError`.
"""

from qjax.testing._hard_inputs import HARD_INPUTS, HardInput
from qjax.testing._parity import assert_parity, nmse
from qjax.testing._random import random_qarray

__all__ = ["HARD_INPUTS", "HardInput", "assert_parity", "nmse", "random_qarray"]
