"""Moves a field's bits between a file's blocks and the stored words, in NumPy.

Blocks are first transposed, so that one word of every block lies in one long array. Bits that
travel the same distance then move together, in a few passes over that array.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax.formats.field import Field

_WORD = np.dtype("<u4")
_LOOKUP_COST = 3  # A table lookup takes about as long as this many moves.


class _Move(NamedTuple):
    """Bits that go together: `target ^= (words[source] << shift) & mask`."""

    source: int
    shift: int
    mask: int


class _Lookup(NamedTuple):
    """Bits that scatter from one byte: `target ^= table[that byte of words[source]]`."""

    source: int
    byte: int
    table: np.ndarray


# For each target word, the parts that make it.
_Recipe = dict[int, Sequence[_Move | _Lookup]]


class _Route(NamedTuple):
    """How the blocks that some fields make up are repacked.

    Attributes:
      lead: a block is cut into words from this many bytes before its start, which lines the words
        up with the codes.
      size: the bytes in a block.
      flips: for each stored word, what turns two's complement into offset binary and back.
    """

    lead: int
    size: int
    flips: np.ndarray
    reading: _Recipe
    writing: _Recipe


def read_fields(
    fields: Sequence[Field], block_size: int, blocks: np.ndarray, out: Mapping[str, np.ndarray]
) -> None:
    """Fills each field's `[tiles, words, tile]` from uint8 `[tiles * tile, blocks * bytes]`."""
    route = _route(tuple(fields), block_size)
    tiles, _, tile = out[fields[0].name].shape
    file, words, spare = _workspace(route, tiles, blocks.shape[1] // route.size, tile)
    padded = spare.reshape(-1).view(np.uint8)
    padded[route.lead :][: blocks.size].reshape(blocks.shape)[...] = blocks
    # The first and last word of a block may reach into its neighbours.
    strides = _WORD.itemsize, tile * blocks.shape[1], route.size, blocks.shape[1]
    file[...] = np.ndarray(file.shape, _WORD, padded, strides=strides)

    _follow(route.reading, file, words)
    for word in np.flatnonzero(route.flips):
        words[word] ^= route.flips[word]
    for field, part in zip(fields, _split(fields, words), strict=True):
        target = out[field.name].reshape(tiles, -1, field.words, tile)
        _lanes(target)[...] = _lanes(part.astype(field.word_dtype, copy=False)).transpose(1, 2, 0)


def write_fields(
    fields: Sequence[Field], block_size: int, stored: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The inverse of `read_fields`, as uint8 `[tiles * tile * blocks, bytes]`."""
    route = _route(tuple(fields), block_size)
    tiles, count, tile = stored[fields[0].name].shape
    file, words, spare = _workspace(route, tiles, count // fields[0].words, tile)
    for field, part in zip(fields, _split(fields, words), strict=True):
        part[...] = stored[field.name].reshape(tiles, -1, field.words, tile).transpose(2, 0, 1, 3)
    words ^= route.flips.reshape(-1, 1, 1, 1)
    _follow(route.writing, words, file)
    blocks = spare[: len(file)].reshape(tiles, tile, -1, len(file))
    blocks[...] = file.transpose(1, 3, 2, 0)
    return blocks.reshape(-1, len(file)).view(np.uint8)[:, route.lead :][:, : route.size]


def _workspace(route: _Route, *shape: int) -> list[np.ndarray]:
    """Room for the file's words, the stored words and a spare copy, each `[words, *shape]`.

    It is one allocation because malloc keeps that for the next chunk. Several smaller ones it
    hands back to the system, and faulting them in again takes longer than the work.
    """
    file_words = pl.cdiv(route.lead + route.size, _WORD.itemsize)
    memory = np.empty((2 * file_words + len(route.flips) + 1, *shape), _WORD)
    return np.split(memory, [file_words, file_words + len(route.flips)])


def _split(fields: Sequence[Field], words: np.ndarray) -> list[np.ndarray]:
    return np.split(words, np.cumsum([field.words for field in fields[:-1]], dtype=int))


def _lanes(array: np.ndarray) -> np.ndarray:
    """The last axis as one opaque item, which NumPy copies far faster than a short loop."""
    return array.view(f"V{array.shape[-1] * array.itemsize}")[..., 0]


def _follow(recipe: _Recipe, sources: np.ndarray, targets: np.ndarray) -> None:
    """Makes `targets` of `sources`, both contiguous `[words, ...]`."""
    sources, targets = sources.reshape(len(sources), -1), targets.reshape(len(targets), -1)
    scratch = np.empty_like(targets[0])
    for index, parts in recipe.items():
        target = out = targets[index]
        for part in parts:
            source = sources[part.source]
            if isinstance(part, _Lookup):
                part.table.take(source.view(np.uint8)[part.byte :: 4], out=out, mode="clip")
            else:
                if part.shift:
                    shift = np.left_shift if part.shift > 0 else np.right_shift
                    source = shift(source, abs(part.shift), out=out)
                np.bitwise_and(source, part.mask, out=out)
            if out is scratch:
                target ^= scratch
            out = scratch


@functools.cache
def _route(fields: tuple[Field, ...], block_size: int) -> _Route:
    copies, parities = [], []
    flips: list[int] = []
    for field in fields:
        earlier_fields = np.array([[0], [32 * len(flips)]])
        copies.append(field.copies(block_size) + earlier_fields)
        parities.append(field.parities(block_size) + earlier_fields)
        top_bits = sum(1 << (int(shift) + field.width - 1) for shift in field.shifts(block_size))
        flips += [top_bits if field.signed else 0] * field.words
    file, stored = np.hstack(copies)
    origins, destinations = np.hstack(copies + parities)

    def moves(lead: int) -> int:
        origin = file + 8 * lead
        return len(set(zip(origin // 32, stored // 32, origin - stored, strict=True)))

    lead = min(range(4), key=moves)
    reading, writing = _recipe(origins + 8 * lead, destinations), _recipe(stored, file + 8 * lead)
    return _Route(lead, file.size // 8, np.array(flips, _WORD), reading, writing)


def _recipe(origins: np.ndarray, destinations: np.ndarray) -> _Recipe:
    """The cheaper of moves and lookups for each word, given where each bit comes from and goes.

    A bit with several origins is their XOR.
    """
    by_word = collections.defaultdict(list)
    for origin, destination in zip(origins.tolist(), destinations.tolist(), strict=True):
        by_word[destination // 32].append((origin, destination % 32))

    recipe: _Recipe = {}
    for word, bits in by_word.items():
        masks: dict[tuple[int, int], int] = collections.defaultdict(int)
        for origin, bit in bits:
            masks[origin // 32, bit - origin % 32] |= 1 << bit
        if len(masks) <= _LOOKUP_COST * len({origin // 8 for origin, _ in bits}):
            recipe[word] = [_Move(*key, mask) for key, mask in masks.items()]
            continue
        tables: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(256, _WORD))
        for origin, bit in bits:
            tables[origin // 8] ^= ((np.arange(256, dtype=_WORD) >> (origin % 8)) & 1) << bit
        recipe[word] = [_Lookup(byte // 4, byte % 4, table) for byte, table in tables.items()]
    return recipe
