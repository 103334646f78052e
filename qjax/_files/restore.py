"""What `Model.restore` takes from its target: the names, the shapes and the devices."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from qjax._files.leaves import named_leaves
from qjax.formats.qarray import QArray
from qjax.formats.qarray.host import on_host
from qjax.formats.qarray.shard import logical_spec, shard

_SHOWN = 3  # Names in an error.


def check_fits(like: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    wanted = {leaf.name: tuple(getattr(leaf.get(), "shape", ())) for leaf in named_leaves(like)}
    missing = [name for name in wanted if name not in shapes]
    left_over = [name for name in shapes if name not in wanted]
    if missing or left_over:
        causes = [f"the file lacks {_some(missing)}"] * bool(missing)
        causes += [f"`like` has no leaf for {_some(left_over)}"] * bool(left_over)
        guess = missing and difflib.get_close_matches(missing[0][:200], left_over[:1000], n=1)
        hint = f" Is {missing[0]!r} the file's {guess[0]!r}?" if guess else ""
        raise ValueError(
            f"Cannot restore: {', and '.join(causes)}.{hint} A leaf's name is its path, joined "
            "with dots. To read only some tensors, look them up by name."
        )
    for name, shape in wanted.items():
        if shape != shapes[name]:
            raise ValueError(
                f"Cannot restore {name!r}: its shape is {shapes[name]} in the file, and {shape} in "
                "`like`. Make `like` with the sizes and the order of axes that were saved."
            )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def placed_like(name: str, leaf: Any, target: Any) -> Any:
    """`leaf` on the devices of `target`, if that is bound to any."""
    sharding = _sharding_of(target)
    is_for_jax = sharding is not None or isinstance(target, jax.Array)
    if is_for_jax and isinstance(leaf, np.ndarray):
        is_narrowed = jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype
        leaf = leaf if is_narrowed else jax.device_put(leaf)
    if sharding is None or not isinstance(leaf, QArray | jax.Array):
        return leaf
    if sharding == _sharding_of(leaf):  # Tied leaves stay one.
        return leaf
    leaf = jax.tree.map(_for_slicing, leaf)
    place: Any = shard if isinstance(sharding, NamedSharding) else jax.device_put
    try:  # Waiting keeps whole leaves from piling up on the default device.
        return jax.block_until_ready(place(leaf, sharding))
    except ValueError as error:
        raise ValueError(f"Cannot restore {name!r} to the devices of `like`: {error}") from None


def _for_slicing(array: Any) -> Any:
    """On the host if NumPy has its type. A device would copy each part once more, to cut it out."""
    is_plain = jnp.issubdtype(array.dtype, jnp.number) and not getattr(array, "weak_type", False)
    return on_host(array) if is_plain else array


def _sharding_of(leaf: Any) -> Sharding | None:
    if isinstance(leaf, QArray):
        sharding = _sharding_of(next(iter(jax.tree.leaves(leaf)), None))
        if isinstance(sharding, NamedSharding):
            return NamedSharding(sharding.mesh, logical_spec(leaf))
        return sharding
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # As from eval_shape, whose mesh has devices only while it is the current one.
        mesh = jax.sharding.get_mesh()
        is_current = not mesh.empty and mesh.abstract_mesh == sharding.mesh
        return NamedSharding(mesh, sharding.spec) if is_current else None
    return sharding
