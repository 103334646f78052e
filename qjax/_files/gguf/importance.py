"""The importance matrices that llama-imatrix writes."""

import numpy as np

from qjax._files.gguf.load import load_gguf

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importance(path: str) -> dict[str, np.ndarray]:
    """The mean square of the activations that each tensor met, as `[matrices, K]`."""
    try:
        file = load_gguf(path)
    except ValueError as error:
        raise ValueError(
            f"{error} If it is an importance matrix in the older layout, convert it with "
            "`llama-imatrix -m MODEL --in-file OLD -o NEW.gguf`."
        ) from None
    names = [key.removesuffix(_SUMS) for key in file if key.endswith(_SUMS)]
    if not names:
        raise ValueError(f"{path!r} is no importance matrix. Make one with llama-imatrix.")

    importance = {}
    for name in names:
        sums = np.atleast_2d(np.asarray(file[name + _SUMS], np.float32))
        counts = np.asarray(file.get(name + _COUNTS, ()), np.float32).reshape(-1, 1)
        is_sound = all((np.isfinite(part) & (part >= 0)).all() for part in (sums, counts))
        if sums.ndim != 2 or len(counts) != len(sums) or not is_sound:
            raise ValueError(
                f"{path!r} is corrupt: {name!r} needs a count for each row of sums, all finite and "
                "not negative. Make it again with llama-imatrix."
            )
        # Of an expert that no token was routed to, all columns count alike.
        importance[name] = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
    return importance
