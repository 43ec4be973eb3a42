"""Point-to-point transfers that run while we compute. Every byte of attention passes here."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer:
    def __init__(self, operations: list[dist.P2POp], received: list[Tensor]) -> None:
        self._operations = operations  # they keep what is being sent alive
        self._work = dist.batch_isend_irecv(operations)
        self._received = received

    def wait(self) -> list[Tensor]:
        """What arrived."""
        for work in self._work:
            work.wait()
        self._work, self._operations = [], []
        return self._received


class Wire:
    """Peers are ranks of `group`. All of them post their transfers in the same order."""

    def __init__(self, group: dist.ProcessGroup | None, overlap: bool) -> None:
        self.sent_bytes = 0
        self._group = group
        self._overlap = overlap
        self._ranks = [] if group is None else dist.get_process_group_ranks(group)

    def shift(self, tensors: Sequence[Tensor], to: int, source: int) -> Transfer:
        """Send `tensors`, and receive as many of the same shapes."""
        return self.exchange(tensors, [to] * len(tensors), [source] * len(tensors))

    def exchange(
        self, tensors: Sequence[Tensor], targets: Sequence[int], sources: Sequence[int]
    ) -> Transfer:
        outgoing = [tensor.contiguous() for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        self.sent_bytes += sum(tensor.nbytes for tensor in outgoing)
        # Receives go first: gloo tells the sender that it is ready, and that word must not queue
        # behind our own data.
        sides = ((dist.irecv, incoming, sources), (dist.isend, outgoing, targets))
        operations = [
            dist.P2POp(action, tensor, self._ranks[peer], self._group)
            for action, side, peers in sides
            for tensor, peer in zip(side, peers, strict=True)
        ]
        transfer = Transfer(operations, incoming)
        if not self._overlap:
            transfer.wait()
        return transfer
