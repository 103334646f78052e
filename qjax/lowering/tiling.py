"""How the two GPU shells divide a product among programs."""

from collections.abc import Mapping

from jax.experimental import pallas as pl

from qjax.pallas.problem import Config, Problem, given

# Rows of x that should be at work on each core. With few rows in a program it takes several
# programs to hide the latency of memory; with many, one keeps the matrix unit busy.
_ROWS_PER_CORE = 64
_MIN_TERMS = 512  # Of each sum in one program. With fewer, adding up the parts costs too much.


def tiles_for_rows(table: Mapping[int, Config], m: int) -> dict[str, int]:
    """The entry of `table` with the least key that is at least `m`, or else its last."""
    return given(table[min((limit for limit in table if limit >= m), default=max(table))])


def default_split(problem: Problem, sizes: Mapping[str, int], cores: int) -> int:
    """Into how many parts to cut each sum, so that there are programs enough to fill the chip."""
    if problem.transposed:
        blocks, terms = pl.cdiv(problem.k, sizes["block_k"]), problem.n
    else:
        blocks, terms = pl.cdiv(problem.n, sizes["block_n"]), problem.k
    programs = problem.groups * pl.cdiv(problem.m, sizes["block_m"]) * blocks
    # The parts pass through memory, so the more rows they have, the fewer there should be.
    most = terms // max(_MIN_TERMS, 16 * min(problem.m, sizes["block_m"]))
    wanted = cores * pl.cdiv(_ROWS_PER_CORE, sizes["block_m"])
    return max(1, min(wanted // programs, most))


def check_powers_of_two(backend: str, config: Config, **limits: tuple[int, int]) -> None:
    """Raises unless each named field is a power of two within its limits."""
    for name, (least, most) in limits.items():
        value = getattr(config, name)
        if value.bit_count() != 1 or not least <= value <= most:
            raise ValueError(
                f"The {backend} backend needs {name} to be a power of two from {least} to {most}, "
                f"not {value}."
            )
