"""A model and its layout, as the flags of Megatron-LM's pretrain_gpt.py."""

from __future__ import annotations

import itertools

from muster.sizing.layout import Layout
from muster.sizing.model import Model

_SHARDING = {2: "optim_grads", 3: "optim_grads_params"}


def megatron_flags(model: Model, layout: Layout) -> list[str]:
    """Each flag with its value. The data, the tokenizer and the schedule are the user's to add."""
    flags = _shape(model, layout.seq) | _attention(model) | _experts(model) | _layout(model, layout)
    return [
        f"--{name}" if value is True else f"--{name} {value}"
        for name, value in flags.items()
        if value
    ]


def megatron_notes(model: Model, layout: Layout) -> list[str]:
    """What the flags cannot say."""
    notes = []
    if model.vocab % (unit := 128 * layout.tp):
        notes.append(f"Megatron pads the vocabulary to {(model.vocab // unit + 1) * unit:,}.")
    if layout.recompute == "sequence":
        notes.append("Megatron has no sequence-level recomputation, so the flags ask for full.")
    if model.out_bias != model.mlp_bias:
        notes.append("Megatron has one switch for the biases of attention's output and the MLP.")
    lacking = {
        "the image encoder": model.vision_parameters,
        "the norms after attention and the MLP": model.norms > 2,
        "attention in chunks": model.window and model.window.chunked,
        "the router's scoring and balancing": model.latent or model.router_bias,
    }
    if left_out := [part for part, present in lacking.items() if present]:
        notes.append(f"The flags leave out {'; '.join(left_out)}.")
    if layout.tp * layout.cp > 1 and layout.zero < 2:
        notes.append("Before Blackwell, set CUDA_DEVICE_MAX_CONNECTIONS=1.")
    return notes


def _shape(model: Model, seq: int) -> dict[str, object]:
    grouped = model.kv_heads != model.heads
    return {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "num-attention-heads": model.heads,
        "kv-channels": model.out_size != model.hidden and model.out_size // model.heads,
        "group-query-attention": grouped,
        "num-query-groups": grouped and model.kv_heads,
        "ffn-hidden-size": model.dense_ffn or model.ffn,
        "vocab-size": model.vocab,
        "seq-length": seq,
        "max-position-embeddings": model.positions or seq,
        "position-embedding-type": not model.positions and "rope",
        "untie-embeddings-and-output-weights": not model.tied,
        "swiglu": model.gated,
        "normalization": model.rms_norm and "RMSNorm",
        "qk-layernorm": model.qk_norm or bool(model.latent),
        "disable-bias-linear": not model.mlp_bias,
        "add-qkv-bias": model.qkv_bias and not model.mlp_bias,
        "attention-dropout": model.gated and "0",
        "hidden-dropout": model.gated and "0",
        "mtp-num-layers": model.mtp_layers,
    }


def _attention(model: Model) -> dict[str, object]:
    flags: dict[str, object] = {"softmax-type": model.sinks and "learnable"}
    if latent := model.latent:
        flags |= {
            "multi-latent-attention": True,
            "q-lora-rank": latent.q_rank,
            "kv-lora-rank": latent.kv_rank,
            "qk-head-dim": str(model.head_size - latent.rope_size),
            "qk-pos-emb-head-dim": latent.rope_size,
            "v-head-dim": latent.value_size,
        }
    if (window := model.window) and window.layers and not window.chunked:
        flags["window-size"] = f"{window.size - 1},0"  # the tokens before and after the query
        flags["window-attn-skip-freq"] = _pattern([i in window.layers for i in range(model.layers)])
    return flags


def _pattern(marks: list[bool]) -> str:
    """A 0 or a 1 for each layer, as the shorter of `[0]*3+[1]*58` and `[0,1,0,1]`."""
    runs = "+".join(f"[{mark:d}]*{len(list(run))}" for mark, run in itertools.groupby(marks))
    return min(runs, f"[{','.join(f'{mark:d}' for mark in marks)}]", key=len)


def _experts(model: Model) -> dict[str, object]:
    dense = model.dense_layers
    return {
        "num-experts": model.experts,
        "moe-layer-freq": dense and _pattern([i not in dense for i in range(model.layers)]),
        "moe-ffn-hidden-size": dense and model.ffn,
        "moe-router-topk": model.active_experts,
        "moe-router-pre-softmax": model.active_experts == 1,  # or the router gets no gradient
        "moe-shared-expert-intermediate-size": model.shared_ffn,
        "moe-shared-expert-gate": model.shared_gate and model.shared_ffn > 0,
    }


def _layout(model: Model, layout: Layout) -> dict[str, object]:
    chunk = layout.chunk(model)
    full = layout.recompute in ("sequence", "full")
    return {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "decoder-last-pipeline-num-layers": model.layers % layout.pp and model.layers % chunk,
        "context-parallel-size": layout.cp > 1 and layout.cp,
        "expert-model-parallel-size": layout.ep > 1 and layout.ep,
        "num-layers-per-virtual-pipeline-stage": layout.virtual_stages > 1 and chunk,
        "sequence-parallel": layout.sequence_parallel,
        "micro-batch-size": layout.micro_batch,
        "global-batch-size": layout.global_batch,
        "use-distributed-optimizer": layout.zero > 0 or layout.offload_optimizer,
        "optimizer-cpu-offload": layout.offload_optimizer,
        "use-precision-aware-optimizer": layout.offload_optimizer,  # its offloading needs that
        "use-megatron-fsdp": layout.zero in _SHARDING,
        "data-parallel-sharding-strategy": _SHARDING.get(layout.zero),
        "ckpt-format": layout.zero in _SHARDING and "fsdp_dtensor",
        "recompute-granularity": "full" if full else layout.recompute != "none" and "selective",
        "recompute-method": full and "uniform",
        "recompute-num-layers": full and "1",
        layout.precision: layout.precision != "fp32",
    }
