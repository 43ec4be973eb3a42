"""The packets of a relayed stream. The controller and the nodes both use this module."""

import os
import queue
import struct
import threading
import time
import zlib
from typing import Any, Iterator, List, Tuple, Union

Packet = Union[bytes, memoryview]

# The body's length, the last place in the chain that needs the packet, and the kind.
HEAD = struct.Struct(">IiB")
PLAIN, DEFLATED, END, IDLE = range(4)
EVERYONE = 2**31 - 1
PIECE = 256 << 10  # a node passes on whole packets, so larger ones would slow a long chain
_SAMPLE = 4096
_DEFLATING = 30e6  # bytes a second, on one core
_MEMORY = 8 << 20  # the link's speed is judged by about this many of the latest bytes


class Source:
    """Where a stream comes from."""

    def pieces(self) -> Iterator[Tuple[int, bytes]]:
        """Each piece, after the last place in the chain that needs it. Raises OSError."""
        return iter(())

    def close(self) -> None:
        """Called from another thread, to make `pieces` end."""


class Sink:
    """What a node does with a stream. `write` and `finish` raise OSError."""

    def __init__(self) -> None:
        self.steps = 0  # raised during a long `write`, to show that it is not stuck

    def write(self, piece: bytes) -> None:
        """Take the next piece."""

    def finish(self) -> None:
        """The stream is whole."""

    def close(self) -> None:
        """Always called last."""


def packet(kind: int, body: bytes = b"", reach: int = EVERYONE) -> bytes:
    return HEAD.pack(len(body), reach, kind) + body


def worth_deflating(piece: bytes, link: float, cores: int) -> bool:
    """Whether it saves more time than it takes, on a link of this many bytes a second."""
    least = max(0.1, link / (_DEFLATING * cores))  # the share of its size that it must lose
    middle = max(0, (len(piece) - _SAMPLE) // 2)
    sample = piece[middle : middle + _SAMPLE]
    return least < 1 and len(zlib.compress(sample, 1)) < (1 - least) * len(sample)


def _deflated(piece: bytes, reach: int) -> bytes:
    return packet(DEFLATED, zlib.compress(piece, 1), reach)


def keep_freed_memory() -> None:
    """glibc gives the memory of large blocks back at once, and faulting it in again for each
    packet costs more than the copying. It keeps up to twice the largest block that it has freed."""
    bytes(16 << 20)


def unpack(whole: Packet) -> Any:
    """The piece, as bytes or a view of them."""
    body = memoryview(whole)[HEAD.size :]
    return zlib.decompress(body) if HEAD.unpack_from(whole)[2] == DEFLATED else body


def split(data: bytes) -> List[Packet]:
    """Packets that were joined."""
    packets: List[Packet] = []
    at = 0
    while at < len(data):
        end = at + HEAD.size + HEAD.unpack_from(data, at)[0]
        packets.append(memoryview(data)[at:end])
        at = end
    return packets


class Packer:
    """Reads a source ahead, and compresses it on several cores where the link is slow."""

    def __init__(self, source: Source) -> None:
        keep_freed_memory()
        self._source = source
        self._closed = False
        self._link = 0.0  # bytes a second, by how soon the taker comes back for more
        self._bytes = self._seconds = 0.0
        self._given = (0, time.monotonic())
        self._ready: "queue.Queue[Any]" = queue.Queue(16)
        threading.Thread(target=self._read, daemon=True).start()

    def take(self) -> List[Packet]:
        """The next few packets, or none after a short wait. The last of all is END."""
        self._time_link(*self._given)
        packets: List[Packet] = []
        while len(packets) < 4:
            try:
                item = self._ready.get(not packets, 0.2)
            except queue.Empty:
                break
            if isinstance(item, Exception):
                raise item
            packets.append(item if isinstance(item, bytes) else item.result())
        self._given = sum(map(len, packets)), time.monotonic()
        return packets

    def close(self) -> None:
        self._closed = True
        self._source.close()

    def _time_link(self, size: int, since: float) -> None:
        if size:
            kept = _MEMORY / (_MEMORY + size)
            self._bytes = self._bytes * kept + size
            self._seconds = self._seconds * kept + time.monotonic() - since
            self._link = self._bytes / max(self._seconds, 1e-6)

    def _read(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        cores = min(8, os.cpu_count() or 1)
        with ThreadPoolExecutor(cores) as pool:
            try:
                for reach, piece in self._source.pieces():
                    if worth_deflating(piece, self._link, cores):
                        item: Any = pool.submit(_deflated, piece, reach)
                    else:
                        item = packet(PLAIN, piece, reach)
                    if not self._put(item):
                        return
                self._put(packet(END))
            except Exception as error:
                self._put(error)

    def _put(self, item: Any) -> bool:
        return put_unless(lambda: self._closed, self._ready, item)


def put_unless(closed: Any, waiting: "queue.Queue[Any]", item: Any) -> bool:
    """Wait for room in the queue, for as long as `closed()` is false."""
    while not closed():
        try:
            waiting.put(item, timeout=0.2)
            return True
        except queue.Full:
            pass
    return False
