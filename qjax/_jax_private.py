"""Every use of JAX's private API, each with the reason that nothing public serves."""

import contextlib
from typing import Any

from jax._src import config, core


def axes_taken_by_vmap() -> frozenset[Any]:
    """The `spmd_axis_name`s of the enclosing vmaps.

    `shard_map` refuses specs that name one, yet a function cannot ask which they are.
    """
    return core.get_axis_env().spmd_axis_names


def without_varying_checks() -> contextlib.AbstractContextManager[Any]:
    """Suspends `shard_map`'s `check_vma`, which is still in force within a lowering rule.

    There all types are settled, but `pallas_call` would insist on being told them again.
    """
    return config._check_vma(False)
