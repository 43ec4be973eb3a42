"""A way round a race in the MKL 2024 that torch's x86 wheels have.

MKL chooses a function's kernel at its first call. Where two threads make that call together, one
may get a kernel of about half the digits, and so the first step's loss differs from run to run.
"""

from __future__ import annotations

import functools

import torch

_IN_MKL = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


@functools.cache
def settle_kernels() -> None:
    """Make each first call on one number, and so in one thread."""
    for dtype in (torch.float32, torch.float64):
        number = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _IN_MKL.split():
            getattr(torch, name)(number)
