"""`muster plan`."""

from __future__ import annotations

import re
from typing import Any

import click

from muster.cli.options import PATH, F, json_option
from muster.cli.workloads import count, length
from muster.core.errors import InputError

_COUNTS = {
    "layers": "Transformer blocks.",
    "hidden": "The width of the model.",
    "heads": "Attention heads.",
    "vocab": "The size of the vocabulary.",
    "kv-heads": "[default: --heads]",
    "ffn": "The width of the MLP, or of one expert.  [default: the usual for --arch]",
    "experts": "Makes each MLP a mixture of experts.",
    "active-experts": "For each token.  [default: 2]",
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
_ASSUMED_GPU = "A100"


def _amount(text: str) -> float:
    try:
        if 1e-6 <= (value := float(text)) <= 1e9:
            return value
    except ValueError:
        pass
    raise click.BadParameter(f'"{text}" is not a number from 0.000001 to 1000000000.')


def _tokens(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbgt]?)", text.lower().replace("_", ""))
    powers = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
    if not found or not 1 <= (number := float(found[1]) * 10.0 ** powers[found[2]]) <= 1e24:
        raise click.BadParameter(f'"{text}" is not a number of tokens. Write 300B, 1.4T or 3e11.')
    return number


def _percentage(text: str) -> float:
    value = _amount(text.removesuffix("%"))
    if value > 100:
        raise click.BadParameter(f"{text} is more than 100%.")
    return value * 100 if value < 1 and not text.endswith("%") else value


def _numbers(function: F) -> F:
    for kind, metavar, flags in ((_amount, "X", _AMOUNTS), (count, "N", _COUNTS)):
        for name, text in reversed(flags.items()):
            function = click.option(f"--{name}", type=kind, metavar=metavar, help=text)(function)
    return function


@click.command("plan", short_help="Size a model, and rank its parallel layouts.")
@click.option("--gpus", type=count, default=1, metavar="N", help="[default: 1]")
@click.option("--gpu", metavar="NAME", help=f"As in H100 or MI250X.  [default: {_ASSUMED_GPU}]")
@click.option("--preset", metavar="NAME", help="A known model, such as llama-3-8b.")
@click.option("--config", type=PATH, metavar="FILE", help="A Hugging Face config.json.")
@click.option("--arch", type=click.Choice(["gpt", "llama"]), help="[default: gpt]")
@click.option("--seq", type=length, metavar="N", help="Tokens in a sequence, as in 4096 or 128K.")
@_numbers
@click.option("--zero", type=click.IntRange(0, 3), metavar="0-3", help="ZeRO stage.  [default: 1]")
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
@click.option("--tokens", type=_tokens, metavar="N", help="A budget to time, as in 300B.")
@click.option("--mfu", type=_percentage, metavar="X%", help="For the budget.  [default: 40%]")
@click.option("--all", "everything", is_flag=True, help="List every valid layout.")
@click.option("--megatron-flags", "only_flags", is_flag=True, help="Print only Megatron's flags.")
@json_option
def command(
    gpus: int,
    tokens: float | None,
    mfu: float | None,
    step_time: float | None,
    everything: bool,
    only_flags: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Count a model's parameters, estimate its memory, and rank the ways to spread it over
    devices. Sizes that you give change those of the preset or the config.

    \b
    Examples:
      muster plan --preset llama-3-70b --gpus 256 --gpu H100 --global-batch 1024 --tokens 1T
      muster plan --config config.json --seq 128K --gpus 64 --zero 3 --recompute full
      muster plan --layers 48 --hidden 6144 --heads 64 --vocab 51200 --seq 2048 \\
        --gpus 16 --tp 8 --pp 2 --megatron-flags
    """
    from muster.cli.views import output, plans
    from muster.sizing.cost import Links
    from muster.sizing.megatron import megatron_flags, megatron_notes
    from muster.sizing.planner import Plan
    from muster.sizing.rates import above_the_peak
    from muster.sizing.request import Request

    given = {name: value for name, value in flags.items() if value is not None}
    if mfu and not tokens:
        raise InputError("--mfu times a budget. Add --tokens, as in --tokens 300B.")
    if step_time and "global_batch" not in given:
        raise InputError("--step-time needs the step's --global-batch.")
    if assumed := not given.keys() & {"gpu", "gpu_memory", "peak_tflops"}:
        given["gpu"] = _ASSUMED_GPU
    names = given.keys() & {"gpus_per_node", "node_gb_s", "network_gb_s"}
    links = Links(**{name: given.pop(name) for name in names})
    plan = Plan(Request(**given), gpus, links)
    if tokens and not plan.device.peak_tflops:
        raise InputError("--tokens needs the device's speed. Give --gpu or --peak-tflops.")
    measured = plan.rates(step_time) if step_time else {}
    budget = plans.Budget(tokens, mfu or measured.get("mfu", 40)) if tokens else None
    if assumed:
        click.echo(f"Assuming --gpu {_ASSUMED_GPU}.", err=True)
    # Not an error: a step in 8 bits can pass the peak, and so can a long one under a causal mask.
    if doubt := above_the_peak(measured):
        click.echo(
            f"Warning: {doubt}. Check --step-time (in seconds), --global-batch, --gpus and --gpu. "
            "For 8 bits give --peak-tflops, and for a long sequence --attention-flops causal.",
            err=True,
        )
    if as_json:
        output.print_json(plans.document(plan, budget, step_time))
    elif only_flags:
        click.echo(" ".join(megatron_flags(plan.model, plan.best.layout)))
        for note in megatron_notes(plan.model, plan.best.layout):
            click.echo(note, err=True)
        if plan.best.fits is False:
            click.echo("Warning: this layout is unlikely to fit.", err=True)
    else:
        plans.show(plan, budget, step_time, everything)
