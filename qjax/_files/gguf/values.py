"""The values in a GGUF header, from bytes and to bytes.

A value is read as plain Python wherever writing that gives its type back, and as NumPy otherwise.
So the types travel with the values, through any copy or merge of the metadata.
"""

import struct
from typing import Any

import numpy as np

from qjax._files.source import Source

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    type_id: np.dtype(code)
    for type_id, code in {
        **{0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?"},
        **{10: "<u8", 11: "<i8", 12: "<f8"},
    }.items()
}
_TYPE_IDS = {dtype: type_id for type_id, dtype in _NUMBERS.items()}

# What Python's numbers are written as. These are the types that llama.cpp insists on for a model's
# sizes and for its token types.
_PLAIN_SCALARS = {bool: np.dtype("?"), int: np.dtype("<u4"), float: np.dtype("<f4")}
_PLAIN_ITEMS = {**_PLAIN_SCALARS, int: np.dtype("<i4")}

_MAX_NESTING = 16
_READ_AHEAD = 1 << 16
_LENGTH = struct.Struct("<Q")
_ENCODING, _ERRORS = "utf-8", "surrogateescape"  # Some vocabularies hold pieces of characters.


class Cursor:
    """Reads values one after another, checking each size against the file before it is used."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._data = bytearray()  # The start of the file, as far as it has been read.
        self.position = 0

    def expect(self, count: int, size: int, what: str) -> None:
        """Raises unless `count` things of at least `size` bytes can follow."""
        if count * size > self._source.size - self.position:
            raise ValueError(
                f"it is cut short or corrupt: at byte {self.position:,} of {self._source.size:,} "
                f"its header calls for {count:,} {what}. Download it again."
            )

    def take(self, size: int) -> bytes:
        self.expect(size, 1, "more bytes")
        self.position += size
        if self.position > (read := len(self._data)):
            end = min(self.position + _READ_AHEAD, self._source.size)
            self._data += self._source.read(read, end - read).data
        return bytes(self._data[self.position - size : self.position])

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self, width: int = 8) -> str:
        """Text after its length, which has `width` bytes."""
        return self.take(self.integer(width)).decode(_ENCODING, _ERRORS)

    def value(self) -> Any:
        """A type id and the value that follows it."""
        type_id = self.integer(4)
        if type_id == _STRING:
            return self.string()
        if type_id == _ARRAY:
            return self._array(depth=1)
        number = self._numbers(type_id, 1)[0]
        return number.item() if number.dtype in _PLAIN_SCALARS.values() else number

    def _array(self, depth: int) -> list[Any] | np.ndarray:
        if depth > _MAX_NESTING:
            raise ValueError(f"its metadata nests arrays more than {_MAX_NESTING} deep.")
        type_id, count = self.integer(4), self.integer(8)
        if type_id == _STRING:
            return self._strings(count)
        if type_id == _ARRAY:
            self.expect(count, 12, "arrays")
            return [self._array(depth + 1) for _ in range(count)]
        numbers = self._numbers(type_id, count)
        return numbers.tolist() if count and numbers.dtype in _PLAIN_ITEMS.values() else numbers

    def _strings(self, count: int) -> list[str]:
        """`count` calls of `string`, inlined, since a vocabulary is most of a header."""
        self.expect(count, _LENGTH.size, "strings")
        strings: list[str] = []
        while len(strings) < count:
            strings.append(self.string())  # This reads ahead, and the loop takes what it has read.
            data, end, limit = self._data, self.position, len(self._data) - _LENGTH.size
            for _ in range(count - len(strings) if end <= limit else 0):
                start = end + _LENGTH.size
                following = start + _LENGTH.unpack_from(data, end)[0]
                if following > limit:
                    break
                strings.append(data[start:following].decode(_ENCODING, _ERRORS))
                end = following
            self.position = end
        return strings

    def _numbers(self, type_id: int, count: int) -> np.ndarray:
        if type_id not in _NUMBERS:
            raise ValueError(
                f"it is corrupt: the metadata before byte {self.position:,} has the unknown value "
                f"type {type_id}."
            )
        dtype = _NUMBERS[type_id]
        self.expect(count, dtype.itemsize, f"{dtype} values")
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)


def encode_string(text: str | bytes) -> bytes:
    data = text.encode(_ENCODING, _ERRORS) if isinstance(text, str) else text
    return _LENGTH.pack(len(data)) + data


def encode_value(value: Any) -> bytes:
    """What `Cursor.value` reads back as `value`."""
    type_id, data = _encode(value)
    return struct.pack("<I", type_id) + data


def is_nested(encoded: bytes) -> bool:
    """Whether an encoded value is an array of arrays."""
    return encoded.startswith(struct.pack("<II", _ARRAY, _ARRAY))


def _encode(value: Any) -> tuple[int, bytes]:
    if isinstance(value, str | bytes):
        return _STRING, encode_string(value)
    if isinstance(value, list | tuple):
        return _ARRAY, _encode_list(value)
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        value = _narrow(np.asarray(value), _PLAIN_SCALARS)
    numbers = np.asarray(value)
    if numbers.dtype not in _TYPE_IDS:
        raise TypeError(f"GGUF has no type for {value!r:.60}.")
    if numbers.ndim > 1:
        return _ARRAY, _encode_list(list(numbers))
    type_id = _TYPE_IDS[numbers.dtype]
    if numbers.ndim == 0:
        return type_id, numbers.tobytes()
    return _ARRAY, struct.pack("<IQ", type_id, len(numbers)) + numbers.tobytes()


def _encode_list(items: list[Any] | tuple[Any, ...]) -> bytes:
    if items and all(isinstance(item, int | float | np.number | np.bool_) for item in items):
        numbers = np.asarray(items)
        if numbers.dtype.kind == "f" and all(type(item) is int for item in items):
            numbers = np.array(items, np.uint64)  # NumPy reads a mix around 2**63 as floats.
        is_typed = all(isinstance(item, np.generic) for item in items)
        return _encode(numbers if is_typed else _narrow(numbers, _PLAIN_ITEMS))[1]
    encoded = [_encode(item) for item in items]
    type_id, *others = {type_id for type_id, _ in encoded} or {_STRING}
    if others:
        raise TypeError("The items of a GGUF array must all be of one type.")
    return struct.pack("<IQ", type_id, len(items)) + b"".join(data for _, data in encoded)


def _narrow(numbers: np.ndarray, plain: dict[type, np.dtype[Any]]) -> np.ndarray:
    """Python's numbers in their usual type, unless they are out of its range."""
    dtype = plain.get(type(numbers.item(0)))
    if dtype is None or numbers.dtype == object:
        return numbers
    with np.errstate(over="ignore"):
        narrow = numbers.astype(dtype)
    fits = narrow == numbers
    if dtype.kind == "f":
        fits = (np.isinf(narrow) == np.isinf(numbers)) & ((narrow == 0) == (numbers == 0))
    return narrow if fits.all() else numbers
