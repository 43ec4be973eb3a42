"""Real ranks that start at once: they are forked from one process that has imported torch."""

import collections
import contextlib
import functools
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

_PRELOADED = [
    "muster_workloads.gpt",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
]
_kept = {}  # the idle groups by their size and back end


class RankFailed(Exception):
    pass


def on_ranks(count, function, *arguments, timeout=200, backend="gloo"):
    """What `function`, named as `module.name` in this folder, returns on each of `count` ranks.

    Ranks serve one call after another, since torch does most things slowly the first time. So a
    function must undo what it patches. They are replaced after a failure. Under nccl, they all
    share the first GPU.
    """
    group = _kept.pop((count, backend), None) or _Group(count, backend)
    try:
        answers = group.call(function, arguments, timeout)
    except BaseException:
        group.end()
        raise
    _kept[count, backend] = group
    return answers


def end_all():
    while _kept:
        _kept.popitem()[1].end()


@functools.cache
def _context(backend):
    if backend == "nccl":  # a fork cannot use CUDA if an import has looked for it
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


class _Group:
    def __init__(self, count, backend):
        self._folder = tempfile.TemporaryDirectory()
        self._processes, self._pipes = [], []
        context = _context(backend)
        for rank in range(count):
            ours, theirs = context.Pipe()
            job = (rank, count, backend, self._folder.name, theirs)
            self._processes.append(context.Process(target=_serve, args=job, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def call(self, function, arguments, timeout):
        pipes, answers = self._pipes, {}
        for pipe in pipes:
            pipe.send((function, arguments))
        while waiting := [pipe for pipe in pipes if pipe not in answers]:
            ready = multiprocessing.connection.wait(waiting, timeout)
            assert ready, f"ranks {list(map(pipes.index, waiting))} hang"
            for pipe in ready:
                try:
                    good, answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    good, answers[pipe] = False, "it was killed"
                if not good:
                    raise RankFailed(f"rank {pipes.index(pipe)}: {answers[pipe]}")
        return [answers[pipe] for pipe in pipes]

    def end(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


class _ProcessGroups:
    """Stands for `new_group`, and hands out the groups of earlier calls again. Each has a thread
    that wakes 100 times a second, and the tests would make hundreds."""

    def __init__(self, new_group):
        self._new_group, self._made, self._taken = new_group, {}, collections.Counter()

    def take(self, ranks=None, **options):
        members = tuple(ranks or ())
        self._taken[members] += 1  # so that two groups of the same ranks stay two
        key = members, self._taken[members]
        if key not in self._made:
            self._made[key] = self._new_group(ranks, **options)
        return self._made[key]

    def release(self):
        self._taken.clear()


def _serve(rank, count, backend, folder, pipe):
    # Gloo's reader spins while a sender holds their lock. With fewer cores than ranks, the peer
    # that the sender wakes would take its core from it at just that moment.
    with contextlib.suppress(AttributeError, OSError):  # only speed depends on it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import torch
    import torch.distributed as dist

    groups = _ProcessGroups(dist.new_group)
    dist.new_group = dist.device_mesh.new_group = groups.take

    for name in ("MUSTER_RUN_DIR", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.freeze()  # or the collector would touch, and so copy, all that the fork shares
    gc.set_threshold(50_000)
    try:
        options = {"rank": rank, "world_size": count}
        if backend == "nccl":
            # NCCL refuses two ranks of one host on one GPU, so each is a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
            options["device_id"] = torch.device("cuda", 0)
        dist.init_process_group(backend, f"file://{folder}/store", **options)
        while True:
            function, arguments = pipe.recv()
            module, name = function.split(".")
            answer = getattr(importlib.import_module(f"workloads.{module}"), name)(*arguments)
            dist.barrier()
            groups.release()
            pipe.send((True, answer))
    except SystemExit as refusal:
        pipe.send((False, str(refusal)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
