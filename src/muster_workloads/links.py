"""One rank of `muster net path`: it times the transfers that its standard input asks for.

Each line is a JSON request, and each gets one line in reply. The rank belongs to no job. A request
names a group to join, so a pair that cannot connect holds up no other pair.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from datetime import timedelta
from typing import Any

from muster_workloads.startup import importing_torch

with importing_torch():
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import TCPStore

    from muster_workloads.collectives import over_ranks
    from muster_workloads.collectives_cases import start_exchange
    from muster_workloads.world import World, choose_device

MARK = "muster-reply "
_LARGEST = 32 << 20  # of one message
_REPEATS = 3
_PINGS = 10


class Rank:
    def __init__(self) -> None:
        self.device, self.backend = choose_device()
        self._world = World(0, 1, self.device, self.backend)
        self._sent, self._received = torch.zeros(2, _LARGEST // 4, device=self.device)

    def hello(self) -> dict[str, Any]:
        return {"backend": self.backend, "device": self.device.type, "number": self._number()}

    def join(self, address: str, port: int, rank: int, size: int, timeout: float) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        limit = timedelta(seconds=timeout)
        store = TCPStore(address, port, size, is_master=rank == 0, timeout=limit)
        dist.init_process_group(
            self.backend, store=store, rank=rank, world_size=size, timeout=limit
        )
        self._world = World(rank, size, self.device, self.backend)
        self._slowest(0.0)

    def ping(self, to: int | None, source: int | None) -> float:
        """Microseconds for a tiny message. This also connects the hop, before anything is timed."""
        self._timed(to, source, 4)
        began = time.perf_counter()
        for _ in range(_PINGS):
            self._move(to, source, 4)
            self._move(source, to, 4)
        return (time.perf_counter() - began) / _PINGS / 2 * 1e6

    def transfer(self, to: int | None, source: int | None, seconds: float) -> float:
        """GB/s from `source`. The amount grows until the group's slowest hop takes long enough."""
        amount, wanted = 64 << 10, seconds / _REPEATS
        while (slowest := self._slowest(self._timed(to, source, amount))) < wanted / 2:
            amount = int(amount * min(8.0, wanted / slowest)) // 4 * 4
        times = [self._timed(to, source, amount) for _ in range(_REPEATS)]
        return amount / statistics.median(times) / 1e9

    def _timed(self, to: int | None, source: int | None, amount: int) -> float:
        self._slowest(0.0)
        return self._move(to, source, amount)

    def _move(self, to: int | None, source: int | None, amount: int) -> float:
        """The seconds until all has arrived. A device ends sending and receiving as one."""
        began = time.perf_counter()
        counts = [min(_LARGEST, amount - start) // 4 for start in range(0, amount, _LARGEST)]
        batches = [start_exchange(self._sent[:n], to, self._received[:n], source) for n in counts]
        for batch in filter(None, batches):
            batch[0].wait()
        self._world.synchronize()
        seconds = time.perf_counter() - began
        for work in (work for batch in batches for work in batch[1:]):
            work.wait()
        return seconds

    def _slowest(self, seconds: float) -> float:
        return over_ranks(seconds, dist.ReduceOp.MAX, self._world)

    def _number(self) -> int | None:
        """The device's NVML index, given CUDA_DEVICE_ORDER=PCI_BUS_ID. None for a UUID."""
        local = int(os.environ.get("LOCAL_RANK", "0"))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if self.device.type != "cuda" or not visible:
            return local
        word = visible.split(",")[local].strip()
        return int(word) if word.isdigit() else None


def main() -> None:
    rank = Rank()
    for line in sys.stdin:
        request = json.loads(line)
        result = getattr(rank, request.pop("do"))(**request)
        print(f"\n{MARK}{json.dumps({'result': result})}", flush=True)
    os._exit(0)  # leaving a group in order would wait for peers that may be gone


if __name__ == "__main__":
    main()
