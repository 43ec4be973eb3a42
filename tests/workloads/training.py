"""What the ranks do in the trainer's tests."""

import contextlib
import io
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter

from muster_workloads.figures import peak_of
from muster_workloads.trainer import checkpoints
from muster_workloads.trainer.loop import Trainer
from muster_workloads.trainer.settings import parse_arguments
from muster_workloads.world import World


def this_world():
    backend = dist.get_backend()
    device = torch.device("cuda:0" if backend == "nccl" else "cpu")
    return World(dist.get_rank(), dist.get_world_size(), device, backend)


def trainer(flags):
    world = this_world()
    return Trainer(parse_arguments(flags.format(rank=world.rank).split()), world)


def train(*commands):
    """The log of each command."""
    logs = []
    for flags in commands:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            trainer(flags).train()
        logs.append(log.getvalue())
    return logs


def die_in_second_save(flags, moment):
    owner, name, call = {
        "before the data": (FileSystemWriter, "write_data", 2),
        "before the metadata": (FileSystemWriter, "finish", 2),
        "before the rename": (Path, "rename", 4),  # torch renames its metadata too
        "before the old one goes": (shutil, "rmtree", 1),
    }[moment]
    real, calls = getattr(owner, name), []

    def fatal(*arguments, **options):
        calls.append(name)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)

    with mock.patch.object(owner, name, fatal):
        train(flags)


def gradient_gaps(base, switches):
    """For each switch, how far it moves the loss or any gradient, relative to their size."""

    def results(flags):
        one = trainer(flags)
        loss = one.gradients(1)
        grads = [weight.grad for weight in one.stage.parameters()]
        return [loss, *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads)]

    plain, gaps = results(f"{base} --no-fused-loss"), {}
    for switch in switches:
        pairs = zip(plain, results(f"{base} {switch}"), strict=True)
        gaps[switch] = max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs)
    return gaps


def counts(*commands):
    """The parameters that each model really has, and the FLOPs that its trainer reckons with."""
    trainers = map(trainer, commands)
    return [
        (sum(weight.numel() for weight in one.stage.parameters()), one.parameters, one.flops)
        for one in trainers
    ]


def refusals(*commands):
    found = []
    for flags in commands:
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                train(flags)
            except SystemExit as refusal:
                found.append(errors.getvalue() or str(refusal))
            else:
                found.append("accepted")
    return found


def _train_calling(flags, in_each_step, variables):
    """Returns the log and the exit status."""
    real = Trainer.gradients

    def gradients(self, step):
        in_each_step(step)
        return real(self, step)

    with (
        mock.patch.object(Trainer, "gradients", gradients),
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(io.StringIO()) as log,
    ):
        try:
            trainer(flags).train()
        except SystemExit as end:
            return log.getvalue(), end.code
    return log.getvalue(), 0


def warned_in_step_4(flags, name, variables):
    """Only the last rank gets the signal."""

    def warn(step):
        if step == 4 and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.Signals[f"SIG{name}"])

    return _train_calling(flags, warn, variables)


def train_by_a_fast_clock(flags, run_dir):
    """The log, where each step takes a second by rank 0's clock and no time by the others'."""
    done = []
    clock = SimpleNamespace(monotonic=lambda: 0 if dist.get_rank() else len(done))
    with mock.patch.object(checkpoints, "time", clock):
        return _train_calling(flags, done.append, {"MUSTER_RUN_DIR": run_dir})[0]


def peaks(*names):
    return list(map(peak_of, names))


def settings(*jobs):
    """What the trainer makes of each number of ranks and command line."""
    found = []
    for ranks, words in jobs:
        with mock.patch.dict(os.environ, WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE="8"):
            found.append(repr(parse_arguments(words)))
    return found


def refusals_under(release, *commands):
    with mock.patch.object(torch, "__version__", type(torch.__version__)(release)):
        return refusals(*commands)
