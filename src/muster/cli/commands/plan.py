from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from muster.cli.options import FILE, F, json_option, together

_COUNTS = {
    "layers": "Transformer blocks.",
    "hidden": "The width of the model.",
    "heads": "Attention heads.",
    "vocab": "The size of the vocabulary.",
    "kv-heads": "[default: --heads]",
    "ffn": "The width of the MLP, or of one expert.  [default: the usual for --arch]",
    "experts": "Makes each MLP a mixture of experts.",
    "active-experts": "For each token.  [default: 2]",
    "mtp-layers": "Layers for multi-token prediction.  [default: 0]",
    "tp": "Tensor-parallel ranks.  [default: try all]",
    "pp": "Pipeline stages.  [default: try all]",
    "cp": "Context-parallel ranks.  [default: try all]",
    "ep": "Expert-parallel ranks.  [default: try all]",
    "virtual-stages": "Of an interleaved pipeline.  [default: 1]",
    "global-batch": "In sequences.  [default: --gpus x --micro-batch]",
    "micro-batch": "[default: 1]",
    "gpus-per-node": "[default: 8]",
}
_AMOUNTS = {
    "gpu-memory": "In GiB, for a device that is not known.",
    "peak-tflops": "For a device that is not known.",
    "node-gb-s": "A device's bandwidth within a node.  [default: 200]",
    "network-gb-s": "A device's bandwidth between nodes.  [default: 25]",
    "step-time": "A measured step's seconds, to turn into MFU.",
}


def _numbers(metavar: str, flags: dict[str, str]) -> Callable[[F], F]:
    return together(
        *(click.option(f"--{n}", metavar=metavar, help=text) for n, text in flags.items())
    )


@click.command("plan", short_help="Size a model, and rank its parallel layouts.")
@click.option("--gpus", metavar="N", help="[default: 1]")
@click.option("--gpu", metavar="NAME", help="As in H100 or MI250X.  [default: A100]")
@click.option("--preset", metavar="NAME", help="A known model, such as llama-3-8b.")
@click.option("--config", help="A Hugging Face config.json.", **FILE)
@click.option("--arch", type=click.Choice(["gpt", "llama"]), help="[default: gpt]")
@click.option("--seq", metavar="N", help="Tokens in a sequence, as in 4096 or 128K.")
@_numbers("N", _COUNTS)
@_numbers("X", _AMOUNTS)
@click.option("--zero", type=click.IntRange(0, 3), metavar="0-3", help="ZeRO stage.  [default: 1]")
@click.option(
    "--offload-optimizer", is_flag=True, default=None, help="Keep its state in the host's memory."
)
@click.option(
    "--recompute",
    type=click.Choice(["none", "selective", "sequence", "full"]),
    help="Fused attention counts as selective.  [default: selective]",
)
@click.option(
    "--sequence-parallel/--no-sequence-parallel", default=None, help="[default: where possible]"
)
@click.option("--precision", type=click.Choice(["bf16", "fp16", "fp32"]), help="[default: bf16]")
@click.option(
    "--attention-flops",
    type=click.Choice(["full", "causal"]),
    help="Count all of attention, or the unmasked half.  [default: full]",
)
@click.option("--tokens", metavar="N", help="A budget to time, as in 300B.")
@click.option("--mfu", metavar="X%", help="For the budget.  [default: 40%]")
@click.option("--all", "everything", is_flag=True, help="List every valid layout.")
@click.option("--megatron-flags", "only_flags", is_flag=True, help="Print only Megatron's flags.")
@json_option
def command(everything: bool, only_flags: bool, as_json: bool, **flags: Any) -> None:
    """Count a model's parameters, estimate its memory, and rank the ways to spread it over
    devices. Sizes that you give change those of the preset or the config.

    \b
    Examples:
      muster plan --preset llama-3-70b --gpus 256 --gpu H100 --global-batch 1024 --tokens 1T
      muster plan --config config.json --seq 128K --gpus 64 --zero 3 --recompute full
      muster plan --layers 48 --hidden 6144 --heads 64 --vocab 51200 --seq 2048 \\
        --gpus 16 --tp 8 --pp 2 --megatron-flags
    """
    from muster.api.planning import plan
    from muster.cli.views import output, plans
    from muster.cli.views.notes import Notes

    result = plan(observer=Notes(), **flags)
    if as_json:
        output.print_json(result.to_json())
    elif only_flags:
        plans.show_flags(result.plan)
    else:
        plans.show(result, everything)
