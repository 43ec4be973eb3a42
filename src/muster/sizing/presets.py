"""Models that are known by name."""

from __future__ import annotations

from typing import Any

from muster.core.errors import InputError, suggest


def _gpt(layers: int, hidden: int, heads: int, vocab: int, seq: int = 2048) -> dict[str, Any]:
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "vocab": vocab, "seq": seq}
    return {"arch": "gpt", **sizes}


def _llama(*sizes: int, **others: int) -> dict[str, Any]:
    names = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq")
    return {"arch": "llama", **dict(zip(names, sizes, strict=True)), **others}


PRESETS = {
    "gpt2": _gpt(12, 768, 12, 50257, 1024),
    "gpt2-xl": _gpt(48, 1600, 25, 50257, 1024),
    # The four models of Korthikanti et al., 2022.
    "gpt-22b": _gpt(48, 6144, 64, 51200),
    "gpt-175b": _gpt(96, 12288, 96, 51200),
    "gpt-530b": _gpt(105, 20480, 128, 51200),
    "gpt-1t": _gpt(128, 25600, 160, 51200),
    "llama-2-7b": _llama(32, 4096, 32, 32, 11008, 32000, 4096),
    "llama-2-13b": _llama(40, 5120, 40, 40, 13824, 32000, 4096),
    "llama-2-70b": _llama(80, 8192, 64, 8, 28672, 32000, 4096),
    "llama-3-8b": _llama(32, 4096, 32, 8, 14336, 128256, 8192),
    "llama-3-70b": _llama(80, 8192, 64, 8, 28672, 128256, 8192),
    "llama-3-405b": _llama(126, 16384, 128, 8, 53248, 128256, 8192),
    "mistral-7b": _llama(32, 4096, 32, 8, 14336, 32000, 8192),
    "mixtral-8x7b": _llama(32, 4096, 32, 8, 14336, 32000, 32768, experts=8, active_experts=2),
    "mixtral-8x22b": _llama(56, 6144, 48, 8, 16384, 32000, 65536, experts=8, active_experts=2),
}


def preset(name: str) -> dict[str, Any]:
    """The sizes of a model. `Llama2_7B` finds `llama-2-7b`."""
    for known, sizes in PRESETS.items():
        if _letters(known) == _letters(name):
            return dict(sizes)
    raise InputError(f'there is no preset "{name}". {suggest(name, PRESETS)}')


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
