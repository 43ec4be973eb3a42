"""The memory of the fullest device. Activations follow Korthikanti et al., 2022."""

from __future__ import annotations

from collections import Counter
from dataclasses import astuple, dataclass

from muster.sizing.layout import Layout
from muster.sizing.model import Model
from muster_workloads.devices import Device

GIB = 1 << 30
USABLE = 0.9  # of a device; the rest goes to the runtime, communication and fragmentation

# Bytes for each parameter in Megatron: weights, gradients, optimiser (Adam and master copies).
_STATE = {"bf16": (2, 4, 12), "fp16": (2, 2, 16), "fp32": (4, 4, 8)}


@dataclass(frozen=True)
class Memory:
    """In GiB."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    temporary: float  # logits, the layer being recomputed, and weights gathered under ZeRO 3

    @property
    def total(self) -> float:
        return float(sum(astuple(self)))


def memory(model: Model, layout: Layout) -> Memory:
    """The first stage holds the most activations, and the last one the logits. Where some layers
    are dense, one in between may hold the most experts."""
    indexes = range(layout.pp) if model.dense_layers else (0, layout.pp - 1)
    stages = (_stage(model, layout, index) for index in indexes)
    return max(stages, key=lambda stage: stage.total)


def fits(need: Memory, device: Device) -> bool | None:
    return need.total <= USABLE * device.memory_gib if device.memory_gib else None


def _stage(model: Model, layout: Layout, index: int) -> Memory:
    first, last, sharers = index == 0, index == layout.pp - 1, layout.dp * layout.cp
    layers, ahead = _layers(model, layout, index), last * model.mtp_layers
    # A layer that predicts further ahead embeds its own token.
    tables = (first or last) if model.tied else bool(first or ahead) + last
    routed = (layers[False] + ahead) * model.expert_parameters
    held = sum(count * model.layer_parameters(kind) for kind, count in layers.items())
    held += ahead * model.mtp_layer_parameters + first * model.vision_parameters
    experts, dense = routed / (layout.tp * layout.ep), (held - routed) / layout.tp
    dense += (tables * model.vocab / layout.tp + first * model.positions) * model.hidden
    whole, sharded = dense + experts, (dense + experts * layout.ep) / sharers
    sizes = _STATE[layout.precision]
    if layout.offload_optimizer:
        sizes = (*sizes[:2], 0)
    state = [
        size * (sharded if layout.zero >= stage else whole)
        for size, stage in zip(sizes, (3, 2, 1), strict=True)
    ]

    tokens = layout.seq * layout.micro_batch / layout.cp
    layers += Counter({False: ahead})
    each = sum(n * _per_token(model, layout, layout.recompute, kind) for kind, n in layers.items())
    kept = _in_flight(layout, index) * tokens * each
    temporary = (last + ahead) * 4 * tokens * model.vocab / layout.tp
    if layout.recompute in ("sequence", "full"):
        temporary += tokens * max(_per_token(model, layout, "selective", kind) for kind in layers)
    if layout.zero == 3 and sharers > 1:
        temporary += 2 * sizes[0] * whole / layers.total()  # the layer in use, and the next one
    return Memory(*(part / GIB for part in (*state, kept, temporary)))


def _layers(model: Model, layout: Layout, index: int) -> Counter[bool]:
    """How many of a stage's layers are a mixture's dense ones (True), and how many are not."""
    chunk = layout.chunk(model)
    count = min(chunk * layout.virtual_stages, model.layers - index * chunk)
    dense = sum(layer // chunk % layout.pp == index for layer in model.dense_layers)
    return Counter({True: dense, False: count - dense})


def _in_flight(layout: Layout, index: int) -> float:
    """How many micro-batches a stage has begun and not finished, under 1F1B."""
    pp, virtual = layout.pp, layout.virtual_stages
    behind = pp - 1 - index
    begun = behind + 1 if virtual == 1 else (2 * behind + (virtual - 1) * pp + 1) / virtual
    return min(begun, layout.micro_batches)


def _per_token(model: Model, layout: Layout, recompute: str, dense: bool) -> float:
    """The bytes that one layer keeps for one token."""
    width = 4 if layout.precision == "fp32" else 2
    dropout = not model.gated  # GPT keeps masks of one byte; Llama and its kin use no dropout
    whole: float  # what tensor parallelism alone does not split
    if recompute in ("sequence", "full"):
        whole = width * model.hidden
        split = (width * model.out_size + 4 * model.heads) / 2 if recompute == "sequence" else 0
    else:
        copies = 2 + model.norms + (0 if dense else 2 * model.active_experts)
        whole = (width * copies + 2 * dropout) * model.hidden
        if model.latent:  # before and after its norms
            whole += 2 * width * (model.latent.q_rank + model.latent.kv_rank)
        attention = model.q_size + model.kv_size + model.out_size
        split = width * (attention + (2 + model.gated) * model.active_ffn(dense))
        if recompute == "none":
            split += (width + dropout * (width + 1)) * model.heads * layout.seq
    return (whole + split) / layout.tp if layout.sequence_parallel else whole + split / layout.tp
