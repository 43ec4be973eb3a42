"""Sequence-level selective checkpointing.

A checkpointed layer keeps only its input, and so computes attention twice. Under a causal mask the
late tokens cost the most, so we also keep their attention output. Keeping the second half leaves a
quarter of attention's forward work to do again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Result = tuple[Tensor, Tensor]  # attention's output and log-sum-exp

_current = threading.local()  # the backward pass may run on a thread of its own


def checkpoint(function: Callable[..., Any], *arguments: Any, keep: float = 0.5) -> Any:
    """Like torch's `checkpoint`, but each ContextParallel.attention inside `function` keeps its
    output for the last `keep` of the sequence: 0 keeps none, and 1 recomputes no attention."""
    from torch.utils import checkpoint as plain

    if not 0 <= keep <= 1:
        raise ValueError(f"keep is {keep}, and must be from 0 to 1.")
    kept: list[Result] = []
    return plain.checkpoint(
        function,
        *arguments,
        use_reentrant=False,
        context_fn=lambda: (_Pass(keep, kept, again=False), _Pass(keep, kept, again=True)),
    )


def attend(first_rows: Callable[[int], Result], length: int) -> Result:
    """Attention for all `length` rows, of which `first_rows(n)` computes the first n."""
    current: _Pass | None = getattr(_current, "value", None)
    return current.attend(first_rows, length) if current else first_rows(length)


class _Pass:
    def __init__(self, keep: float, kept: list[Result], again: bool) -> None:
        self._keep = keep
        self._kept = kept
        self._again = again

    def __enter__(self) -> None:
        self._outer, _current.value = getattr(_current, "value", None), self
        self._replay = iter(self._kept)

    def __exit__(self, *_: object) -> None:
        _current.value = self._outer

    def attend(self, first_rows: Callable[[int], Result], length: int) -> Result:
        cut = int(length * (1 - self._keep))
        if cut == length:
            return first_rows(length)
        if not self._again:
            out, lse = first_rows(length)
            self._kept.append((out[:, :, cut:].clone(), lse[:, :, cut:].clone()))
            return out, lse
        late_out, late_lse = next(self._replay)
        if cut == 0:
            return late_out.detach(), late_lse
        out, lse = first_rows(cut)
        return torch.cat([out, late_out], 2), torch.cat([lse, late_lse], 2)
