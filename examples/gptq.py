"""GPTQ: rounds one column at a time, and has the columns still to come make up for each error.

python examples/gptq.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import qjax

BITS, GROUP = 4, 128
FORMAT = qjax.formats.affine(BITS, GROUP, zero_point=True)
DAMPING = 0.01  # Of the inputs' mean square. It keeps their correlations invertible.


@jax.jit
def gptq(weights: jax.Array, inputs: jax.Array) -> qjax.QArray:
    """`weights` `[N, whole groups]`, rounded so that `inputs @ weights.T` changes little."""
    n, k = weights.shape
    hessian = jnp.matmul(inputs.T, inputs, precision="highest")
    hessian += DAMPING * hessian.diagonal().mean() * jnp.eye(k)
    # Row j says how the later columns best absorb an error in column j.
    spread = jnp.linalg.cholesky(jnp.linalg.inv(hessian), upper=True)
    spread /= spread.diagonal()[:, np.newaxis]

    def round_group(weights, first):
        # A group's scale suits its weights as the earlier errors have left them.
        group = lax.dynamic_slice_in_dim(weights, first, GROUP, axis=1)
        fields = qjax.to_fields(qjax.quantize(group, FORMAT))
        scale, zero = (fields[name][:, 0].astype(jnp.float32) for name in ("scale", "zero"))

        def round_column(weights, j):
            steps = weights[:, j] / jnp.where(scale == 0, 1, scale)
            codes = jnp.clip(jnp.round(steps) + zero, 0, 2**BITS - 1)
            error = weights[:, j] - scale * (codes - zero)
            return weights - jnp.outer(error, spread[j]), codes.astype(jnp.uint8)

        weights, codes = lax.scan(round_column, weights, first + jnp.arange(GROUP))
        return weights, fields | {"codes": codes.T}

    _, groups = lax.scan(round_group, weights, jnp.arange(0, k, GROUP))
    fields = {name: values.swapaxes(0, 1).reshape(n, -1) for name, values in groups.items()}
    return qjax.from_fields(FORMAT, fields)


def main() -> None:
    random = np.random.default_rng(0)
    weights = random.standard_normal((256, 512), np.float32)
    # A network's activations are correlated, and a few directions carry most of them.
    mixing = random.standard_normal((512, 512)) / np.sqrt(np.arange(1, 513))[:, np.newaxis]
    seen, unseen = np.float32(random.standard_normal((2, 4096, 512)) @ mixing)
    for name, w in ("rounding", qjax.quantize(weights, FORMAT)), ("GPTQ", gptq(weights, seen)):
        print(f"{name}: output NMSE {qjax.testing.nmse(unseen @ w.T, unseen @ weights.T):.5f}")


if __name__ == "__main__":
    main()
