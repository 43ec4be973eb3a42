"""A group of ranks that share each sequence, and attention over it."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from muster_workloads.attention.function import RingAttention, Route, dense_rows
from muster_workloads.attention.masks import Mask
from muster_workloads.attention.placement import Share
from muster_workloads.attention.ring import Ring
from muster_workloads.attention.sums import Sums
from muster_workloads.attention.ulysses import HEADS, TOKENS, AllToAll
from muster_workloads.attention.wire import Wire
from muster_workloads.rules import must_divide
from muster_workloads.upload import upload

METHODS = ("burst", "ring", "ulysses", "hybrid")
LAYOUTS = ("zigzag", "striped", "contiguous")

_MOST_GROUPS = 8
# A group of heads must still keep the device busy, and its transfers must outweigh their latency.
_LEAST_GROUP_BYTES = 32 << 20
_LEAST_CPU_GROUP_BYTES = 256 << 10


class ContextParallel:
    """Every rank of `group` makes the same calls. With no group, this rank works alone.

    `ulysses` neighbouring ranks trade heads for tokens, and such teams form a ring. It is 1 for
    `burst` and `ring` unless given, all ranks for `ulysses`, and a node's ranks for `hybrid`.

    `node_size` is the number of the group's ranks on each node, and turns on the double ring.
    NCCL runs one group's transfers in order, so give a second group of the same ranks as
    `network_group`: hops within a node then do not wait for those between nodes.

    The heads go round the ring in at most `head_groups` groups, one after another, which divides
    the memory for transfers. By default there are up to 8, where the tensors are large.

    With `compiled`, torch.compile fuses the sums around the kernels. Each new shape is compiled
    anew, so it is for shapes that repeat.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        method: str = "burst",
        layout: str = "zigzag",
        *,
        ulysses: int | None = None,
        node_size: int | None = None,
        network_group: dist.ProcessGroup | None = None,
        overlap: bool = True,
        head_groups: int | None = None,
        compiled: bool = False,
    ) -> None:
        for name, value, known in (("method", method, METHODS), ("layout", layout, LAYOUTS)):
            if value not in known:
                raise ValueError(f'the {name} "{value}" is not one of {", ".join(known)}.')
        counts = {"ulysses": ulysses, "node_size": node_size, "head_groups": head_groups}
        for name, count in counts.items():
            if count is not None and count < 1:
                raise ValueError(f"{name} is {count}, and must be 1 or more.")
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self.method = method
        self.layout = layout
        self.ulysses = team = ulysses or team_size(method, self.size, node_size)
        must_divide("ranks", self.size, "ulysses", team)
        must_divide("ranks", self.size, "node_size", node_size or 1)
        self.compiled = compiled
        self._sums = Sums.compiled() if compiled else Sums()
        self._group = group
        self._head_groups = head_groups
        self._causal = Mask()
        self._wires = Wire(group, overlap), Wire(network_group or group, overlap)
        member, self._place = divmod(self.rank, team)
        self._team = range(member * team, (member + 1) * team)
        peers = range(self._place, self.size, team)
        double = node_size and node_size > team and node_size % team == 0
        per_node = node_size // team if node_size and double else len(peers)
        self._ring = Ring(peers, member, per_node, *self._wires)

    @property
    def sent_bytes(self) -> int:
        """All that this rank has sent so far."""
        return sum(wire.sent_bytes for wire in self._wires)

    def positions(self, seq: int, rank: int | None = None) -> Tensor:
        """Where this rank's tokens stand in a sequence of `seq`, as rotary embeddings need it."""
        check_length(seq, self.size, self.ulysses, self.layout)
        member, place = divmod(self.rank if rank is None else rank, self.ulysses)
        length = seq // self._ring.size
        share = Share(self.layout, self._ring.size, member, length, length)
        return share.positions().chunk(self.ulysses)[place]

    def shard(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's tokens of a tensor whose sequence runs along `dim`. Shift labels first."""
        return whole.index_select(dim, upload(self.positions(whole.shape[dim]), whole.device))

    def gather(self, part: Tensor, dim: int) -> Tensor:
        """The reverse of `shard`, on every rank. No gradient passes through it."""
        part = part.detach().contiguous()
        if self.size == 1:
            return part
        parts = [torch.empty_like(part) for _ in range(self.size)]
        dist.all_gather(parts, part, group=self._group)
        seq = part.shape[dim] * self.size
        order = torch.cat([self.positions(seq, rank) for rank in range(self.size)]).argsort()
        return torch.cat(parts, dim).index_select(dim, order.to(part.device))

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask | None = None, scale: float | None = None
    ) -> Tensor:
        """The tensors are this rank's shards, as (batch, heads, tokens, head size). `k` and `v`
        may have fewer heads than `q`. The mask is causal unless given."""
        # A caller's torch.compile would trace the plans and trials for a minute, and gain nothing.
        # As a decorator, `disable` would make every program import the compiler.
        attend: Callable[..., Tensor] = self._attention
        if torch.compiler.is_compiling():
            attend = torch.compiler.disable(attend)  # type: ignore[no-untyped-call]
        return attend(q, k, v, mask or self._causal, scale)

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None
    ) -> Tensor:
        self._check(q, k, v, mask)
        if self.ulysses > 1:
            if k.shape[1] % self.ulysses:  # too few key heads to go round
                copies = math.lcm(k.shape[1], self.ulysses) // k.shape[1]
                k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
            q, k, v = self._trade(HEADS, q, k, v)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        burst, groups = self.method == "burst", self._count_groups(q, k.shape[1])
        route = Route(self._ring, self.layout, burst, mask, scale, q.shape[2], groups, self._sums)
        out: Tensor = RingAttention.apply(*map(dense_rows, (q, k, v)), route)  # type: ignore[no-untyped-call]
        return self._trade(TOKENS, out)[0] if self.ulysses > 1 else out

    def _count_groups(self, q: Tensor, key_heads: int) -> int:
        if self._ring.size == 1:
            return 1
        least = _LEAST_CPU_GROUP_BYTES if q.device.type == "cpu" else _LEAST_GROUP_BYTES
        most = self._head_groups or max(1, min(_MOST_GROUPS, q.nbytes // least))
        return next(count for count in range(most, 0, -1) if key_heads % count == 0)

    def _trade(self, cut: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(AllToAll.apply(self._wires[0], self._team, self._place, cut, *tensors))  # type: ignore[no-untyped-call]

    def _check(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> None:
        if q.dim() != 4 or not k.shape == v.shape == (q.shape[0], *k.shape[1:2], *q.shape[2:]):
            raise ValueError(
                "q, k and v must be (batch, heads, tokens, head size) and differ only in q's "
                f"heads, but are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
            )
        if not q.dtype == k.dtype == v.dtype:
            raise ValueError(f"q, k and v need one type, not {q.dtype}, {k.dtype} and {v.dtype}.")
        must_divide("heads", q.shape[1], "key heads", k.shape[1])
        must_divide("heads", q.shape[1], "ulysses", self.ulysses)
        check_length(q.shape[2] * self.size, self.size, self.ulysses, self.layout)
        mask.check(q.shape[0], q.shape[2] * self.size)


def team_size(method: str, ranks: int, node_size: int | None) -> int:
    """How many ranks trade heads for tokens, where the caller does not say."""
    if method != "hybrid":
        return ranks if method == "ulysses" else 1
    if node_size and 1 < node_size < ranks:
        return node_size
    return next((factor for factor in range(2, ranks + 1) if ranks % factor == 0), 1)


def check_length(seq: int, ranks: int, team: int, layout: str, name: str = "seq") -> None:
    unit, note = ranks, ""
    if layout == "zigzag" and ranks > team:
        unit = math.lcm(ranks, 2 * ranks // team)
        note = f", since the zigzag layout gives two chunks to each of {ranks // team} in the ring"
    what = "the context-parallel ranks" if unit == ranks else "2 x the context-parallel ranks"
    must_divide(name, seq, what, unit, only_value=True, note=note * (unit != ranks))
