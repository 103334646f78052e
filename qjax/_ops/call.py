"""A call's options, resolved once. They are the primitive's parameter, and give its `Problem`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from qjax._ops.options import backend_from_environment, current_options, tuning_generation
from qjax._ops.rounding import check_activations, round_activations
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.layout import gathered
from qjax.formats.qarray.views import view_index
from qjax.lowering import dispatch
from qjax.pallas.problem import ZERO_POINT, Activations, Config, Precision
from qjax.pallas.routing import Routing

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """All that is fixed about a product, apart from its operands. See `Problem`.

    Attributes:
      format: None if the weights are a plain array, which is multiplied with `dense_precision`.
      dtype: of the call's result.
      routing: if there is one, it describes x and the result. Their rows are then sorted into
        groups, which are those of the `Problem`.
      constant_ids: the matrices are picked by constants of the program that makes the call.
      tuning: whether tuning results may supply the config.
      generation: of those results, so that JAX's caches hold no lowering from older ones.
    """

    format: Format | None
    activations: Activations = Activations.FLOAT
    precision: Precision = Precision.DEFAULT
    dense_precision: lax.PrecisionLike = None
    dtype: np.dtype[Any] | None = None
    narrow: bool = False
    transposed: bool = False
    routing: Routing | None = None
    constant_ids: bool = False
    backend: str | None = None
    config: Config | None = None
    tuning: bool = True
    generation: int = 0

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    def narrowed(self, x: jax.Array) -> "Call":
        """For a product that nothing is added to, and so can be rounded as it is written."""
        is_plain = x.dtype == self.dtype and self.activations not in ZERO_POINT
        return self.replace(narrow=is_plain and x.dtype in (jnp.bfloat16, jnp.float16))

    def widened(self) -> "Call":
        """For a product that is one term of a sum."""
        return self.replace(narrow=False)

    def prepare(self, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """x as the kernels take it, and any factor that each row of the result then lacks."""
        if self.activations in ZERO_POINT:
            return round_activations(self.activations, x.astype(jnp.float32))
        is_fit = self.format is None or x.dtype in _KERNEL_DTYPES
        return x if is_fit else x.astype(jnp.float32), None

    def multiply_dense(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """`x @ w.mT` for a plain array, summed in float32 or wider."""
        wide = jnp.float64 if jnp.float64 in (x.dtype, w.dtype) else jnp.float32
        if x.dtype != w.dtype:
            x, w = x.astype(wide), w.astype(wide)
        axes = "k,...nk->...n" if x.ndim == 1 else "...mk,...nk->...mn"
        with jax.numpy_rank_promotion("allow"):
            return jnp.einsum(
                axes, x, w, precision=self.dense_precision, preferred_element_type=wide
            )


def times(y: jax.Array, factor: jax.Array | None) -> jax.Array:
    """A product with the factor that `Call.prepare` took out."""
    if factor is None:
        return y
    # Over a mesh, the result's rows need not be split as those of x were.
    return y * lax.broadcast_to_rank(gathered(lax.stop_gradient(factor)).astype(y.dtype), y.ndim)


def static_options(
    activations: str | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    backend: str | None,
    config: Config | None,
    operands: tuple[Any, ...] = (),
) -> tuple[Any, ...]:
    """A call's options as one static argument of `jax.jit`, for `resolve` to read within."""
    check_activations(activations)
    dispatch.check_name(backend)
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config takes a qjax.Config, not {config!r}.")
    precision = tuple(precision) if isinstance(precision, list) else precision
    constant_ids = _has_constant_views(operands)
    return activations, precision, preferred_element_type, backend, config, constant_ids


def _has_constant_views(operands: tuple[Any, ...]) -> bool:
    """Whether these include `stack[i]` within a trace, with no `i` traced. Within jit, all are."""
    indices = [index for a in operands if (index := view_index(a)) is not None]
    return bool(indices) and not _is_traced(indices) and _is_traced(operands)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def resolve(x: Any, w: Any, options: tuple[Any, ...]) -> Call:
    """Checks the types of a product's operands, and fills in the defaults."""
    activations, precision, preferred_element_type, backend, config, constant_ids = options
    _check_operands(x, w)
    dtype = x.dtype if preferred_element_type is None else np.dtype(preferred_element_type)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"preferred_element_type must be a floating type, not {dtype}.")

    defaults = current_options()
    activations = Activations(activations or defaults.activations or "float")
    if activations in ZERO_POINT:  # The rounded x needs all of float32.
        precision = lax.Precision.HIGHEST
    if not isinstance(w, QArray):
        if backend not in (None, "xla") or config is not None:
            raise ValueError(
                f"XLA itself multiplies by a plain array, so backend={backend!r} with "
                f"config={config} cannot run. Quantize w, or use qjax.options(backend=...), "
                "which applies to QArrays only."
            )
        return Call(format=None, activations=activations, dense_precision=precision, dtype=dtype)
    backend = backend or defaults.backend
    if backend is None and (backend := backend_from_environment()) == "xla":
        config = None  # It was written for a kernel, and this is how to do without one.
    return Call(
        format=w.format,
        activations=activations,
        precision=_precision_of(precision),
        dtype=dtype,
        constant_ids=constant_ids,
        backend=backend,
        config=config,
        tuning=defaults.tuning,
        generation=tuning_generation(),
    )


def as_traced(*arguments: Any) -> Any:
    """Arguments as `jax.jit` hands them over, even where `disable_jit` or `debug_nans` skips it."""
    return jax.tree.map(jnp.asarray, arguments)


def check_weights(w: Any) -> None:
    """Raises unless `w` is a QArray or floating array."""
    if not isinstance(w, QArray | jax.Array):
        raise TypeError(f"w must be a QArray or an array, but it is a {type(w).__name__}.")
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(
            f"Plain weights must be floating, not {w.dtype}. If these are packed bytes, read them "
            "with qjax.from_bytes."
        )


def _check_operands(x: Any, w: Any) -> None:
    if isinstance(x, QArray):
        raise TypeError(
            f"x is {x!r}, but only the weights, which come second, can be quantized. Swap the "
            "arguments, or if both are QArrays, use qjax.dequantize(x)."
        )
    if not isinstance(x, jax.Array):
        raise TypeError(f"x must be an array, not a {type(x).__name__}. Use jnp.asarray(x).")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"x must be floating, not {x.dtype}. Use x.astype(jnp.float32); activations='int8' "
            "then rounds it for an integer product."
        )
    check_weights(w)


def check_matrices(x: jax.Array, w: QArray | jax.Array) -> None:
    """Raises unless x is `[..., K]` and w is `[..., N, K]`."""
    if w.ndim < 2:
        raise ValueError(f"w must be [..., N, K], not {w.shape}. A single row is (1, K).")
    if x.shape[-1:] != w.shape[-1:]:
        transposed = x.shape[-1:] == w.shape[-2:-1]
        raise ValueError(
            f"x of shape {x.shape} must end in K = {w.shape[-1]}, as w of shape {w.shape} does. "
            f"The product is x @ w.T, with w as [N, K]"
            + (". For a kernel that is [K, N], pass w.T." if transposed else ".")
        )


def _precision_of(precision: Any) -> Precision:
    preset = lax.DotAlgorithmPreset.BF16_BF16_F32_X3
    asked = jax.default_matmul_precision.value if precision is None else precision
    if asked in (preset, preset.name):
        return Precision.THREE_PASSES
    return Precision.HIGHEST if _is_precise(precision) else Precision.DEFAULT


def _is_precise(precision: Any) -> bool:
    """Whether `precision`, in any form that `jnp.matmul` takes, asks for more than the default."""
    if precision is None:
        precision = jax.default_matmul_precision.value or lax.Precision.DEFAULT
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision != lax.DotAlgorithmPreset.DEFAULT
    if isinstance(precision, tuple) and len(precision) == 2:
        return any(map(_is_precise, precision))
    if precision in lax.DotAlgorithmPreset.__members__:
        return _is_precise(lax.DotAlgorithmPreset[precision])
    try:
        return lax.Precision(precision) != lax.Precision.DEFAULT
    except ValueError:
        raise ValueError(
            f"Unknown precision={precision!r}. Use None, 'default', 'high', 'highest', or "
            "anything else that jnp.matmul takes."
        ) from None
