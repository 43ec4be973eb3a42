"""Training text, a byte to a token."""

from __future__ import annotations

import mmap
import os
import random

import torch
from torch import Tensor

VOCAB = 256


class Corpus:
    """A text file, mapped and not read, so that its size does not matter."""

    def __init__(self, path: str | None, seq: int, seed: int) -> None:
        self._seq = seq
        self._seed = seed
        self._text: bytes | mmap.mmap = _sums(seq) if path is None else _mapped(path, seq)

    def batch(self, step: int, rows: range) -> tuple[Tensor, Tensor]:
        """Some rows of a step's global batch, as tokens and targets. A row depends only on the
        seed, the step and its number, so any number of ranks trains on the same data."""
        places = len(self._text) - self._seq
        starts = [random.Random(f"{self._seed} {step} {row}").randrange(places) for row in rows]
        data = bytearray(b"".join(self._text[at : at + self._seq + 1] for at in starts))
        tokens = torch.frombuffer(data, dtype=torch.uint8).view(len(rows), -1).long()
        return tokens[:, :-1], tokens[:, 1:]


def _mapped(path: str, seq: int) -> mmap.mmap:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= seq:
                raise SystemExit(f"--data {path} has {size} bytes, and --seq {seq} needs more.")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise SystemExit(f"cannot read --data {path}: {error.strerror}.") from None


def _sums(seq: int) -> bytes:
    """Something to learn where there is no file."""
    text = "".join(f"{a} plus {b} is {a + b}.\n" for a in range(60) for b in range(60)).encode()
    return text * (1 + 2 * seq // len(text))
