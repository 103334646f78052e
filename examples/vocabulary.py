"""Text to tokens and back, from a GGUF file's metadata, for llama.py."""

import heapq
from collections.abc import Callable, Mapping
from typing import Any

import regex
from gguf import TokenType

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# For each kind of tokenizer, the patterns that cut text into words, one after another.
_WORDS = {
    "sentencepiece": [r" *[^ ]+| +"],
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}|\P{N}+", _GPT2],
    "llama-bpe": [_LLAMA3],
}

# Byte-level vocabularies spell visible bytes as themselves, and the others as U+0100 onwards.
_HIDDEN = [*range(33), *range(127, 161), 173]
_LETTERS = {byte: byte for byte in range(256)} | {b: 256 + i for i, b in enumerate(_HIDDEN)}
_BYTES = {letter: byte for byte, letter in _LETTERS.items()}


class Vocabulary:
    """Byte-pair encoding, in the byte-level form of Llama 3 or SentencePiece's of Llama 2."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self.kind = "sentencepiece" if keys.get("model") == "llama" else keys.get("pre")
        if self.kind not in _WORDS:
            raise ValueError(f"The file's tokenizer is {self.kind!r}, not one of {list(_WORDS)}.")
        self.pieces, self.types = keys["tokens"], keys["token_type"]
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}
        self.ranks = {pair: rank for rank, pair in enumerate(keys.get("merges", []))}
        self.scores = dict(zip(self.pieces, keys.get("scores", []), strict=False))
        self.space = " " * keys.get("add_space_prefix", self.kind == "sentencepiece")
        has_start = keys.get("add_bos_token", self.kind in ("sentencepiece", "llama-bpe"))
        self.start = [keys["bos_token_id"]] if has_start else []
        self.ends = {keys.get(f"{name}_token_id") for name in ("eos", "eot", "eom")}
        kinds = TokenType.CONTROL, TokenType.USER_DEFINED
        self.special = {p for p, t in zip(self.pieces, self.types, strict=True) if t in kinds}

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, in which special ones such as `<|im_start|>` may be spelled out."""
        tokens = list(self.start)
        for part in filter(None, regex.split(r"(\L<special>)", text, special=self.special)):
            if part in self.special:
                tokens.append(self.ids[part])
                continue
            words = [self.space + part]
            for pattern in _WORDS[self.kind]:
                words = [piece for word in words for piece in regex.findall(pattern, word)]
            tokens += [self.ids[piece] for word in words for piece in self._spell(word)]
        return tokens

    def decode(self, token: int) -> bytes:
        """The bytes of a token, which may be part of a character."""
        piece, kind = self.pieces[token], self.types[token]
        if kind == TokenType.BYTE:
            return bytes.fromhex(piece[3:5])
        if kind != TokenType.NORMAL or self.kind == "sentencepiece":
            return piece.replace("▁", " ").encode()
        return piece.translate(_BYTES).encode("latin-1")

    def _spell(self, word: str) -> list[str]:
        if self.kind == "sentencepiece":
            pieces = _merge(word.replace(" ", "▁"), self._rank_by_score)
            spelled = (
                [p] if p in self.ids else [f"<0x{b:02X}>" for b in p.encode()] for p in pieces
            )
            return [piece for group in spelled for piece in group]
        word = word.encode().decode("latin-1").translate(_LETTERS)
        if self.kind == "llama-bpe" and word in self.ids:
            return [word]
        return _merge(word, lambda left, right: self.ranks.get(f"{left} {right}"))

    def _rank_by_score(self, left: str, right: str) -> float | None:
        return -self.scores[left + right] if left + right in self.scores else None


def _merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Joins neighbouring pieces, from single letters on, lowest rank first, while any has one."""
    ends = {start: start + 1 for start in range(len(word))}
    starts = {end: start for start, end in ends.items()}
    queue: list[tuple[float, int, int, int]] = []

    def offer(middle: int) -> None:
        if middle in starts and middle in ends:
            start, end = starts[middle], ends[middle]
            if (priority := rank(word[start:middle], word[middle:end])) is not None:
                heapq.heappush(queue, (priority, start, middle, end))

    for middle in range(len(word)):
        offer(middle)
    while queue:
        _, start, middle, end = heapq.heappop(queue)
        if ends.get(start) == middle and ends.get(middle) == end:
            del starts[middle], ends[middle]
            starts[end], ends[start] = start, end
            offer(start)
            offer(end)
    return [word[start:end] for start, end in ends.items()]
