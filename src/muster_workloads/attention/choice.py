"""Which kernel a device uses: the fastest that torch has for it and that passes its trial.

Every kernel takes and gives the same tensors. So ranks that choose differently stay in step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from muster_workloads import first_use
from muster_workloads.attention import kernels, trials
from muster_workloads.attention.kernels import Gradients, Kernel, PackedFlash
from muster_workloads.releases import torch_since


class Choice(NamedTuple):
    repeated: Kernel  # for shapes that come back in every step
    varied: Kernel  # for shapes that change, since cuDNN builds a plan for each new one
    packed: PackedFlash | None


class Offers(NamedTuple):
    """What torch says that a device can run."""

    tiles: Sequence[Kernel]  # the fastest first
    cudnn: kernels.Cudnn | None = None
    packed: PackedFlash | None = None


def choose(q: Tensor) -> Choice:
    return _choose(q.device, q.dtype, q.shape[-1])


def torch_agrees(q: Tensor, k: Tensor) -> bool:
    """Whether torch's own attention would train with the kernel that we choose, under a causal
    mask. It may prefer a slower one, one that has failed its trial, or whole score matrices."""
    options: dict[str, Any] = {} if q.shape == k.shape else {"enable_gqa": True}
    if options and not torch_since(2, 5):
        return False
    with torch.enable_grad():
        theirs = torch._fused_sdp_choice(
            q.detach().requires_grad_(), k, k, is_causal=True, **options
        )
    return bool(SDPBackend(theirs).name == choose(q).repeated.backend)


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, head_size: int) -> Choice:
    like = torch.zeros(1, 1, 128, head_size, device=device, dtype=dtype)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        offered = offers(like)
        varied = next(_passing(offered.tiles, like), Kernel())
        cudnn, packed = offered.cudnn, offered.packed
        if cudnn and not _passes(cudnn.name, trials.tiles, cudnn, like):
            cudnn = None
        if packed and not _passes(packed.name, trials.packs, packed, like):
            packed = None
    return Choice(_WhereItCan(cudnn, varied) if cudnn else varied, varied, packed)


def offers(like: Tensor) -> Offers:
    if like.is_cpu:
        return Offers([kernels.CpuFlash()])
    if not like.is_cuda or like.shape[-1] % 8:
        return Offers([])
    flash, efficient, cudnn = (
        functools.partial(kernels.can_use, name, like, like, like, True)
        for name in ("flash", "efficient", "cudnn")
    )
    tiles = [kernels.CudaFlash()] * flash() + [kernels.CudaEfficient()] * efficient()
    if torch.version.hip or not torch_since(2, 7):  # those have other arguments and layouts
        return Offers(tiles)
    hopper = torch.cuda.get_device_capability(like.device) >= (9, 0)  # before it, flash is as fast
    return Offers(
        tiles, kernels.Cudnn() if hopper and cudnn() else None, PackedFlash() if flash() else None
    )


def _passing(offered: Sequence[Kernel], like: Tensor) -> Iterator[Kernel]:
    def trial(kernel: Kernel, like: Tensor) -> Iterator[str | None]:
        return trials.tiles(kernels.in_base_e(kernel, like), like)

    return (kernels.in_base_e(one, like) for one in offered if _passes(one.name, trial, one, like))


def _passes(
    name: str, trial: Callable[[Any, Tensor], Iterator[str | None]], kernel: object, like: Tensor
) -> bool:
    return first_use.passes(_title(name, like), lambda: trial(kernel, like))


def _title(name: str, q: Tensor) -> str:
    return f"{name} for {str(q.dtype).removeprefix('torch.')} heads of {q.shape[-1]}"


class _WhereItCan(Kernel):
    """cuDNN has no plan for some shapes, and does not always know that beforehand."""

    def __init__(self, fast: kernels.Cudnn, other: Kernel) -> None:
        self._fast, self._other, self._dropped = fast, other, False
        self.name, self.grouped = fast.name, fast.grouped and other.grouped
        self.backend = fast.backend

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._call(lambda one: one.forward(q, k, v, causal, scale), (q, k, v), causal)
        return out, lse

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        dq, dk, dv = self._call(lambda one: one.backward(saved, causal, scale), saved[1:4], causal)
        return dq, dk, dv

    def _call(
        self, work: Callable[[Kernel], tuple[Tensor, ...]], qkv: tuple[Tensor, ...], causal: bool
    ) -> tuple[Tensor, ...]:
        q, k, v = qkv
        if not self._dropped and self._fast.takes(q, k, v, causal):
            try:
                return work(self._fast)
            except torch.cuda.OutOfMemoryError:
                raise
            except RuntimeError as error:
                first_use.say_dropped(_title(self.name, q), first_use.failure(error))
                self._dropped, self.name, self.backend = True, self._other.name, self._other.backend
        return work(self._other)
