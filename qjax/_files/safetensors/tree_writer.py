"""Any tree's leaves as tensors, each with a record of what it was."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from qjax._files.leaves import Leaf
from qjax._files.safetensors import tree_format
from qjax._files.safetensors.tree_format import SCALARS, TEXT_ERRORS, Record
from qjax._files.safetensors.writer import (
    TYPE_NAMES,
    Chunks,
    Metadata,
    Planned,
    check_has_values,
    saving,
)
from qjax.formats import registry
from qjax.formats.qarray import QArray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.host import HostRows, on_host
from qjax.formats.qarray.views import is_permuted, storage_key

_BYTE = np.dtype(np.uint8)


def plan_tree(leaves: Sequence[Leaf]) -> tuple[list[Planned], Metadata]:
    plan, records = [], {}
    holders: dict[Hashable, str] = {}
    for name, get, is_lazy in leaves:
        with saving(name):
            check_has_values(value := get())
            holder = name if is_lazy else holders.setdefault(_identity(name, value), name)
            describe = _describe_qarray if isinstance(value, QArray) else _describe_other
            record, planned = describe(holder, value, get)
            del value
        records[name] = record | {"tensor": holder}
        if holder == name:
            plan.append(planned)
    return plan, functools.partial(tree_format.encode_metadata, records)


def _identity(name: str, value: Any) -> Hashable:
    """Equal for tied leaves, which are stored once."""
    if isinstance(value, QArray):
        matrices = value._matrices
        arrays = tuple(map(id, jax.tree.leaves(matrices)[-1:])) if is_permuted(value) else ()
        return storage_key(value), arrays, value.format, matrices.shape
    return id(value) if isinstance(value, jax.Array | np.ndarray) else name


def _describe_qarray(name: str, w: QArray, get: Callable[[], QArray]) -> tuple[Record, Planned]:
    matrices, rows, columns, order = Parts.of(w)
    *stack, n, k = matrices.shape
    # The declaration that will read the bytes, which may have replaced that of the weights.
    format = registry.get(label := registry.stored_name(w.format))
    record: Record = {"type": "qarray", "format": label, "dtype": w.dtype.name}
    record |= {"rows": rows, "columns": columns, "order": order}
    tensors: dict[str, Any] = {name: (_BYTE, (*stack, n, format.row_bytes(k)))}
    if is_permuted(w):
        record["permutation"] = f"{name}.permutation"
        tensors[record["permutation"]] = np.dtype(np.int32), (*stack, k)

    def chunks() -> Chunks:
        stored = HostRows(get()._matrices)
        yield from ((name, raw) for raw in stored.file_bytes(format))
        if "permutation" in record:
            yield record["permutation"], stored.permutations()

    return record, Planned(name, tensors, chunks)


def _describe_other(name: str, value: Any, get: Callable[[], Any]) -> tuple[Record, Planned]:
    record, array = _as_array(value)
    dtype = array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else array.dtype
    if tree_format.dtype_named(dtype_name := tree_format.dtype_name(dtype)) is None:
        raise TypeError(f"its dtype is {dtype}, which is none of JAX's. Cast it, or leave it out.")
    tensor = (
        (dtype, array.shape) if dtype in TYPE_NAMES else (_BYTE, (*array.shape, dtype.itemsize))
    )

    def chunks() -> Chunks:
        yield name, on_host(_as_array(get())[1])

    return record | {"dtype": dtype_name}, Planned(name, {name: tensor}, chunks)


def _as_array(value: Any) -> tuple[Record, Any]:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        if not isinstance(impl := jax.random.key_impl(value), str):
            raise TypeError("it is a key of a custom generator. Save jax.random.key_data of it.")
        return {"type": "key", "impl": impl}, jax.random.key_data(value)
    if isinstance(value, jax.Array):
        return {"type": "array"} | ({"weak": True} if value.weak_type else {}), value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("its mask would be lost. Save its `data` and its `mask` as two leaves.")
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
        return {"type": "numpy" if isinstance(value, np.ndarray) else "numpy_scalar"}, value
    if isinstance(value, str):
        return {"type": "str"}, np.frombuffer(value.encode(errors=TEXT_ERRORS), _BYTE)
    if isinstance(value, bytes):
        return {"type": "bytes"}, np.frombuffer(value, _BYTE)
    if isinstance(value, int) and value.bit_length() > 63:  # As in the state of NumPy's generators.
        raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        return {"type": "int"}, np.frombuffer(raw, _BYTE)
    for kind, dtype in SCALARS.items():
        if isinstance(value, kind):
            return {"type": kind.__name__}, np.asarray(value, dtype)
    raise TypeError(
        f"it is a {type(value).__name__}, which is neither an array nor a pytree, so what it holds "
        "would be lost. Register its class with jax.tree_util, or leave it out."
    )
