"""A transformer block. It counts heads from its tensors, so it also works as one rank's part."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from muster_workloads.trainer.shape import Shape

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Norm(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape.hidden))
        self.bias = None if shape.llama else nn.Parameter(torch.zeros(shape.hidden))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):  # it would keep fp32 copies
            if self.bias is None:
                return functional.rms_norm(x, [x.shape[-1]], weight, 1e-5)
            return functional.layer_norm(x, [x.shape[-1]], weight, self.bias.to(x.dtype))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        bias = not shape.llama
        self.attention_norm = Norm(shape)
        self.qkv = nn.Linear(shape.hidden, shape.qkv_size, bias)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden, bias)
        self.mlp_norm = Norm(shape)
        self.mlp_in = nn.Linear(shape.hidden, shape.ffn * (1 + shape.llama), bias)
        self.mlp_out = nn.Linear(shape.ffn, shape.hidden, bias)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        # The rows of qkv stand by key head, and those of mlp_in in pairs of gate and value, so
        # that tensor parallelism may cut them between any two.
        group = self.shape.heads // self.shape.kv_heads
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, group + 2, self.shape.head_size))
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in qkv.split([group, 1, 1], 3))
        x = x + self.attention_out(attend(q, k, v).transpose(1, 2).flatten(2))
        inner = self.mlp_in(self.mlp_norm(x))
        if self.shape.llama:
            gate, value = inner.unflatten(-1, (-1, 2)).unbind(-1)
            return torch.add(x, self.mlp_out(functional.silu(gate) * value))
        return torch.add(x, self.mlp_out(functional.gelu(inner)))


class Rotary:
    def __init__(self, positions: Tensor, head_size: int, device: torch.device) -> None:
        # In fp32 the angles would be far off at a million tokens.
        speeds = 10000.0 ** -(torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
        angles = positions[:, None] * speeds
        self._cos, self._sin = (part.float().to(device) for part in (angles.cos(), angles.sin()))

    def __call__(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        turned = [a * self._cos - b * self._sin, b * self._cos + a * self._sin]
        return torch.cat([part.to(x.dtype) for part in turned], -1)
