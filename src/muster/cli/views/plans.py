"""What `muster plan` prints."""

from __future__ import annotations

import dataclasses
import textwrap

import click

from muster.api.planning import PlanResult
from muster.cli.views.output import one_line, print_table
from muster.sizing.megatron import megatron_flags, megatron_notes
from muster.sizing.memory import USABLE
from muster.sizing.planner import Option, Plan

_SHOWN = 12
_FITS = {True: "yes", False: "no", None: "?"}


def show_flags(plan: Plan) -> None:
    click.echo(" ".join(megatron_flags(plan.model, plan.best.layout)))
    for note in megatron_notes(plan.model, plan.best.layout):
        click.echo(note, err=True)
    if plan.best.fits is False:
        click.echo("Warning: this layout is unlikely to fit.", err=True)


def show(result: PlanResult, everything: bool) -> None:
    plan, budget, step_seconds = result.plan, result.budget, result.step_time
    _heading(plan)
    if step_seconds:
        rates = plan.rates(step_seconds)
        shares = f", MFU {rates['mfu']:.1f}%, HFU {rates['hfu']:.1f}%" if "mfu" in rates else ""
        speed = f"{rates['tokens_per_s']:,.0f} tokens/s, {rates['tflops_per_gpu']:.1f} TFLOP/s"
        click.echo(f"Step:    {step_seconds:g} s is {speed} per device{shares}")
    if budget and (seconds := budget.seconds):
        time = f"{seconds / 86400:,.1f} days" if seconds > 172800 else f"{seconds / 3600:.3g} hours"
        click.echo(
            f"Time:    {budget.tokens:,.0f} tokens at {budget.mfu:.3g}% MFU take {time} "
            f"({seconds * plan.gpus / 3600:,.0f} device-hours)"
        )
    _layouts(plan, everything)
    _savings(plan)
    click.echo(f"\nMegatron flags for {_name(plan.best)}:")
    # A line breaks only between flags.
    flags = (flag.replace(" ", "\0") for flag in megatron_flags(plan.model, plan.best.layout))
    lines = textwrap.wrap(" ".join(flags), 94, break_on_hyphens=False, break_long_words=False)
    click.echo("  " + " \\\n  ".join(lines).replace("\0", " "))
    for note in megatron_notes(plan.model, plan.best.layout):
        click.echo(note)


def _heading(plan: Plan) -> None:
    model, device, layout = plan.model, plan.device, plan.best.layout
    used = model.active_parameters
    active = f", of which a token uses {used:,}" if used < model.parameters else ""
    facts = [f"{device.memory_gib:g} GiB"] if device.memory_gib else []
    facts += [f"{device.peak_tflops:g} TFLOP/s"] if device.peak_tflops else []
    click.echo(f"Model:   {model.parameters:,} parameters ({_short(model.parameters)}){active}")
    click.echo(f"Devices: {plan.gpus} x {one_line(device.name)} ({', '.join(facts)})")
    click.echo(
        f"Batch:   {layout.global_batch} x {plan.seq} tokens, micro-batch {layout.micro_batch}, "
        f"{layout.precision}, ZeRO {layout.zero}, recompute {layout.recompute}"
        + ", optimiser offloaded"
        * layout.offload_optimizer
    )


def _layouts(plan: Plan, everything: bool) -> None:
    shown = plan.options if everything else plan.options[:_SHOWN]
    degrees = ["tp", "pp", "cp", *["ep"] * bool(plan.model.experts), "dp"]
    rows = [
        [
            *(str(getattr(option.layout, name)) for name in degrees),
            f"{option.memory.total:,.1f}",
            _FITS[option.fits],
            f"{option.efficiency:.0%}",
        ]
        for option in shown
    ]
    click.echo()
    print_table([*degrees, "memory_gib", "fits", "efficiency"], rows)
    count, fitting = len(plan.options), sum(bool(option.fits) for option in plan.options)
    if plan.best.fits is not None:
        click.echo(f"Fitting in {USABLE:.0%} of a device's memory: {fitting} of {count}.")
    if len(shown) < count:
        click.echo(f"--all lists the other {count - len(shown)}.")
    if plan.best.fits is False:
        if remedy := plan.remedy():
            settings = f"--zero {remedy.layout.zero} --recompute {remedy.layout.recompute}"
            click.echo(f"With {settings}, {_name(remedy)} fits in {remedy.memory.total:.1f} GiB.")
        else:
            click.echo("No ZeRO stage or recomputation is enough. Try more devices.")


def _savings(plan: Plan) -> None:
    click.echo(f"\nGiB on the fullest device for {_name(plan.best)}:")
    rows = [
        [
            str(option.layout.zero),
            option.layout.recompute,
            *(f"{size:,.1f}" for size in dataclasses.astuple(option.memory)),
            f"{option.memory.total:,.1f}",
            _FITS[option.fits],
        ]
        for option in plan.savings()
    ]
    parts = [part.name for part in dataclasses.fields(plan.best.memory)]
    print_table(["zero", "recompute", *parts, "total", "fits"], rows)


def _name(option: Option) -> str:
    layout = option.layout
    experts = f", ep {layout.ep}" if layout.ep > 1 else ""
    return f"tp {layout.tp}, pp {layout.pp}, cp {layout.cp}{experts}, dp {layout.dp}"


def _short(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:.4g}M"
