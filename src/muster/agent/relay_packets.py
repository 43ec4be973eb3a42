"""The packets of a relayed stream. The controller and the nodes both use this module."""

import os
import queue
import struct
import threading
import zlib
from typing import Any, Iterator, List, Tuple

# The body's length, the last place in the chain that needs the packet, and the kind.
HEAD = struct.Struct(">IiB")
PLAIN, DEFLATED, END, IDLE = range(4)
EVERYONE = 2**31 - 1
PIECE = 256 << 10  # a node passes on whole packets, so larger ones would slow a long chain
_SAMPLE = 4096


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


def pack(reach: int, piece: bytes) -> bytes:
    """Compressed, unless a sample shows that the time would be wasted."""
    middle = max(0, (len(piece) - _SAMPLE) // 2)
    sample = piece[middle : middle + _SAMPLE]
    if len(zlib.compress(sample, 1)) < 0.9 * len(sample):
        return packet(DEFLATED, zlib.compress(piece, 1), reach)
    return packet(PLAIN, piece, reach)


def unpack(whole: bytes) -> bytes:
    body = memoryview(whole)[HEAD.size :]
    return zlib.decompress(body) if HEAD.unpack_from(whole)[2] == DEFLATED else bytes(body)


def split(data: bytes) -> List[bytes]:
    """Packets that were joined."""
    packets, at = [], 0
    while at < len(data):
        end = at + HEAD.size + HEAD.unpack_from(data, at)[0]
        packets.append(data[at:end])
        at = end
    return packets


class Packer:
    """Reads a source ahead, and compresses it on several cores."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._closed = False
        self._ready: "queue.Queue[Any]" = queue.Queue(16)
        threading.Thread(target=self._read, daemon=True).start()

    def take(self) -> List[bytes]:
        """The next few packets, or none after a short wait. The last of all is END."""
        packets: List[bytes] = []
        while len(packets) < 4:
            try:
                item = self._ready.get(not packets, 0.2)
            except queue.Empty:
                break
            if isinstance(item, Exception):
                raise item
            packets.append(item if isinstance(item, bytes) else item.result())
        return packets

    def close(self) -> None:
        self._closed = True
        self._source.close()

    def _read(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            try:
                for reach, piece in self._source.pieces():
                    if not self._put(pool.submit(pack, reach, piece)):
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
