"""Running code that was written for dense weights, and finding out how it uses them."""

import os

from jax.extend import source_info_util

from qjax._ops.lift import control, derivatives, operations  # noqa: F401  (They register rules.)

source_info_util.register_exclusion(os.path.dirname(__file__))  # A user's line is never one here.
