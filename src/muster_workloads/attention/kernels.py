"""Those of torch's fused attention kernels that return the log-sum-exp, behind one signature.

Tensors are (batch, heads, tokens, head size), and the log-sum-exp is (batch, heads, tokens).
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from muster_workloads.attention.bands import Pack
from muster_workloads.cpu_math import settle_kernels
from muster_workloads.releases import torch_since

_aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]

settle_kernels()


class Kernel:
    """Plain matrix products on a few rows at a time, for devices that have no such kernel."""

    name = "plain attention"
    backend = ""  # what torch's own attention calls it, if it has it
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
    name = "the CPU's flash attention"
    backend = "FLASH_ATTENTION"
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
    name = "flash attention"
    backend = "FLASH_ATTENTION"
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
        lengths = (*extras[1:3], q.shape[2], k.shape[2])
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, 0.0, causal, *extras[5:7], scale=scale
        )
        return dq, dk, dv


class CudaEfficient(Kernel):
    """For fp32, and for GPUs before Ampere. On CUDA it pads the log-sum-exp to 32 tokens."""

    name = "memory-efficient attention"
    backend = "EFFICIENT_ATTENTION"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _aten._scaled_dot_product_efficient_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
        return out, lse[:, :, : q.shape[2]]

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        grad, q, k, v, out, lse = saved
        extras = _extras(
            _aten._scaled_dot_product_efficient_attention, q.device, q.dtype, None, True
        )
        padding = 0 if torch.version.hip else -q.shape[2] % 32
        lse = functional.pad(lse, (0, padding), value=torch.inf).contiguous()
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # as the forward kernel lays it out
        wanted = [True, True, True, False]
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
            grad, q, k, v, None, out, lse, *extras[1:], 0.0, wanted, causal, scale=scale
        )
        return dq, dk, dv


class Cudnn(Kernel):
    name = "cuDNN's attention"
    backend = "CUDNN_ATTENTION"
    grouped = True

    def takes(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
        return min(q.shape[2], k.shape[2]) >= 128 and can_use("cudnn", q, k, v, causal)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _aten._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, causal, scale=scale
        )
        return out, lse.view(q.shape[:3])  # newer releases add a dimension of 1

    def backward(self, saved: tuple[Tensor, ...], causal: bool, scale: float) -> Gradients:
        grad, q, k, v, out, lse = saved
        extras = _extras(_aten._scaled_dot_product_cudnn_attention, q.device, q.dtype, None, True)
        # torch finds a plan again by the strides of q, k and v alone. If the others' changed, it
        # would read them wrongly, with no error. So they are always as the forward kernel's.
        grad, out = _laid_out_as(q, grad), _laid_out_as(q, out)
        lse = lse.clone(memory_format=torch.contiguous_format).view(lse.shape + extras[0].shape[3:])
        tensors, lengths = (grad, q, k, v, out, lse), (*extras[1:3], q.shape[2], k.shape[2])
        dq, dk, dv = _aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, *extras[5:7], None, *lengths, 0.0, causal, scale=scale
        )
        return dq, dk, dv


def _laid_out_as(q: Tensor, tensor: Tensor) -> Tensor:
    room = torch.empty_like(q)
    strides = zip(q.shape, room.stride(), tensor.stride(), strict=True)
    return tensor if all(size == 1 or a == b for size, a, b in strides) else room.copy_(tensor)


class PackedFlash:
    """Flash attention on sequences of any lengths, with a window. It takes the tokens of all rows
    as (tokens, heads, head size), and its log-sum-exp is (heads, tokens)."""

    name = "variable-length flash attention"
    grouped = True

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, scale: float
    ) -> tuple[Tensor, Tensor]:
        lengths, options = self._arguments(pack, scale)
        out, lse, *_ = _aten._flash_attention_forward(
            *map(_in_a_row, (q, k, v)), *lengths, 0.0, False, False, **options
        )
        return _in_rows(out, len(q)), _in_rows(lse.T, len(q))

    def backward(self, saved: tuple[Tensor, ...], pack: Pack, scale: float) -> Gradients:
        *tensors, lse = map(_in_a_row, saved)
        q, (lengths, options) = saved[1], self._arguments(pack, scale)
        extras = _extras(_aten._scaled_dot_product_flash_attention, q.device, q.dtype)
        grads = _aten._flash_attention_backward(
            *tensors, lse.T.contiguous(), *lengths, 0.0, False, *extras[5:7], **options
        )
        dq, dk, dv = map(_in_rows, grads, map(len, saved[1:4]))
        return dq, dk, dv

    def _arguments(self, pack: Pack, scale: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With no limit on the left and 0 on the right, it runs its causal kernel by itself."""
        left, right = pack.window
        options = {"scale": scale, "window_size_left": left, "window_size_right": right}
        return (pack.query_edges, pack.key_edges, pack.longest, pack.longest), options


def _in_a_row(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _in_rows(tensor: Tensor, batch: int) -> Tensor:
    return torch.unflatten(tensor, 0, (batch, -1)).transpose(1, 2)


class BaseTwo(Kernel):
    """Around a kernel whose log-sum-exp is in base 2, as ROCm's were until AOTriton changed that.
    Within one call it makes no difference, but tiles would be summed with the wrong weights."""

    def __init__(self, inner: Kernel) -> None:
        self._inner, self.name, self.grouped = inner, inner.name, inner.grouped
        self.backend = inner.backend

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
    """All results of a tiny call but its output. The backward kernels want its random state even
    without dropout, and the form of that and of the log-sum-exp changes between releases."""
    tiny = torch.zeros(1, 1, 128, 64, device=device, dtype=dtype)
    return forward(tiny, tiny, tiny, *arguments)[1:]


def can_use(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """torch's own answer for training with a CUDA kernel. It heeds the user's switches too."""
    cuda: Any = torch.backends.cuda
    grouping = (q.shape[1] != k.shape[1],) if torch_since(2, 5) else ()
    with torch.enable_grad():
        question = cuda.SDPAParams(q.detach().requires_grad_(), k, v, None, 0.0, causal, *grouping)
        return bool(getattr(cuda, f"can_use_{name}_attention")(question))


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums are kept."""
    return torch.promote_types(dtype, torch.float32)
