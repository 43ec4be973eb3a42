"""A transformer block, as functions of plain tensors, so that all layers share compiled code.

A block is one graph where it can be. It is cut wherever ranks communicate, and at our own
attention, which plans its calls on the host. The functions count heads from their tensors, so
they also work on one rank's part of the weights.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from muster_workloads.fusing import Function, Fused
from muster_workloads.trainer.casts import Casts
from muster_workloads.trainer.mesh import is_distributed, local
from muster_workloads.trainer.shape import Shape
from muster_workloads.trainer.splitting import shared, summed

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Turns = tuple[Tensor, Tensor] | tuple[None, None]  # the rotary positions' cosines and sines
Pair = tuple[Tensor, Tensor | None]  # a weight and its bias
_First = tuple[Pair, Pair]  # a block's weights before attention
_Second = tuple[Pair, Pair, Pair, Pair | None]  # and after it


class Arithmetic:
    """How all blocks compute: their weights' type, and their functions, compiled or not."""

    def __init__(self, dtype: torch.dtype, compiled: bool, recomputed: bool) -> None:
        def part(function: Function) -> Function:
            return Fused(function) if compiled else function

        if compiled:  # it would cut graphs at DDP's buckets, and ours end with each block anyway
            importlib.import_module("torch._dynamo").config.optimize_ddp = False
        self.cast, self.recomputed = Casts(dtype), recomputed
        self.block = part(_block)
        self.before, self.after = part(_before_attention), part(_after_attention)
        self.norm, self.heads, self.inner = part(_norm), part(_heads), part(_inner)

    def weights(self, module: nn.Module) -> Pair:
        return local(self.cast(module.weight)), local(self.cast(module.bias))


class Norm(nn.Module):
    def __init__(self, shape: Shape, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._arithmetic = arithmetic
        self.weight = nn.Parameter(torch.ones(shape.hidden))
        self.bias = None if shape.llama else nn.Parameter(torch.zeros(shape.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return self._arithmetic.norm(x, self._arithmetic.weights(self))[0]


class Block(nn.Module):
    def __init__(self, shape: Shape, arithmetic: Arithmetic, turns: Turns) -> None:
        super().__init__()
        self.shape, self._arithmetic, self._turns = shape, arithmetic, turns
        # In the order of their use, which `forward` counts on.
        self.attention_norm = Norm(shape, arithmetic)
        self.qkv = nn.Linear(shape.hidden, shape.qkv_size, not shape.llama)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden, not shape.llama)
        self.mlp_norm = Norm(shape, arithmetic)
        self.mlp_in = nn.Linear(shape.hidden, shape.ffn * (1 + shape.llama), not shape.llama)
        self.mlp_out = nn.Linear(shape.ffn, shape.hidden, not shape.llama)

    def forward(self, x: Tensor, attend: Attend | None) -> Tensor:
        """Without `attend`, attention is torch's own causal one."""
        if is_distributed(self.qkv.weight):
            return self._split(x, attend or _causal_attention)
        parts = self._arithmetic
        norm, qkv, *others, last = map(parts.weights, self.children())
        # A checkpoint's second pass stops before the last product, but never inside a graph.
        first, second = (norm, qkv), (*others, None if parts.recomputed else last)
        if attend is None:
            x, *inner = parts.block(x, first, second, self._turns, self.shape)
        else:
            out = attend(*parts.before(x, first, self._turns, self.shape))
            # Its order in memory varies with the mask. Once joined, it has one form.
            x, *inner = parts.after(x, _joined(out), second, self.shape)
        return x + functional.linear(inner[0], *last) if inner else x

    def _split(self, x: Tensor, attend: Attend) -> Tensor:
        """Under tensor parallelism."""
        parts, group = self._arithmetic, self.qkv.weight.device_mesh.get_group()  # type: ignore[attr-defined]

        def product(part: Tensor, module: nn.Module) -> Tensor:
            weight, bias = parts.weights(module)
            whole = summed(functional.linear(part, weight), group)
            return whole if bias is None else whole + bias

        normed = shared(self.attention_norm(x), group)
        out = attend(*parts.heads(normed, parts.weights(self.qkv), self._turns, self.shape))
        x = x + product(_joined(out), self.attention_out)
        normed = shared(self.mlp_norm(x), group)
        (inner,) = parts.inner(normed, parts.weights(self.mlp_in), self.shape)
        return x + product(inner, self.mlp_out)


def rotary_turns(positions: Tensor, head_size: int, device: torch.device) -> Turns:
    # In fp32 the angles would be far off at a million tokens.
    speeds = 10000.0 ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
    angles = positions[:, None, None] * speeds
    return angles.cos().float().to(device), angles.sin().float().to(device)


def _block(
    x: Tensor, first: _First, second: _Second, turns: Turns, shape: Shape
) -> tuple[Tensor, ...]:
    out = _causal_attention(*_before_attention(x, first, turns, shape))
    return _after_attention(x, _joined(out), second, shape)


def _before_attention(x: Tensor, weights: _First, turns: Turns, shape: Shape) -> tuple[Tensor, ...]:
    norm, qkv = weights
    return _heads(_norm(x, norm)[0], qkv, turns, shape)


def _after_attention(x: Tensor, out: Tensor, weights: _Second, shape: Shape) -> tuple[Tensor, ...]:
    """The block's output. Without the last weights, the stream and the last product's input."""
    attention_out, norm, mlp_in, mlp_out = weights
    x = x + functional.linear(out, *attention_out)
    (inner,) = _inner(_norm(x, norm)[0], mlp_in, shape)
    return (x, inner) if mlp_out is None else (x + functional.linear(inner, *mlp_out),)


def _norm(x: Tensor, weights: Pair) -> tuple[Tensor]:
    weight, bias = weights
    if bias is None:
        return (functional.rms_norm(x, [x.shape[-1]], weight, 1e-5),)
    # The CPU's kernel sums the weights' gradients over all tokens in the type that it is given.
    wide, weight, bias = (one.float() if x.is_cpu else one for one in (x, weight, bias))
    return (functional.layer_norm(wide, [x.shape[-1]], weight, bias).to(x.dtype),)


def _heads(x: Tensor, weights: Pair, turns: Turns, shape: Shape) -> tuple[Tensor, ...]:
    """q, k and v, as (batch, heads, tokens, head size). The rows of their weight stand by key
    head, so that tensor parallelism may cut it between any two."""
    group, (cos, sin) = shape.heads // shape.kv_heads, turns
    qkv = torch.unflatten(functional.linear(x, *weights), -1, (-1, group + 2, shape.head_size))
    q, k, v = (part.flatten(2, 3) for part in torch.split(qkv, [group, 1, 1], 3))
    if cos is not None and sin is not None:
        # A view of v would keep all of qkv until the backward pass.
        q, k, v = _turned(q, cos, sin), _turned(k, cos, sin), v.contiguous()
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([part.to(x.dtype) for part in (a * cos - b * sin, b * cos + a * sin)], -1)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.device.type in ("cpu", "cuda"):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    if group > 1:  # other devices may fall back to whole score matrices for few key heads
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _joined(out: Tensor) -> Tensor:
    return out.transpose(1, 2).flatten(2)


def _inner(x: Tensor, weights: Pair, shape: Shape) -> tuple[Tensor]:
    inner = functional.linear(x, *weights)
    if not shape.llama:
        return (functional.gelu(inner),)
    # Gate and value stand in pairs, again for tensor parallelism.
    gate, value = torch.unflatten(inner, -1, (-1, 2)).unbind(-1)
    return (functional.silu(gate) * value,)
