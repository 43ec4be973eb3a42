"""A transformer's shape, its exact parameter count, and the FLOPs of training it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    """The defaults are GPT-2's: LayerNorm, biases, a plain MLP, a head tied to the embedding."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int  # of one expert, in a mixture
    vocab: int
    positions: int = 0  # rows of the learned table; 0 with rotary positions
    tied: bool = True
    gated: bool = False  # SwiGLU: three matrices in the MLP, not two
    rms_norm: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    experts: int = 0
    active_experts: int = 0
    shared_ffn: int = 0  # a gated expert that every token passes through

    @property
    def q_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def active_ffn(self) -> int:
        """The MLP width that one token passes through."""
        return self.ffn * (self.active_experts or 1) + self.shared_ffn

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (1 if self.rms_norm else 2)

    @property
    def expert_parameters(self) -> int:
        """Of one layer's routed experts, all together."""
        return self.experts * self._mlp(self.ffn)

    @property
    def layer_parameters(self) -> int:
        attention = 2 * self.hidden * (self.q_size + self.kv_size)
        attention += self.qkv_bias * (self.q_size + 2 * self.kv_size) + self.out_bias * self.hidden
        attention += self.qk_norm * 2 * self.head_size
        if self.experts:
            mlp = self.expert_parameters + self.experts * self.hidden
            mlp += self._mlp(self.shared_ffn) + self.hidden if self.shared_ffn else 0
        else:
            mlp = self._mlp(self.ffn)
        return attention + mlp + 2 * self.norm_parameters

    @property
    def parameters(self) -> int:
        tables = (self.vocab * (1 if self.tied else 2) + self.positions) * self.hidden
        return self.layers * self.layer_parameters + tables + self.norm_parameters

    @property
    def active_parameters(self) -> int:
        idle = (self.experts - self.active_experts) * self._mlp(self.ffn)
        return self.parameters - self.layers * idle

    def flops_per_token(self, seq: int, causal: bool = False, recompute: str = "none") -> int:
        """Of the matrix products, forward and backward. The papers count attention as if it had
        no mask; `causal` counts the half that is not masked. With `recompute`, the work that is
        done twice counts twice, which gives hardware FLOPs and not model FLOPs."""
        weights = 2 * (self.q_size + self.kv_size) + (2 + self.gated) * self.active_ffn
        dense = 2 * self.hidden * (weights + self.experts) * self.layers
        attention = (2 if causal else 4) * seq * self.q_size * self.layers
        again = {
            "none": 0,
            "selective": 3 * attention,  # as Korthikanti et al. count it
            "sequence": dense + attention // 4,
            "full": dense + attention,
        }
        return 3 * (dense + attention + 2 * self.hidden * self.vocab) + again[recompute]

    def _mlp(self, width: int) -> int:
        inward = width * (2 if self.gated else 1)
        return self.hidden * (inward + width) + self.mlp_bias * (inward + self.hidden)


def make_model(
    arch: str,
    layers: int,
    hidden: int,
    heads: int,
    vocab: int,
    kv_heads: int | None = None,
    head_size: int | None = None,
    ffn: int | None = None,
    **others: int | bool,
) -> Model:
    """A `gpt` or a `llama`, with that family's usual value for whatever is left out."""
    usual: dict[str, int | bool] = {}
    if arch == "llama":
        usual = dict.fromkeys(("tied", "qkv_bias", "out_bias", "mlp_bias"), False)
        usual |= {"gated": True, "rms_norm": True}
    ffn = ffn or (llama_ffn(hidden) if arch == "llama" else 4 * hidden)
    sizes = (layers, hidden, heads, kv_heads or heads, head_size or hidden // heads, ffn, vocab)
    return Model(*sizes, **(usual | others))  # type: ignore[arg-type]


def llama_ffn(hidden: int) -> int:
    """8/3 of `hidden`, rounded up to a multiple of 256."""
    return -(-(8 * hidden // 3) // 256) * 256
