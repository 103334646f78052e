"""The two MLX plugins on Linux, under `.ci/metal`. Only metaljax itself runs there."""

import contextlib
import json
from collections.abc import Iterator
from unittest import mock

import jax
import mlx.core as mx
from metaljax.interpreter import REGISTRY

from qjax.lowering.xla import platforms

_CUSTOM_CALL = "stablehlo.custom_call"
# MLX makes these without touching the data. So it does a transpose, but here a copy always follows.
_VIEWS = ("reshape", "broadcast_in_dim", "bitcast_convert", "slice", "optimization_barrier")


@contextlib.contextmanager
def as_jax_mps(*, has_call: bool = True) -> Iterator[None]:
    """metaljax gets the programs that jax-mps would, and passes their custom call on to MLX."""

    def quantized_matmul(interpreter, op, operands, environment):
        assert op.attributes["call_target_name"].value == "mps.quantized_matmul"
        options = json.loads(op.attributes["backend_config"].value)
        return [mx.quantized_matmul(*operands, **options | {"transpose": options["transpose"] > 0})]

    with (
        mock.patch.dict(platforms._PLATFORMS, metal=platforms._PLATFORMS["mps"]),
        mock.patch.dict(REGISTRY, {_CUSTOM_CALL: quantized_matmul} if has_call else {}),
        mock.patch("metaljax.qmm.QMM_ENABLED", False),
    ):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


def bytes_moved(function, *operands) -> int:
    """What the operations of a repeated call read and write, were none fused with another."""
    jax.block_until_ready(function(*operands))
    sizes, moved = {}, []

    def size(array) -> int:
        return sizes[id(array)][0] if id(array) in sizes else array.nbytes

    def count(*arrays) -> None:
        moved.extend(size(array) for array in arrays if array is not None)

    def counting(name, handler):
        def handle(interpreter, op, inputs, environment):
            results = handler(interpreter, op, inputs, environment)
            outputs = [results] if isinstance(results, mx.array) else list(results)
            if name.removeprefix("stablehlo.") in _VIEWS:  # A broadcast is read once.
                for source, view in zip(inputs, outputs, strict=True):
                    sizes[id(view)] = min(size(source), view.nbytes), view
            elif name not in ("func.call", "stablehlo.constant", _CUSTOM_CALL):
                count(*inputs, *outputs)
            return results

        return handle

    def quantized_matmul(*inputs, multiply=mx.quantized_matmul, **options):
        count(*inputs, y := multiply(*inputs, **options))
        return y

    with (
        mock.patch.dict(REGISTRY, {name: counting(name, f) for name, f in REGISTRY.items()}),
        mock.patch.object(mx, "quantized_matmul", quantized_matmul),
    ):
        jax.block_until_ready(function(*operands))
    return sum(moved)
