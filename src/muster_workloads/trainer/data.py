"""Training data: text, a byte to a token, or a data set that Megatron has tokenised.

Files are mapped and not read, so their size does not matter.
"""

from __future__ import annotations

import bisect
import mmap
import os
import random
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_TYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64}
_TYPES[8] = torch.uint16
_SCAN_LIMIT = 1 << 28
_BLANK_LINES = re.compile(rb"\n(?:\r?\n)+")


class Batch(NamedTuple):
    tokens: Tensor
    targets: Tensor
    documents: Tensor | None  # an id for each token


class Corpus:
    """One stream of tokens, from which rows are cut at random places."""

    def __init__(self, path: str | None, seq: int, seed: int, vocab: int | None) -> None:
        self._seq, self._seed, self._path = seq, seed, path
        self._index: _Index | None = None
        self._dtype = torch.uint8
        self._data: bytes | mmap.mmap
        if path is None:
            self._data = _sums(seq)
        elif prefix := _megatron_prefix(path):
            self._data = _mapped(prefix + ".bin")
            self._index = _Index(prefix + ".idx", len(self._data))
            self._dtype = self._index.dtype
        else:
            self._data = _mapped(path)
        self.tokens = len(self._data) // self._dtype.itemsize
        if self.tokens <= seq:
            unit = "tokens" if self._index else "bytes"
            raise SystemExit(f"--data {path} has {self.tokens} {unit}, and --seq {seq} needs more.")
        self.vocab = vocab or (self._needed_vocab() if self._index else 256)

    def batch(self, step: int, rows: range, documents: bool = False) -> Batch:
        """Some rows of a step's global batch. A row depends only on the seed, the step and its
        number, so any layout trains on the same data, and a resumed run does too."""
        places = self.tokens - self._seq
        starts = [random.Random(f"{self._seed} {step} {row}").randrange(places) for row in rows]
        tokens = torch.stack([self._read(at, self._seq + 1) for at in starts])
        for token in map(int, tokens.aminmax()):
            if not 0 <= token < self.vocab:
                raise SystemExit(
                    f"--data {self._path or 'of generated sums'} has the token {token}, which "
                    f"--vocab {self.vocab} lacks. Give the tokenizer's size."
                )
        ids = torch.stack([self._document_ids(at) for at in starts]) if documents else None
        return Batch(tokens[:, :-1], tokens[:, 1:], ids)

    def _read(self, at: int, count: int) -> Tensor:
        size = self._dtype.itemsize
        data = bytearray(self._data[at * size : (at + count) * size])
        return torch.frombuffer(data, dtype=self._dtype).long()

    def _needed_vocab(self) -> int:
        if len(self._data) > _SCAN_LIMIT:
            raise SystemExit(f"--data {self._path} does not say its vocabulary. Give --vocab.")
        largest = max(int(self._read(at, 1 << 20).max()) for at in range(0, self.tokens, 1 << 20))
        return (largest // 128 + 1) * 128

    def _document_ids(self, at: int) -> Tensor:
        """In text, a blank line ends a document."""
        if self._index:
            starts = self._index.document_starts(at, at + self._seq)
        else:
            before = max(0, at - 2)  # the row may begin inside a blank line
            gaps = _BLANK_LINES.finditer(self._data, before, at + self._seq)
            starts = [gap.end() for gap in gaps]
        edges = torch.tensor(starts, dtype=torch.long)
        return torch.bucketize(torch.arange(at, at + self._seq), edges, right=True)


class _Index:
    """A .idx file: each sequence's length and offset, and each document's first sequence."""

    def __init__(self, path: str, data_bytes: int) -> None:
        data = memoryview(_mapped(path))
        if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
            raise SystemExit(f"{path} is not the index of a Megatron data set in mmap format.")
        _, version, code, sequences, documents = _HEADER.unpack_from(data)
        if version != 1 or code not in _TYPES:
            raise SystemExit(
                f"{path} has version {version} and type {code}. "
                "Only version 1 with whole-number tokens is known."
            )
        self.dtype = _TYPES[code]
        offsets = _HEADER.size + 4 * sequences
        firsts = offsets + 8 * sequences
        if len(data) < firsts + 8 * documents:
            raise SystemExit(f"{path} is cut short. Copy it again.")
        lengths = data[_HEADER.size : offsets].cast("i")
        self._offsets = data[offsets:firsts].cast("q")
        self._firsts = data[firsts : firsts + 8 * documents].cast("q")[:-1]
        wanted = self._offsets[-1] + lengths[-1] * self.dtype.itemsize if sequences else 0
        if wanted != data_bytes:
            raise SystemExit(
                f"{path} describes {wanted:,} bytes, but its .bin has {data_bytes:,}. "
                "Copy both again."
            )
        self._tokens = wanted // self.dtype.itemsize

    def document_starts(self, start: int, stop: int) -> Sequence[int]:
        low, high = (bisect.bisect(self._firsts, at, key=self._token) for at in (start, stop))
        return [self._token(first) for first in self._firsts[low:high]]

    def _token(self, sequence: int) -> int:
        if sequence >= len(self._offsets):  # an empty document at the end
            return self._tokens
        return self._offsets[sequence] // self.dtype.itemsize


def _megatron_prefix(path: str) -> str | None:
    """Megatron names a data set by what its two files' names share. Either file will do too."""
    if not os.path.isfile(path) and any(os.path.exists(path + end) for end in (".bin", ".idx")):
        return path
    return path[:-4] if path.endswith((".bin", ".idx")) else None


def _mapped(path: str) -> bytes | mmap.mmap:
    try:
        with open(path, "rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            return b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise SystemExit(f"cannot read --data {path}: {error.strerror}.") from None


def _sums(seq: int) -> bytes:
    """Something to learn where there is no file."""
    tables = ("".join(f"{a} plus {b} is {a + b}.\n" for b in range(60)) for a in range(60))
    text = "\n".join(tables).encode()
    return text * (1 + 2 * seq // len(text))
