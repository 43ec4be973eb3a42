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
from torch.utils._python_dispatch import TorchDispatchMode

from muster_workloads import fusing
from muster_workloads.attention import choice, kernels
from muster_workloads.figures import GIB, peak_of, tensor_peak_gib
from muster_workloads.trainer import checkpoints, optimizer
from muster_workloads.trainer.loop import Trainer
from muster_workloads.trainer.mesh import local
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


def train_in_small_pieces(*commands):
    with mock.patch.object(optimizer, "_PIECE", 1024):
        return train(*commands)


def norm_weights_after(flags):
    """How far the last norm's weights have moved from 1, and whether they follow the exact ones."""
    one = trainer(flags)
    with contextlib.redirect_stdout(io.StringIO()):
        one.train()
    weight, exact = one.stage.norm.weight.detach(), one._optimizer.state()["weight.norm.weight"]
    return float((weight - 1).abs().max()), weight.equal(exact.bfloat16())


def gradient_error_of_offloading(flags):
    """In the second step's gradients, so that what the first leaves behind shows."""
    found = []
    for one in map(trainer, (flags, f"{flags} --offload-optimizer")):
        one.gradients(1)
        one.gradients(2)
        found.append(torch.cat([local(w.grad).flatten() for w in one.stage.parameters()]))
    return float((found[1] - found[0]).norm() / found[0].norm())


def worst_gradient_in_bf16(flags):
    """Its distance from that in fp32, for its size."""
    both = [trainer(f"{flags} --dtype {dtype}") for dtype in ("fp32", "bf16")]
    for one in both:
        one.gradients(1)
    pairs = zip(*(one.stage.parameters() for one in both), strict=True)
    return max(float((a.grad - b.grad).norm() / a.grad.norm()) for a, b in pairs)


def bytes_on_device(flags):
    """For each parameter, at a step's peak. The optimiser's state stands for the host's memory."""
    one = trainer(flags)
    weights = sum(weight.nbytes for weight in one.stage.parameters())
    with mock.patch.object(optimizer, "_PIECE", 1 << 14):
        peak = tensor_peak_gib(lambda: one._step(1, None), torch.device("cpu"))
    return (weights + peak * GIB) / one.parameters


def tensors_given_to_fsdp(flags):
    """On a GPU, it moves them all to the device."""
    one = trainer(flags)
    state = one.stage._get_fsdp_state()
    with mock.patch.object(state, "_root_pre_forward", wraps=state._root_pre_forward) as hook:
        one.gradients(1)
    _, inputs, named = hook.call_args_list[0].args
    return sum(map(torch.is_tensor, (*inputs, *named.values())))


def train_and_warnings(flags):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return *train(flags), said.getvalue()


def train_with_a_compiler(flags, fault):
    """Only the last rank's compiler has the fault. The others' gives back what it is given."""

    def compile(function, **options):
        def compiled(*inputs):
            is_short = function.__name__ == "_softmax" and len(inputs[0]) < 100
            if fault == "raises" or (fault == "short raises" and is_short):
                raise RuntimeError("no C compiler")
            first, *rest = function(*inputs)
            if fault == "backward" and first.requires_grad:
                first = first * 1.1 - first.detach() * 0.1
            is_wrong = fault == "forward" or (fault == "short" and is_short)
            return first * (1.1 if is_wrong else 1), *rest

        return compiled if dist.get_rank() == dist.get_world_size() - 1 else function

    with mock.patch.object(fusing.torch, "compile", compile):
        return train_and_warnings(f"{flags} --compile")


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.all = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.all.append((function, arguments))
        return function(*arguments, **(options or {}))


def casts_in_a_step(flags):
    """How often each weight is cast."""
    one = trainer(flags)
    with _Calls() as calls:
        one.gradients(1)
    cast = [
        given[0].data_ptr()
        for call, given in calls.all
        if "to_copy" in str(call) or "aten.to." in str(call)
    ]
    return [cast.count(weight.data_ptr()) for weight in one.stage.parameters()]


def step_without_data(*commands):
    """On the meta device, where reading any value raises, as it would make a GPU's host wait."""
    world, devices = World(0, 1, torch.device("meta"), "gloo"), []
    kernels_of_gpu = choice.Choice(kernels.CudaFlash(), kernels.CudaFlash(), kernels.PackedFlash())
    for flags in commands:
        with mock.patch.object(World, "gather", return_value=[[0]]):
            one = Trainer(parse_arguments([*flags.split(), "--peak-tflops=1"]), world)
        with (
            mock.patch.object(dist, "all_reduce"),
            mock.patch.object(torch, "autocast"),  # it knows no such device
            mock.patch.object(choice, "choose", lambda q: kernels_of_gpu),
        ):
            devices += [one.gradients(1).device.type, one._optimizer.step(1, 0.1).device.type]
    return set(devices)


def step_with_waits_forbidden(flags):
    """On a GPU: a step where torch raises if the host waits."""
    one = trainer(flags)
    one._step(1, None)  # the trials do wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        one.gradients(2)
        one._optimizer.step(2, 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return {name.split(".")[0]: t.device.type for name, t in one._optimizer.state().items()}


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
