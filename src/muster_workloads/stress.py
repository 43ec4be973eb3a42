"""The two short tests of `muster check --deep`. Each rank prints one line of JSON.

All inputs are small whole numbers, so that the right answer is exact in every precision, and any
difference at all is a fault.
"""

from __future__ import annotations

import json
import statistics
import sys
import time

from muster_workloads.startup import importing_torch

with importing_torch():
    import torch
    import torch.distributed as dist

    from muster_workloads.world import World, choose_device, join


def matmul() -> dict[str, object]:
    device, backend = choose_device()
    world, on_cpu = World(0, 1, device, backend), device.type == "cpu"
    size, dtype, seconds = (256, torch.float32, 0.5) if on_cpu else (8192, torch.float16, 5.0)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    left, right = torch.randint(-1, 2, (2, size, size), dtype=torch.float32)
    a, b = left.to(device, dtype), right.to(device, dtype)
    first = torch.matmul(a, b)
    # Freivalds' test costs the host three products with a vector, and not a second full one.
    probe = torch.randint(1, 1000, (size,), dtype=torch.float64)
    expected = left.double().mv(right.double().mv(probe))
    wrong = not torch.equal(first.cpu().double().mv(probe), expected)
    times: list[float] = []
    until = time.monotonic() + seconds
    while len(times) < 5 or time.monotonic() < until:
        began = time.perf_counter()
        product = torch.matmul(a, b)
        world.synchronize()
        times.append(time.perf_counter() - began)
        wrong |= not torch.equal(product, first)
    # The later half, since a device that overheats needs a moment for that.
    rate = 2 * size**3 / statistics.median(times[len(times) // 2 :]) / 1e12
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    return {"device": name, "rate": rate, "wrong": wrong}


def all_reduce() -> dict[str, object]:
    with join() as world:
        size = 1 << (18 if world.device.type == "cpu" else 26)
        pattern = (torch.arange(size, device=world.device) % 251).float()
        expected = pattern * (world.size * (world.size + 1) // 2)
        times, wrong, until = [], False, time.monotonic() + 1
        going = torch.ones(1, device=world.device)
        while going.item() > 0:
            data = pattern * (world.rank + 1)
            world.synchronize()
            began = time.perf_counter()
            dist.all_reduce(data)
            world.synchronize()
            times.append(time.perf_counter() - began)
            wrong |= not torch.equal(data, expected)
            going.fill_(len(times) < 3 or time.monotonic() < until)
            dist.broadcast(going, 0)
    # Other work on a host can only slow a round down, so the best says most about the network.
    rate = 4 * size * 2 * (world.size - 1) / world.size / min(times) / 1e9
    return {"device": world.backend, "rate": rate, "wrong": wrong}


if __name__ == "__main__":
    result = {"matmul": matmul, "all-reduce": all_reduce}[sys.argv[1]]()
    print("\nmuster-result", json.dumps(result), flush=True)
