"""A model's sizes, from a Hugging Face config.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from muster.core.errors import InputError
from muster.core.text import read_text

# Ours, then the names that the configs have for it.
_SIZES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "vocab": ("vocab_size",),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "ffn": ("moe_intermediate_size", "intermediate_size", "n_inner"),
    "seq": ("max_position_embeddings", "n_positions"),
    "experts": ("num_local_experts", "num_experts"),
    "active_experts": ("num_experts_per_tok",),
    "shared_ffn": ("shared_expert_intermediate_size",),
}
_REQUIRED = ("layers", "hidden", "heads", "vocab")
_SWITCHES = {
    "tie_word_embeddings": ("tied",),
    "attention_bias": ("qkv_bias", "out_bias"),
    "qkv_bias": ("qkv_bias",),
    "mlp_bias": ("mlp_bias",),
}
# What each family has that its config does not say. Others are refused: their count would be off.
_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"arch": "gpt"},
    "gpt_neox": {"arch": "gpt", "positions": 0, "tied": False},
    "llama": {},
    "mistral": {},
    "mixtral": {},
    "phi3": {},
    "gemma": {"tied": True},
    "qwen2": {"qkv_bias": True},
    "qwen2_moe": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "qwen3_moe": {"qk_norm": True},
}


def read_config(path: Path) -> dict[str, Any]:
    """`path` is the file, or a model's folder."""
    path = path / "config.json" if path.is_dir() else path
    config = _load(path)
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        found = f'the model_type "{family}" is not known' if family else "it has no model_type"
        advice = f"Known: {', '.join(_FAMILIES)}. For another model, give its sizes yourself."
        raise InputError(f"{found}. {advice}", str(path))
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise InputError("a model with both dense and expert layers cannot be sized.", str(path))
    sizes: dict[str, Any] = {"arch": "llama", **_FAMILIES[family]}
    for ours, names in _SIZES.items():
        name = next((name for name in names if config.get(name) is not None), None)
        if name is not None:
            sizes[ours] = _size(name, config[name], path, 0 if ours == "shared_ffn" else 1)
        elif ours in _REQUIRED:
            raise InputError(f'the key "{names[0]}" is missing. Add it.', str(path))
    for name, switches in _SWITCHES.items():
        if config.get(name) is not None:
            if not isinstance(config[name], bool):
                raise InputError(f'"{name}" must be true or false.', str(path))
            sizes |= dict.fromkeys(switches, config[name])
    if family == "gpt2":
        sizes["positions"] = sizes.setdefault("seq", 1024)
    return sizes


def _load(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path, "model config"))
    except json.JSONDecodeError as error:
        raise InputError(f"this is not JSON: {error.msg}.", f"{path}:{error.lineno}") from None
    except (RecursionError, ValueError):
        config = None
    if not isinstance(config, dict):
        raise InputError("this is not a model's config.json. Check the path.", str(path))
    return config


def _size(name: str, value: Any, path: Path, least: int) -> int:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (number and least <= value <= 10**9 and value == int(value)):
        message = f'"{name}" is {json.dumps(value)}, and must be a whole number of {least} or more.'
        raise InputError(message, str(path))
    return int(value)
