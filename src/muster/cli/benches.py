"""What the `bench` commands share: their options, and running their flags as an experiment."""

from __future__ import annotations

import io
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muster.cli.options import PATH, F, host_options, json_option
from muster.core.errors import InputError
from muster.core.nodes import JOB_PYTHON

if TYPE_CHECKING:
    from muster.api import Result

_HEADING = "# `muster bench` writes this file afresh each time. A copy runs with `muster run`.\n"


def bench_options(function: F) -> F:
    """Adds the arguments that `run_bench` takes after `keys`."""
    count = click.IntRange(min=1)
    options = (
        click.option("--nodes", type=count, metavar="N", help="[default: all hosts; 1 on Slurm]"),
        click.option(
            "--ranks-per-node", type=count, metavar="N", help="[default: one per accelerator]"
        ),
        click.option("--repeat", type=count, metavar="N", help="Run everything N times."),
        click.option(
            "--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for the ranks."
        ),
        click.option(
            "--set",
            metavar="KEY=VALUE",
            multiple=True,
            help="Set a key of the experiment, as in .timeout=10m or .container.image=TAG.",
        ),
        click.option(
            "--out",
            type=PATH,
            metavar="DIR",
            help="The results folder.  [default: results/bench-NAME]",
        ),
        click.option("--dry-run", is_flag=True, help="Show each node's command, and stop."),
        host_options,
        json_option,
    )
    for option in reversed(options):
        function = option(function)
    return function


def literal(text: object) -> str:
    """`text` for an experiment's key, with nothing in it taken for a placeholder."""
    return str(text).replace("{{", "{{ '{{' }}")


def shell_words(words: Iterable[object]) -> str:
    """Shell text for `run` that gives exactly these arguments."""
    return literal(shlex.join(map(str, words)))


def workload_program(module: str) -> str:
    """Shell text that starts a built-in workload with the job's own Python."""
    return f"{JOB_PYTHON} -m muster_workloads.{module}"


def variables(settings: Iterable[str], flag: str) -> dict[str, str]:
    """An `env` mapping from `NAME=VALUE` words."""
    env = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or not name.isidentifier():
            raise InputError(f'cannot read "{setting}". Write NAME=VALUE.', flag)
        env[name] = literal(value)
    return env


def run_bench(
    name: str,
    keys: Mapping[str, Any],
    *,
    details: Callable[[Result], None] | None = None,
    nodes: int | None,
    ranks_per_node: int | None,
    repeat: int | None,
    env: Sequence[str],
    out: Path | None,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run the experiment that `keys` describe, as `muster run` would, and exit with its status.

    The ranks work in the run folder, so paths in `keys` must be absolute. A measurement is never
    reused. `details` prints more tables before the usual one.
    """
    import tempfile

    from muster import api
    from muster.cli.views import previews, summary
    from muster.cli.views.progress import progress_view

    name = f"bench-{name}"
    given = {"nodes": nodes, "ranks_per_node": ranks_per_node, "repeat": repeat}
    tree = {"name": name, "workdir": "{{ run_dir }}", "reuse": False, **keys}
    tree |= {key: value for key, value in given.items() if value}
    if env:
        tree["env"] = {**keys.get("env", {}), **variables(env, "--env")}
    out = (out or Path("results", name)).expanduser()
    text = _as_yaml(tree)

    # Checked in a scratch folder first, so that bad input and a dry run leave nothing behind.
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, f"{name}.yaml")
        file.write_text(text, encoding="utf-8")
        try:
            with progress_view(live=False) as view:
                planned = api.dry_run(file, out=out, observer=view if dry_run else None, **flags)
        except InputError as error:
            if file.name not in error.where:
                raise
            raise InputError(str(error).removeprefix(f"{error.where}: ")) from None
        if dry_run:
            previews.show(planned, as_json)
            return
    file = _keep(out / file.name, text)
    try:
        with progress_view() as view:
            result = api.run(file, out=out, observer=view, **flags)
    except api.Interrupted as interrupt:
        result = interrupt.result
    if details and not as_json:
        details(result)
    summary.show(result, as_json)
    sys.exit(result.exit_status)


def _as_yaml(tree: Mapping[str, Any]) -> str:
    from ruamel.yaml import YAML

    yaml, text = YAML(typ="rt", pure=True), io.StringIO()
    yaml.width = sys.maxsize
    yaml.dump(tree, text)
    return _HEADING + text.getvalue()


def _keep(file: Path, text: str) -> Path:
    from muster.core.files import write_text

    try:
        if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
            raise InputError(f"{file} was not written by Muster. Choose another --out.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, text)
    except OSError as error:
        message = f"cannot keep results in {file.parent}: {error.strerror}. Choose another --out."
        raise InputError(message) from None
    return file
