"""The files that nodes lack, as the relay's payload."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence

from muster.agent.transfer.relay.packets import PIECE, Source
from muster.agent.transfer.tree import diff as tree
from muster.agent.transfer.tree.writer import CLOSE, DATA, OPEN, RECORD, Writer
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.transfer.files.listing import Listing
from muster.transfer.relay.payload import Spec, spec

_TRIES = 3
_ZEROS = bytes(PIECE)


class Files:
    def __init__(self, listing: Listing, key: str) -> None:
        self.unreadable: dict[int, str] = {}  # at the source, and why
        self.sent: dict[Node, int] = {}  # the bytes that each lacked at first
        self.missing: dict[Node, list[int]] = {}
        self._listing, self._key = listing, key
        self._offsets: dict[Node, dict[int, int]] = {}

    async def need(self, node: Node, deliveries: int) -> int:
        wanted = {pair[0]: pair[1] for pair in await node.call(tree.wanted, key=self._key)}
        self.missing[node] = list(wanted)
        offsets = {index: at for index, at in wanted.items() if index not in self.unreadable}
        if offsets and deliveries >= _TRIES:
            path = self._listing.root / self._listing.paths[min(offsets)]
            problem = f"did not get a true copy of {path} in {_TRIES} tries"
            raise HostError(node.name, problem, "Is something still writing to it?", "environment")
        self._offsets[node] = offsets
        size = sum(self._listing.sizes[index] - at for index, at in offsets.items())
        self.sent.setdefault(node, size)
        return size + len(offsets)

    def sink(self, node: Node) -> Spec:
        return spec(Writer, key=self._key)

    def source(self, order: Sequence[Node]) -> tuple[Source, int]:
        plan: dict[int, tuple[int, int]] = {}
        for place, node in enumerate(order):
            for index, offset in self._offsets[node].items():
                plan[index] = min(offset, plan[index][0]) if index in plan else offset, place
        size = sum(self._listing.sizes[index] - offset for index, (offset, _) in plan.items())
        return _Reader(self._listing, plan, self.unreadable), size


class _Reader(Source):
    """`plan` has each file's offset to start at, and the last place in the chain that wants it."""

    def __init__(
        self, listing: Listing, plan: dict[int, tuple[int, int]], unreadable: dict[int, str]
    ) -> None:
        self._listing, self._plan, self._unreadable = listing, plan, unreadable
        self._closed = False

    def close(self) -> None:
        self._closed = True

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        records: list[bytes] = []
        size = reach = 0
        for index, (offset, last) in sorted(self._plan.items()):
            try:
                for kind, number, body in self._records(index, offset):
                    records += RECORD.pack(kind, index, number, len(body)), body
                    size, reach = size + RECORD.size + len(body), max(reach, last)
                    # With an offset, the nodes can read their part while this side reads its own.
                    if size >= PIECE or (kind == OPEN and offset):
                        yield reach, b"".join(records)
                        records, size, reach = [], 0, 0
            except OSError as error:
                self._unreadable[index] = error.strerror or str(error)
        if records:
            yield reach, b"".join(records)

    def _records(self, index: int, offset: int) -> Iterator[tuple[int, int, bytes]]:
        path = os.path.join(self._listing.root, self._listing.paths[index])
        with open(path, "rb", buffering=0) as file:
            before, digest, at = os.fstat(file.fileno()), hashlib.sha256(), 0
            sparse = before.st_blocks * 512 < before.st_size
            yield OPEN, offset, b""
            while at < before.st_size and not self._closed:
                block = file.read(min(PIECE, (offset if at < offset else before.st_size) - at))
                if not block:
                    return
                digest.update(block)
                if at >= offset:
                    yield DATA, sparse and _ZEROS.startswith(block), block
                at += len(block)
            after = os.fstat(file.fileno())
        # A file that changed meanwhile is left for the next round.
        if (after.st_size, after.st_mtime_ns) == (at, before.st_mtime_ns):
            yield CLOSE, before.st_mtime_ns, digest.digest()
