"""Real gloo processes that start at once: they are forked from one that has imported torch."""

import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

_PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "muster_workloads.trainer.loop",
]


class RankFailed(Exception):
    pass


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def on_ranks(count, function, *arguments, timeout=200):
    """What `function`, named as `module.name` in this folder, returns on each of `count` ranks."""
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], []
        try:
            for rank in range(count):
                ours, theirs = _context().Pipe(duplex=False)
                job = (rank, count, folder, function, arguments, theirs)
                processes.append(_context().Process(target=_rank, args=job))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            return _answers(pipes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _answers(pipes, timeout):
    answers = {}
    while waiting := [pipe for pipe in pipes if pipe not in answers]:
        ready = multiprocessing.connection.wait(waiting, timeout)
        assert ready, f"ranks {list(map(pipes.index, waiting))} hang"
        for pipe in ready:
            try:
                good, answers[pipe] = pipe.recv()
            except EOFError:
                good, answers[pipe] = False, "it was killed"
            if not good:
                raise RankFailed(f"rank {pipes.index(pipe)}: {answers[pipe]}")
    return [answers[pipe] for pipe in pipes]


def _rank(rank, count, folder, function, arguments, pipe):
    import torch
    import torch.distributed as dist

    for name in ("MUSTER_RUN_DIR", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        module, name = function.split(".")
        answer = getattr(importlib.import_module(f"workloads.{module}"), name)(*arguments)
        dist.barrier()
        pipe.send((True, answer))
    except SystemExit as refusal:
        pipe.send((False, str(refusal)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
