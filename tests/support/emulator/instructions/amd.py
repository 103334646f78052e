"""AMD's instructions as its ISA manuals define them, under opcodes that PTX does not have."""

import numpy as np

from tests.support.emulator.dtypes import join, split
from tests.support.emulator.errors import EmulationError
from tests.support.emulator.instructions.collectives import across_lanes
from tests.support.emulator.instructions.integers import byte_dot
from tests.support.emulator.instructions.matrices import bfloat16_pairs, multiply_accumulate
from tests.support.emulator.instructions.table import defines, uniform

_WAVE_SIZE = 64


def _check_unused(*modifiers):
    if np.any(modifiers):
        raise EmulationError("unknown modifier")


@defines(r"amd\.v_perm_b32")
def _permute():
    """Selectors 0 to 7 pick a byte, 8 to 11 the sign of an odd one, 12 zeros, and the rest ones."""

    def permute(high, low, selectors):
        pool = split(join([low, high]), np.int8)
        constants = np.broadcast_to(np.int8([0, -1]), (len(pool), 2))
        choices = np.concatenate([pool, pool[:, 1::2] >> 7, constants], axis=1)
        return join(np.take_along_axis(choices, np.minimum(split(selectors, np.uint8), 13), 1).T)

    return uniform(permute, "b32", 3)


@defines(r"amd\.v_dot4_i32_iu8")
def _dot():
    def widen(is_signed, words):
        return np.where(is_signed[:, None], split(words, np.int8), split(words, np.uint8))

    def dot(a_is_signed, a, b_is_signed, b, total, clamp):
        _check_unused(clamp)
        return byte_dot(widen(a_is_signed, a), widen(b_is_signed, b), total)

    return uniform(dot, "s32", 6)


@defines(r"amd\.v_mfma_f32_16x16x16_bf16")
def _mfma():
    """Lane 16 * g + t holds these, where h is a register's half.

    A[t, 4 * g + 2 * r + h] in register r
    B[4 * g + 2 * r + h, t] in register r
    C[4 * g + r, t]         in register r
    """

    def multiply(threads, *registers):
        _check_unused(*registers[8:])
        a, b = bfloat16_pairs(registers[:4]).reshape(2, 2, -1, 4, 16, 2)
        c = np.stack(registers[4:8]).reshape(4, -1, 4, 16)
        d = multiply_accumulate(
            np.einsum("rwgth->wtgrh", a).reshape(-1, 16, 16),
            np.einsum("rwgth->wgrht", b).reshape(-1, 16, 16),
            np.einsum("rwgt->wgrt", c).reshape(-1, 16, 16),
        )
        return np.einsum("wgrt->rwgt", d.reshape(-1, 4, 4, 16)).reshape(4, -1)

    return across_lanes(multiply, ["f32"] * 4, ["b32"] * 4 + ["f32"] * 4 + ["b32"] * 3, _WAVE_SIZE)


@defines(r"amd\.v_wmma_f32_16x16x16_bf16\.(gfx11|gfx12)")
def _wmma(generation):
    """In a wave of 32, lane 16 * g + t holds these, where h is a register's half.

    gfx11: A[t, 2 * r + h] and B[2 * r + h, t] in register r, whatever g is
           C[2 * r + g, t] in register r
    gfx12: A[t, 8 * i + 4 * g + 2 * j + h] and the same of B in register 2 * i + j
           C[8 * g + r, t] in register r
    """
    words, rows = (8, "rg") if generation == "gfx11" else (4, "gr")

    def matrix(registers):
        """[waves, t, k]."""
        pairs = bfloat16_pairs(registers).reshape(words, -1, 2, 16, 2)
        if generation == "gfx12":
            return np.einsum("ijwgth->wtigjh", pairs.reshape(2, 2, -1, 2, 16, 2)).reshape(
                -1, 16, 16
            )
        if np.any(pairs[:, :, 0].view(np.uint16) != pairs[:, :, 1].view(np.uint16)):
            raise EmulationError("the halves of a wave hold different matrices")
        return np.einsum("rwth->wtrh", pairs[:, :, 0]).reshape(-1, 16, 16)

    def multiply(threads, *registers):
        a, b = matrix(registers[:words]), matrix(registers[words : 2 * words])
        c = np.einsum(f"rwgt->w{rows}t", np.stack(registers[-8:]).reshape(8, -1, 2, 16))
        d = multiply_accumulate(a, b.swapaxes(1, 2), c.reshape(-1, 16, 16)).reshape(c.shape)
        return np.einsum(f"w{rows}t->rwgt", d).reshape(8, -1)

    return across_lanes(multiply, ["f32"] * 8, ["b32"] * 2 * words + ["f32"] * 8, 32)
