"""What `muster net path` prints once it has measured."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import click

from muster.api.paths import Document
from muster.cli.views.heatmap import print_heat_map
from muster.cli.views.output import one_line, print_json
from muster.network.pathfinder import explain


def show(document: Document, files: Mapping[str, Path], as_json: bool) -> None:
    inside = "devices" in document
    if as_json:
        print_json(document)
    elif not inside and document["links"]:
        print_heat_map(document)
    for line in (explain.about_devices if inside else explain.about_hosts)(document):
        click.echo(one_line(line), err=as_json)
    for what, path in files.items():
        click.echo(one_line(f"{what}: {path}"), err=as_json)
    if not inside and document["ring"] != tuple(document["hosts"]):
        setting = f"network: {{order: {files['Saved']}}}"
        click.echo(one_line(f"To launch on it, put `{setting}` in the cluster file."), err=as_json)
