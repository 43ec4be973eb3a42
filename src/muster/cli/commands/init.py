"""`muster init`."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from muster.cli.options import PATH, host_options, hosts_from
from muster.cli.views.notes import note, note_errors
from muster.core.errors import InputError, MusterError

_CLUSTER, _EXPERIMENT = Path("cluster.yaml"), Path("experiment.yaml")


def _examples(context: click.Context, option: click.Parameter, typed: str) -> list[str]:
    from muster.config.examples import example_folders

    return [name for name in example_folders() if name.startswith(typed)]


@click.command("init", short_help="Write a first cluster.yaml and experiment.yaml.")
@click.option("--from", "mint_file", type=PATH, metavar="FILE", help="MINT's config.properties.")
@click.option(
    "--example",
    metavar="NAME",
    shell_complete=_examples,
    help="Copy one of Muster's examples here instead.",
)
@click.option("--force", is_flag=True, help="Replace files that are here already.")
@host_options
def command(mint_file: Path | None, example: str | None, force: bool, **where: Any) -> None:
    """Look at the hosts, and write a short cluster.yaml and experiment.yaml in this folder.

    With no hosts named, the cluster is Slurm where this machine can submit to it, and otherwise
    this machine.

    \b
    Examples:
      muster init -w 'gpu[01-08]'
      muster init --from config.properties
      muster init --example demo

    Exit status: 0 written, 1 written but a host was not reached, 2 bad input.
    """
    if example is not None and (mint_file or any(where.values())):
        raise InputError("--example copies files as they are. Leave out the hosts and --from.")
    try:
        if example is None:
            sys.exit(_write_starters(mint_file, force, where))
        _copy_example(example, force)
    except OSError as error:
        raise MusterError(f"cannot write {error.filename}: {error.strerror}.") from None


def _copy_example(name: str, force: bool) -> None:
    from muster.config.examples import example_files

    files = example_files(name)
    _refuse_to_replace(files, force)
    for target, source in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        if os.access(source, os.X_OK):
            target.chmod(target.stat().st_mode | 0o100)
    click.echo(f"Wrote {', '.join(map(str, files))}.")


def _write_starters(mint_file: Path | None, force: bool, where: dict[str, Any]) -> int:
    from muster.config import starter
    from muster.config.environment import active_environment
    from muster.config.mint import Mint, read_mint
    from muster.config.values import current_folder
    from muster.core.files import write_text
    from muster.hosts.probe import read_host_facts

    _refuse_to_replace([_CLUSTER, _EXPERIMENT], force)
    mint = read_mint(mint_file) if mint_file else Mint()
    for warning in mint.warnings:
        note(f"Warning: {warning}")
    if mint_file and not (where["hosts"] or where["hostfile"] or where["cluster"]):
        if not mint.hostfile:
            raise InputError("HOSTFILE is not set. Set it, or give -w.", str(mint_file))
        where["hostfile"] = mint.hostfile
    hosts = hosts_from(where)
    loaded = hosts.loaded
    cluster = loaded.cluster
    scheduler = starter.scheduler_line(cluster) if cluster.allocation or loaded.fallback else None
    findings: starter.Findings = {}
    if cluster.allocation or not scheduler:
        active = active_environment()
        folders = str(current_folder()), (active.venv or active.conda) if active else ""
        findings = hosts.on_each(lambda node: read_host_facts(node, *folders))
    write_text(_CLUSTER, starter.cluster_text(cluster, scheduler, findings, mint))
    write_text(_EXPERIMENT, starter.experiment_text(cluster, findings, mint))
    failed = note_errors(findings)
    first = "`muster setup`, then " if failed or mint_file else ""
    for line in starter.describe(findings):
        click.echo(line)
    click.echo(f"Wrote {_CLUSTER} and {_EXPERIMENT}. Next: {first}`muster run {_EXPERIMENT}`.")
    return 1 if failed else 0


def _refuse_to_replace(paths: Collection[Path], force: bool) -> None:
    if not force and (there := [str(path) for path in paths if os.path.lexists(path)]):
        raise InputError(
            f"this folder has {' and '.join(there[:3])} already. Use an empty one, or add --force."
        )
