"""What the ranks do in the trainer's tests."""

import contextlib
import io
import os
import shutil
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import FileSystemWriter

from muster_workloads.figures import peak_of
from muster_workloads.trainer.loop import Trainer
from muster_workloads.trainer.settings import parse_arguments
from muster_workloads.world import World


def this_world():
    return World(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), "gloo")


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

    setattr(owner, name, fatal)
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


def warned_in_step_4(flags, name):
    """Only the last rank gets the signal. Returns the log and the exit status."""
    real = Trainer.gradients

    def gradients(self, step):
        if step == 4 and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.Signals[f"SIG{name}"])
        return real(self, step)

    Trainer.gradients = gradients
    if name != "USR1":
        os.environ["MUSTER_WARNING_SIGNAL"] = name
    with contextlib.redirect_stdout(io.StringIO()) as log:
        try:
            trainer(flags).train()
        except SystemExit as end:
            return log.getvalue(), end.code
    return log.getvalue(), 0


def peaks(*names):
    return list(map(peak_of, names))


def settings(*jobs):
    """What the trainer makes of each number of ranks and command line."""
    found = []
    for ranks, words in jobs:
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE="8")
        found.append(repr(parse_arguments(words)))
    return found


def refusals_under(release, *commands):
    torch.__version__ = type(torch.__version__)(release)
    return refusals(*commands)
