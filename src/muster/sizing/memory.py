"""The memory of the fullest device. Activations follow Korthikanti et al., 2022."""

from __future__ import annotations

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
    """The first stage holds the most activations, and the last one the logits."""
    stages = (_stage(model, layout, index) for index in (0, layout.pp - 1))
    return max(stages, key=lambda stage: stage.total)


def fits(need: Memory, device: Device) -> bool | None:
    return need.total <= USABLE * device.memory_gib if device.memory_gib else None


def _stage(model: Model, layout: Layout, index: int) -> Memory:
    first, last = index == 0, index == layout.pp - 1
    layers, sharers = model.layers // layout.pp, layout.dp * layout.cp
    tables = (first or last) if model.tied else first + last
    experts = layers * model.expert_parameters / (layout.tp * layout.ep)
    dense = layers * (model.layer_parameters - model.expert_parameters) / layout.tp
    dense += (tables * model.vocab / layout.tp + first * model.positions) * model.hidden
    whole, sharded = dense + experts, (dense + experts * layout.ep) / sharers
    sizes = _STATE[layout.precision]
    state = [
        size * (sharded if layout.zero >= stage else whole)
        for size, stage in zip(sizes, (3, 2, 1), strict=True)
    ]

    tokens = layout.seq * layout.micro_batch / layout.cp
    kept = layers * _in_flight(layout, index) * tokens * _per_token(model, layout, layout.recompute)
    temporary = last * 4 * tokens * model.vocab / layout.tp
    if layout.recompute in ("sequence", "full"):
        temporary += tokens * _per_token(model, layout, "selective")
    if layout.zero == 3 and sharers > 1:
        temporary += 2 * sizes[0] * whole / layers  # the layer in use, and the next one
    return Memory(*(part / GIB for part in (*state, kept, temporary)))


def _in_flight(layout: Layout, index: int) -> float:
    """How many micro-batches a stage has begun and not finished, under 1F1B."""
    pp, virtual = layout.pp, layout.virtual_stages
    behind = pp - 1 - index
    begun = behind + 1 if virtual == 1 else (2 * behind + (virtual - 1) * pp + 1) / virtual
    return min(begun, layout.micro_batches)


def _per_token(model: Model, layout: Layout, recompute: str) -> float:
    """The bytes that one layer keeps for one token."""
    width = 4 if layout.precision == "fp32" else 2
    dropout = not model.gated  # GPT keeps masks of one byte; Llama and its kin use no dropout
    whole: float  # what tensor parallelism alone does not split
    if recompute in ("sequence", "full"):
        whole = width * model.hidden
        split = (width * model.q_size + 4 * model.heads) / 2 if recompute == "sequence" else 0
    else:
        whole = (width * (4 + 2 * model.active_experts) + 2 * dropout) * model.hidden
        split = width * (2 * (model.q_size + model.kv_size) + (2 + model.gated) * model.active_ffn)
        if recompute == "none":
            split += (width + dropout * (width + 1)) * model.heads * layout.seq
    return (whole + split) / layout.tp if layout.sequence_parallel else whole + split / layout.tp
