"""What `muster net path` writes and prints once it has measured."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from muster.cli.views.heatmap import print_heat_map
from muster.cli.views.output import one_line, print_json
from muster.core.cluster import Cluster
from muster.core.errors import InputError
from muster.core.files import write_text
from muster.network.pathfinder import explain, graphfile
from muster.report import links

Document = Mapping[str, Any]


def check_outputs(files: Mapping[str, Path | None], inputs: tuple[Path, ...]) -> None:
    """Before anything is measured. `files` are by their flag."""
    taken = {path.resolve(): "one of this command's inputs" for path in inputs}
    for flag, path in files.items():
        if path is None:
            continue
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise InputError(f"{path} must be a file in a folder that exists.", flag)
        if not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write in {path.parent}. Choose another folder.", flag)
        if other := taken.get(path.resolve()):
            raise InputError(f"{path} is also {other}. Choose another name.", flag)
        taken[path.resolve()] = f"the file of {flag}"


def write_page(document: Document, saved: Path, page: Path | None) -> dict[str, Path]:
    """Unless told where, beside the saved file, and never over somebody else's page."""
    if page is None:
        page = saved.with_suffix(".html")
        ours = page.is_file() and page.read_bytes().startswith(links.START.encode())
        if not document["links"] or (page.exists() and not ours):
            return {}
    write_text(page, links.links_page(document))
    return {"Heat map": page}


def write_hostfile(document: Document, cluster: Cluster, path: Path, slots: int | None) -> None:
    targets = {host.name: host.target for host in cluster.hosts}
    ending = f" slots={slots}\n" if slots else "\n"
    write_text(path, "".join(targets[name] + ending for name in document["ring"]))


def check_graph(numbers: list[int | None], like: list[graphfile.Graph]) -> None:
    ring = [number for number in numbers if number is not None]
    if ring != numbers:
        raise InputError("CUDA_VISIBLE_DEVICES has UUIDs, and NCCL's graph needs GPU numbers.")
    if like and sorted(like[0].channels[0].gpus) != sorted(ring):
        theirs = sorted(like[0].channels[0].gpus)
        raise InputError(f"it has the GPUs {theirs}, and this host has {sorted(ring)}.", "--like")


def write_graph(document: Document, path: Path, like: list[graphfile.Graph]) -> None:
    """NCCL searches for itself for whatever the file leaves out, so only the ring is written."""
    ring = [document["devices"][rank] for rank in document["ring"]]
    graph = graphfile.ring_graph(ring, document["after_gb_s"] or 0.0, like[0] if like else None)
    write_text(path, graphfile.render([graph]))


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
