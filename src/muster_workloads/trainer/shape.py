"""The model's sizes, and what follows from them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """A GPT has learned positions, LayerNorm, biases, GELU and a head tied to the embedding.
    A Llama has rotary positions, RMSNorm, no biases, SwiGLU and a head of its own."""

    arch: str
    vocab: int
    seq: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int

    @property
    def llama(self) -> bool:
        return self.arch == "llama"

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def flops_per_token(self, causal: bool, window: int | None = None) -> float:
        """Forward and backward, without recomputation. The papers count attention as if it had
        no causal mask; `causal` leaves the masked part out."""
        weights = self.hidden * (self.qkv_size + self.hidden + (2 + self.llama) * self.ffn)
        keys: float = min(window or self.seq, self.seq)
        if causal:
            keys -= keys * keys / (2 * self.seq)
        return 6 * (self.layers * (weights + 2 * keys * self.hidden) + self.hidden * self.vocab)
