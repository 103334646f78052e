"""The rule for `byte_dot`, in whichever instructions the CPU has for it."""

import itertools
from collections.abc import Iterator
from typing import Any

from qjax.lowering.cpu.arrays import Array, Buffer, Context
from qjax.lowering.cpu.ir import Builder, Vector, like, splat
from qjax.lowering.cpu.rules import Site, rule

_NIBBLES = 0x0F0F0F0F
_SIGN_BITS = -0x7F7F7F80  # 0x80808080


class _ByteDot:
    """The operands of one `byte_dot`, for one scale, as whole registers."""

    def __init__(self, c: Context, operands: dict[str, Array], scale: int) -> None:
        self.c, self._operands, self._scale = c, operands, scale
        *_, self.groups, self.quads, self._lanes = operands["codes"].shape
        self.has_offsets, self.has_sub = "offsets" in operands, "sub" in operands
        rows, starts = operands["x"].shape[0], range(0, self._lanes, c.target.lanes)
        # A cell is a register of sums: a row of x by a vector of weight rows.
        self.cells = [(row, start) for start in starts for row in range(rows)]
        if rows > len(starts):  # The operand that there is less of stays in registers.
            self.cells.sort()

    def width(self, start: int) -> int:
        return min(self.c.target.lanes, self._lanes - start)

    def _weights(self, name: str, *position: int) -> Vector:
        vector = self._operands[name].at((self._scale, *position), self.width(position[-1]))
        return self.c.b.resize(vector, self.c.target.lanes)

    def _word(self, name: str, row: int, *position: int) -> Vector:
        operand, b = self._operands[name], self.c.b
        word = b.as_integers(operand.at((row, self._scale, *position, 0), operand.shape[-1]), 32)
        return b.broadcast(word, self.c.target.lanes)

    def codes(self, group: int, quad: int, start: int) -> Vector:
        return self._weights("codes", group, quad, start)

    def sub(self, group: int, start: int) -> Vector:
        return self._weights("sub", group, start)

    def x(self, row: int, group: int, quad: int) -> Vector:
        return self._word("x", row, group, quad)

    def offsets(self, row: int, group: int, run: int) -> Vector:
        return self._word("offsets", row, group, run)


Terms = Iterator[tuple[tuple[int, int], Vector]]  # (cell, what is added to it)


def _terms_by_pairs(dot: _ByteDot, run_length: int, wide: bool) -> Terms:
    """Sums each run in int16, where it may wrap around as long as its total fits."""
    c, b, target = dot.c, dot.c.b, dot.c.target
    assert target.pair_dot and target.pair_sum
    halves, words = splat(0, "i16", 2 * target.lanes), splat(0, "i32", target.lanes)
    # Two full bytes times two of x overflow int16, so wide codes go a nibble at a time.
    shifts = (4, 0) if wide else (0,)
    for group, run in itertools.product(range(dot.groups), range(dot.quads // run_length)):
        sums: dict[tuple[tuple[int, int], int], Vector] = {}
        for quad in range(run * run_length, (run + 1) * run_length):
            for (row, start), shift in itertools.product(dot.cells, shifts):
                codes = dot.codes(group, quad, start)
                if wide:
                    codes = b.binary("and", b.binary("lshr", codes, shift), _NIBBLES)
                x = dot.x(row, group, quad)
                total = b.call(
                    target.pair_dot, halves, b.as_integers(codes, 8), b.as_integers(x, 8)
                )
                if (key := ((row, start), shift)) in sums:
                    total = b.binary("add", sums[key], total)
                elif dot.has_offsets and shift == shifts[0]:
                    total = b.binary("add", b.as_integers(dot.offsets(row, group, run), 16), total)
                sums[key] = c.pin(total)
        for (cell, shift), total in sums.items():
            factor = like(halves, 1 << shift)
            if dot.has_sub:
                low_halves = [lane & ~1 for lane in range(halves.width)]
                sub = b.shuffle(b.as_integers(dot.sub(group, cell[1]), 16), low_halves)
                factor = b.binary("shl", sub, shift)
            yield cell, b.call(target.pair_sum, words, total, factor)


def _portable_quad_dot(b: Builder, total: Vector, codes: Vector, x: Vector) -> Vector:
    for place in range(4):
        code = b.binary("and", b.binary("lshr", codes, 8 * place), 0xFF)
        value = b.binary("ashr", b.binary("shl", x, 24 - 8 * place), 24)
        total = b.binary("add", total, b.binary("mul", code, value))
    return total


def _terms_by_quads(dot: _ByteDot, run_length: int, wide: bool) -> Terms:
    """Sums each group in int32."""
    c, b, target = dot.c, dot.c.b, dot.c.target
    # A wide code with its top bit flipped is the signed `code - zero`, and needs no offset.
    flip = wide and target.signed_codes

    def quad_dot(total: Vector, codes: Vector, x: Vector) -> Vector:
        if not target.quad_dot:
            return _portable_quad_dot(b, total, codes, x)
        codes = b.binary("xor", codes, _SIGN_BITS) if flip else codes
        return c.pin(
            b.call(target.quad_dot, total, total, b.as_integers(codes, 8), b.as_integers(x, 8))
        )

    def offset(row: int, group: int) -> Vector:
        total = splat(0, "i32", 1)
        for run in range(dot.quads // run_length if dot.has_offsets and not flip else 0):
            pair = b.cast(
                "sext", b.as_integers(b.shuffle(dot.offsets(row, group, run), [0]), 16), "i32"
            )
            for half in range(2):
                total = b.binary("add", total, b.shuffle(pair, [half]))
        return b.broadcast(b.binary("shl", total, 4 * wide), target.lanes)

    for group in range(dot.groups):
        sums = {cell: offset(cell[0], group) for cell in dot.cells}
        for quad, (row, start) in itertools.product(range(dot.quads), dot.cells):
            codes, x = dot.codes(group, quad, start), dot.x(row, group, quad)
            sums[row, start] = quad_dot(sums[row, start], codes, x)
        for cell, total in sums.items():
            yield cell, b.binary("mul", total, dot.sub(group, cell[1])) if dot.has_sub else total


@rule("qjax_byte_dot")
def _byte_dot(
    site: Site, *operands: Array, names: tuple[str, ...], run_length: int, wide: bool, **_: Any
) -> Array:
    c, b = site.c, site.c.b
    terms = _terms_by_pairs if c.target.sums_pairs else _terms_by_quads
    result = Buffer.allocate(c, site.shape, site.dtype)
    for scale in range(site.shape[1]):
        dot = _ByteDot(c, dict(zip(names, operands, strict=True)), scale)
        totals: dict[tuple[int, int], Vector] = {}
        for cell, term in terms(dot, run_length, wide):
            totals[cell] = c.pin(b.binary("add", totals[cell], term)) if cell in totals else term
        for (row, start), total in totals.items():
            result.store((row, scale, start), b.resize(total, dot.width(start)))
    return result.read()
