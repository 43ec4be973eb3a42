"""Masks, as tiles that a fused kernel computes with no mask tensor.

Positions ascend within a share, so under each of our masks a query sees one unbroken range of a
share's keys. From one query to the next, each end of that range stands still, moves by one, or
jumps. Between jumps the allowed area is therefore a rectangle with a triangle at either side.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from muster_workloads.attention import bands
from muster_workloads.attention.placement import Share


class Tile(NamedTuple):
    batch: slice
    queries: slice
    keys: slice
    # The triangles are square and have their diagonal. `lower` is what kernels call causal.
    shape: Literal["full", "lower", "upper"]


class Mask:
    """Which keys a query sees, by position in the whole sequence. Use one for all layers: it
    remembers how it is computed.

    `window` allows keys less than that far away. `documents` has an id for each token of the
    whole, unsharded batch, as (batch, sequence); a query sees only its own document.
    """

    def __init__(
        self, causal: bool = True, window: int | None = None, documents: Tensor | None = None
    ) -> None:
        if window is not None and window < 1:
            raise ValueError(f"the window is {window}, and must be 1 or more.")
        self.causal = causal
        self.window = window
        self._documents = None if documents is None else documents.cpu()
        if self._documents is not None and self._documents.dim() == 1:
            self._documents = self._documents.unsqueeze(0)
        self._edges = [] if self._documents is None else [_edges(row) for row in self._documents]
        self._tiles: dict[tuple[Share, Share], list[Tile]] = {}
        self._packs: dict[tuple[Share, Share, int, torch.device], list[bands.Pack]] = {}

    @property
    def is_plain(self) -> bool:
        """Whether it has neither documents nor a window."""
        return not (self._edges or self.window)

    def check(self, batch: int, seq: int) -> None:
        if self._documents is not None and self._documents.shape not in ((1, seq), (batch, seq)):
            raise ValueError(
                f"documents has the shape {tuple(self._documents.shape)}, and needs an id for each "
                f"token of the whole sequence: ({batch}, {seq})."
            )

    def tiles(self, queries: Share, keys: Share) -> list[Tile]:
        if (queries, keys) not in self._tiles:
            self._tiles[queries, keys] = list(self._plan(queries, keys))
        return self._tiles[queries, keys]

    def cuts(self, queries: Share, keys: Share) -> bool:
        """Whether documents or the window can make more of this block than a causal mask does."""
        if self._edges or not self.window:
            return bool(self._edges)
        return any(band.cuts[0] for band in self._bands(queries, keys)[0])

    def packs(
        self, queries: Share, keys: Share, batch: int, device: torch.device
    ) -> list[bands.Pack]:
        key = (queries, keys, batch, device)
        if key not in self._packs:
            rows = self._bands(queries, keys)
            self._packs[key] = list(bands.packs(rows * (batch // len(rows)), device))
        return self._packs[key]

    def _bands(self, queries: Share, keys: Share) -> list[list[bands.Band]]:
        seq = queries.members * queries.length
        back = min(self.window or seq, seq) - 1
        rows = [edges.tolist() for edges in self._edges] or [[0, seq]]
        return [bands.bands(queries, keys, row, back, 0 if self.causal else back) for row in rows]

    def _plan(self, queries: Share, keys: Share) -> Iterator[Tile]:
        at, key_positions = queries.positions(), keys.positions()
        seq = queries.members * queries.length
        reach = min(self.window or seq, seq)
        for row, edges in enumerate(self._edges or [torch.tensor([0, seq], device="cpu")]):
            document = torch.searchsorted(edges, at, right=True)
            start = torch.maximum(edges[document - 1], at - reach + 1)
            stop = torch.minimum(edges[document], at + (1 if self.causal else reach))
            ranges = torch.searchsorted(key_positions, torch.stack([start, stop]))
            yield from _cover(slice(row, row + 1) if len(self._edges) > 1 else slice(None), ranges)


def _edges(ids: Tensor) -> Tensor:
    """Where each document starts, and where the last one ends."""
    runs, lengths = torch.unique_consecutive(ids, return_counts=True)
    if len(runs) != len(runs.unique()):
        raise ValueError("the tokens of a document must stand together, but an id comes back.")
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _cover(batch: slice, ranges: Tensor) -> Iterator[Tile]:
    """Tiles for queries whose keys start at `ranges[0]` and stop at `ranges[1]`."""
    ranges = torch.where(ranges[0] < ranges[1], ranges, -2)  # from here, any range is a jump
    moves = ranges.diff(dim=1)
    bends = (moves.diff(dim=1) != 0).any(dim=0).nonzero().flatten() + 1
    row, rows = 0, ranges.shape[1]
    for last in [*bends.tolist(), rows - 1]:  # the rows up to `last` move alike
        while row < last or row == last == rows - 1:  # a last row alone goes with the next ones
            start, stop = ranges[:, row].tolist()
            left, right = moves[:, row].tolist() if row < last else (0, 0)
            count = last - row + 1 if {left, right} <= {0, 1} else 1
            if left and right:  # the two triangles must not meet
                count = max(1, min(count, stop - start - 1))
            if count == 1:
                left = right = 0
            if start < stop:
                queries, inner, outer = slice(row, row + count), start + left * count, stop - right
                if left:
                    yield Tile(batch, queries, slice(start, inner), "upper")
                if inner < outer:
                    yield Tile(batch, queries, slice(inner, outer), "full")
                if right:
                    yield Tile(batch, queries, slice(outer, outer + count), "lower")
            row += count
