"""Which tokens each member of a ring holds."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Share:
    """The first `count` tokens of one member. Their positions always ascend."""

    layout: str
    members: int
    member: int
    length: int  # of a member's whole share
    count: int

    def positions(self) -> Tensor:
        index = torch.arange(self.count, device="cpu")
        if self.layout == "striped":
            return index * self.members + self.member
        if self.layout == "contiguous" or self.members == 1:
            return index + self.member * self.length
        # Of twice as many chunks as members, each holds an early one and its mirror image.
        half = self.length // 2
        early, late = self.member * half, (2 * self.members - 2 - self.member) * half
        return index + torch.where(index < half, early, late)


@functools.lru_cache(maxsize=64)
def keys_before(layout: str, members: int, length: int, rows: int) -> int:
    """How many keys of each member the first `rows` queries of all members see, when causal."""
    everyone = range(members)
    last = max(int(Share(layout, members, one, length, rows).positions()[-1]) for one in everyone)
    shares = (Share(layout, members, one, length, length) for one in everyone)
    return max(int((share.positions() <= last).sum()) for share in shares)
