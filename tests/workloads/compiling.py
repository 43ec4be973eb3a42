"""What the ranks do in the tests of torch.compile."""

import contextlib
import io
from unittest import mock

import torch
import torch.distributed as dist

from muster_workloads import fusing
from muster_workloads.attention import ContextParallel, choice, kernels
from muster_workloads.trainer.mesh import local
from workloads.attending import gap, inputs
from workloads.stand_ins import offering
from workloads.training import trainer


@contextlib.contextmanager
def _graphs(backend):
    """The function of each graph that is compiled, or None for one that no trial has run."""
    graphs, on_trial, real, choose = [], [None], torch.compile, fusing.Fused._choose

    def note(graph, examples):
        graphs.append(on_trial[0])
        return torch._dynamo.lookup_backend(backend)(graph, examples)

    def choosing(self, inputs):
        on_trial[0] = self._function.__name__.strip("_")
        chosen, on_trial[0] = choose(self, inputs), None
        return chosen

    torch.compiler.reset()
    with (
        mock.patch.object(torch, "compile", lambda f, **options: real(f, backend=note, **options)),
        mock.patch.object(fusing.Fused, "_choose", choosing),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        yield graphs
    assert "does not use" not in said.getvalue(), said.getvalue()


def graphs_and_gap(flags, backend, ranks=None):
    """What three steps compile, and how far that moves a loss or a gradient, for its size.
    Only `ranks` compile, if they are given."""
    switch = "--compile" if ranks is None or dist.get_rank() in ranks else "--no-compile"

    def results(switch):
        one, found = trainer(f"{flags} {switch}"), []
        for step in (1, 2, 3):  # each has other documents
            found += [one.gradients(step), *(local(w.grad).clone() for w in one.stage.parameters())]
        return found

    with _graphs(backend) as graphs:
        pairs = list(zip(results("--no-compile"), results(switch), strict=True))
    return graphs, max(float((a - b).abs().max() / (a.abs().max() + 1e-30)) for a, b in pairs)


def ring_graphs_and_gap(layout, backend):
    context = ContextParallel(dist.group.WORLD, layout=layout, compiled=True)
    tensors = [tensor.bfloat16() for tensor in inputs(2, 2, 16 * context.size)]
    with _graphs(backend) as graphs:
        gaps = [gap(context, tensors, mask) for mask in ({}, {}, {"window": 9})]
    return graphs, max(gaps)


def whether_torch_attends(flags):
    """With the usual kernel, with one that torch would not take, and after a failed trial."""
    found = []
    for offered in ([kernels.CpuFlash()], [_Faster()], []):
        with offering(choice.Offers(offered)):
            found.append(trainer(flags).stage._torch_attends)
    return found


class _Faster(kernels.CpuFlash):
    backend = kernels.Cudnn.backend
