"""The flags of `muster bench attention` and `train` as an experiment's keys.

Each function takes the flags that it uses out of `flags`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from muster.api.bench.experiment import shell_words, workload_program
from muster.core.errors import InputError
from muster.sizing import presets
from muster.sizing.request import Request, check_groups

_ATTENTION = (
    *("method", "seq", "layout", "batch", "heads", "kv_heads", "head_size", "mask", "window"),
    *("iters", "dtype", "device"),
)
_SIZES = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
_SMALL = {"layers": 4, "hidden": 128, "heads": 4, "vocab": 256, "seq": 128}
_LAYOUT = ("tp", "pp", "cp", "global_batch", "micro_batch")
_OTHERS = ("attention", "recompute", "steps", "peak_tflops", "dtype", "device")
# The size at which a method stops fitting is one of the findings.
_MAY_NOT_FIT = {"allow_failure": ["gpu-out-of-memory"]}


def attention_keys(flags: dict[str, Any]) -> dict[str, Any]:
    settings = {name: flags.pop(name) for name in _ATTENTION}
    if settings["heads"] and settings["kv_heads"]:
        check_groups(settings["heads"], settings["kv_heads"])
    return _workload_keys("attention", settings, flags.pop("extra")) | _MAY_NOT_FIT


def train_keys(flags: dict[str, Any]) -> dict[str, Any]:
    preset, fsdp, extra = flags.pop("preset"), flags.pop("fsdp"), flags.pop("extra")
    sizes = presets.preset(preset) if preset else dict(_SMALL)
    sizes |= {name: value for name in ("arch", *_SIZES) if (value := flags.pop(name))}
    if "experts" in sizes:
        raise InputError(f"{preset} is a mixture of experts, and the trainer's models are dense.")
    if sizes.keys() - {"arch", "seq", *_SIZES}:
        raise InputError(f"the trainer builds GPT and Llama layers, and {preset} has others.")
    shape = dataclasses.asdict(Request(**sizes).model()[0])
    model = {"arch": sizes.get("arch", "gpt"), **{name: shape[name] for name in _SIZES}}
    model |= {"seq": flags.pop("seq") or sizes["seq"], **{n: flags.pop(n) for n in _LAYOUT}}
    if preset:
        model["micro_batch"] = model["micro_batch"] or 1
    settings = model | {name: flags.pop(name) for name in _OTHERS}
    settings |= {"lr": 3e-4, "save_every": 0}
    keys = _workload_keys("gpt", settings, ["--fsdp"] * fsdp + list(extra))
    keys["model"] = {
        name: f"{{{{ {name} }}}}" if isinstance(value, list) else value
        for name, value in model.items()
        if value
    } | {"zero": 3 * fsdp, "sequence_parallel": False}
    if "--offload-optimizer" in extra:
        keys["model"]["offload_optimizer"] = True
    return keys | _MAY_NOT_FIT


def _workload_keys(
    module: str, settings: Mapping[str, Any], extra: Iterable[str]
) -> dict[str, Any]:
    """An experiment that gives each setting to the workload as a flag. A list is an axis, and
    None is left out."""
    given = {name: value for name, value in settings.items() if value is not None}
    words = [workload_program(module)]
    for name, value in given.items():
        text = f"{{{{ {name} }}}}" if isinstance(value, list) else shell_words([value])
        words.append(f"--{name.replace('_', '-')} {text}")
    keys: dict[str, Any] = {"run": " ".join([*words, shell_words(extra)]).rstrip()}
    if axes := {name: value for name, value in given.items() if isinstance(value, list)}:
        keys["sweep"] = axes
    return keys
