"""A training whose work is sleep, so that it keeps its pace on a loaded machine.

It knows nothing of Muster, but for the name of its host, by which a test makes a host slow.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("layout", choices=["allreduce", "ddp", "pipeline", "gpipe"])
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--work", type=float, default=0.1, help="seconds of a step, on each rank")
parser.add_argument("--slow", default="", help="a rank or a host")
parser.add_argument("--factor", type=float, default=1.0)
parser.add_argument("--since", type=int, default=0, help="the first slow step")
parser.add_argument("--save-every", type=int, default=0)
parser.add_argument("--save-takes", type=float, default=0.0)
parser.add_argument("--clock-ahead", type=float, default=0.0, help="seconds, times the rank")
parser.add_argument("--crash-at", type=int, nargs="*", default=[], help="a step for each attempt")
parser.add_argument("--fork", type=int, default=0, help="this many ranks, once torch is imported")
args = parser.parse_args()

if args.fork:
    if args.layout in ("ddp", "gpipe"):
        import torch._dynamo  # which an optimizer would load in each of them
    for number in range(args.fork):
        if not os.fork():
            os.environ.update(RANK=str(number), WORLD_SIZE=str(args.fork))
            break
    else:
        os._exit(max(bool(os.wait()[1]) for _ in range(args.fork)))

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
is_slow = args.slow in (str(rank), os.environ.get("MUSTER_HOST"))
if args.clock_ahead:
    real_time = time.time
    time.time = lambda: real_time() + args.clock_ahead * rank
tensor = torch.ones(256)
if args.layout == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)


def allreduce(work):
    time.sleep(work)
    dist.all_reduce(tensor.clone())


def ddp(work):
    time.sleep(work)
    model(tensor).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def pipeline(work, batches=4):
    """All forward passes and then all backward ones, with no collective at all."""
    for source, target in ((rank - 1, rank + 1), (rank + 1, rank - 1)):
        for _ in range(batches):
            if 0 <= source < world:
                dist.recv(tensor, source)
            time.sleep(work / batches / 2)
            if 0 <= target < world:
                dist.send(tensor, target)


class Stage(torch.nn.Linear):
    work = 0.0

    def forward(self, x):
        time.sleep(self.work)
        return super().forward(x)


if args.layout == "gpipe":
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = Stage(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    stage = PipelineStage(model, rank, world, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=torch.nn.functional.mse_loss)


def gpipe(work):
    model.work, batch = work / 4, torch.ones(4, 8)
    schedule.step(*[batch] * (rank == 0), target=batch if rank == world - 1 else None)
    optimizer.step()
    optimizer.zero_grad()


checkpoint = Path(os.environ.get("MUSTER_RUN_DIR", "."), "checkpoint")
first = int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1
attempt = int(os.environ.get("MUSTER_ATTEMPT", 0))
dist.barrier()
for step in range(first, args.steps + 1):
    began = time.monotonic()
    globals()[args.layout](args.work * (args.factor if is_slow and step >= args.since else 1))
    if rank == 0:
        taken = (time.monotonic() - began) * 1000
        print(f"step={step} loss={1 / step:.4f} step_time_ms={taken:.2f}", flush=True)
    if args.save_every and step % args.save_every == 0:
        if rank == 0:
            time.sleep(args.save_takes)
            checkpoint.with_suffix(".part").write_text(str(step))
            checkpoint.with_suffix(".part").rename(checkpoint)
        dist.barrier()
    if rank == world - 1 and args.crash_at[attempt : attempt + 1] == [step]:
        os.kill(os.getpid(), 9)
model = None  # it holds the group, whose threads may abort the exit
dist.destroy_process_group()
if args.fork:
    os._exit(0)  # without the second that torch takes to end
