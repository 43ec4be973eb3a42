"""Attention on one tile, by those of torch's fused kernels that return the log-sum-exp.

Tensors are (batch, heads, tokens, head size), and the log-sum-exp is (batch, heads, tokens).
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from muster_workloads.cpu_math import settle_kernels
from muster_workloads.releases import torch_since

_aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]

settle_kernels()


class Kernel:
    """Plain matrix products on a few rows at a time, for devices that have no such kernel."""

    grouped = False  # whether it takes fewer key heads than query heads
    rows = 256

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        outs, sums, k = [], [], k.to(wide(k.dtype))
        for start in range(0, q.shape[2], self.rows):
            scores = self._scores(q, k, start, causal, scale)
            sums.append(scores.logsumexp(-1))
            outs.append((scores - sums[-1][..., None]).exp().to(v.dtype) @ v)
        return torch.cat(outs, 2), torch.cat(sums, 2)

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        """`saved` is the output's gradient, q, k, v, the output and the log-sum-exp."""
        grad, q, k, v, out, lse = (tensor.to(saved[-1].dtype) for tensor in saved)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for start in range(0, q.shape[2], self.rows):
            at = (slice(None), slice(None), slice(start, start + self.rows))
            weights = (self._scores(q, k, start, causal, scale) - lse[at][..., None]).exp()
            dv += weights.mT @ grad[at]
            weights *= scale * (grad[at] @ v.mT - (grad[at] * out[at]).sum(-1, keepdim=True))
            dq[at] = weights @ k
            dk += weights.mT @ q[at]
        return dq.to(saved[1].dtype), dk.to(saved[1].dtype), dv.to(saved[1].dtype)

    def _scores(self, q: Tensor, k: Tensor, start: int, causal: bool, scale: float) -> Tensor:
        """`k` is wide already. In bf16 the scores would be too coarse for the exponential."""
        with torch.autocast(q.device.type, enabled=False):
            scores = q[:, :, start : start + self.rows].to(k.dtype) @ k.mT * scale
        if causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(start + 1)
            scores.masked_fill_(later, -torch.inf)
        return scores


class CpuFlash(Kernel):
    grouped = torch_since(2, 9)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, scale=scale
        )
        return out, lse

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *saved, 0.0, causal, scale=scale
        )
        return dq, dk, dv


class CudaFlash(Kernel):
    grouped = torch_since(2, 5) and torch.version.hip is None

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)
        return out, lse

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        grad, q, k, v, out, lse = saved
        extras = _extras(_aten._scaled_dot_product_flash_attention, q.device, q.dtype)
        tensors = (grad, q, k, v, out, lse.contiguous())
        lengths = (*extras[:2], q.shape[2], k.shape[2])
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, 0.0, causal, *extras[4:6], scale=scale
        )
        return dq, dk, dv


class CudaEfficient(Kernel):
    """For fp32, and for GPUs before Ampere. On CUDA it pads the log-sum-exp to 32 tokens."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
        return out, lse[:, :, : q.shape[2]]

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        grad, q, k, v, out, lse = saved
        extras = _extras(_aten._scaled_dot_product_efficient_attention, q.device, q.dtype, None, 1)
        padding = 0 if torch.version.hip else -q.shape[2] % 32
        lse = functional.pad(lse, (0, padding), value=torch.inf).contiguous()
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # as the forward kernel lays it out
        wanted = [True, True, True, False]
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, None, out, lse, *extras, 0.0, wanted, causal, scale=scale
        )
        return dq, dk, dv


class BaseTwo(Kernel):
    """Around a kernel whose log-sum-exp is in base 2, as ROCm's were until AOTriton changed that.
    Within one call it makes no difference, but tiles would be summed with the wrong weights."""

    def __init__(self, inner: Kernel) -> None:
        self._inner, self.grouped = inner, inner.grouped

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = self._inner.forward(q, k, v, causal, scale)
        return out, lse * math.log(2)

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        return self._inner.backward((*saved[:-1], saved[-1] / math.log(2)), causal, scale)


def in_base_e(kernel: Kernel, zeros: Tensor) -> Kernel:
    """Vendors' builds mix releases, so we ask the kernel: n scores of 0 give the logarithm of n."""
    _, lse = kernel.forward(zeros, zeros, zeros, False, 1.0)
    return BaseTwo(kernel) if abs(float(lse.mean()) - math.log2(zeros.shape[2])) < 0.1 else kernel


@functools.cache
def _extras(forward: Any, device: torch.device, dtype: torch.dtype, *arguments: Any) -> Any:
    """The backward kernels want the random state of a forward call even without dropout, and its
    form changes between releases. So we take it from a tiny call."""
    tiny = torch.zeros(1, 1, 32, 64, device=device, dtype=dtype)
    return forward(tiny, tiny, tiny, *arguments)[2:]


def choose(q: Tensor) -> Kernel:
    return _choose(q.device, q.dtype, q.shape[-1])


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    if device.type == "cpu":
        return CpuFlash()
    if device.type == "cuda" and head_size % 8 == 0:
        cuda: Any = torch.backends.cuda
        tiny = torch.zeros(1, 1, 32, head_size, device=device, dtype=dtype, requires_grad=True)
        with torch.enable_grad():
            grouping = (False,) if torch_since(2, 5) else ()
            question = cuda.SDPAParams(tiny, tiny, tiny, None, 0.0, True, *grouping)
            if cuda.can_use_flash_attention(question):
                return in_base_e(CudaFlash(), tiny.detach())
            if cuda.can_use_efficient_attention(question):
                return in_base_e(CudaEfficient(), tiny.detach())
    return Kernel()


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums are kept."""
    return torch.promote_types(dtype, torch.float32)
