"""`muster net path`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from muster.cli.options import PATH, host_options, hosts_from, json_option
from muster.cli.views.notes import note
from muster.core.durations import parse_duration
from muster.core.errors import InputError, MusterError

if TYPE_CHECKING:
    from muster.api.hosts import Hosts
    from muster.network.pathfinder.ranks import JobEnvironment

_COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
_FILE: dict[str, Any] = {"type": PATH, "metavar": "FILE"}
_TIME: dict[str, Any] = {"type": parse_duration, "metavar": "TIME", "show_default": True}
_BETWEEN_HOSTS = ("best", "transport", "rounds", "html", "write_hostfile")
_NEEDS = {
    "slots": "write_hostfile",
    "like": "nccl_graph",
    "nccl_graph": "devices",
    "ranks": "devices",
}


@click.command("path", short_help="Measure the links, and find the best ring.")
@click.option("--out", help="Where the result is saved.  [default: paths.json]", **_FILE)
@click.option("--best", help="Choose the best N of the hosts.", **_COUNT)
@click.option(
    "--transport",
    type=click.Choice(["auto", "tcp", "torch"]),
    default="auto",
    help="[default: torch where there are accelerators, else tcp]",
)
@click.option("--budget", default="5m", help="About how long all of it may take.", **_TIME)
@click.option("--duration", default="250ms", help="How long one transfer takes.", **_TIME)
@click.option(
    "--rounds", default=32, show_default=True, help="Beyond this many, sample the pairs.", **_COUNT
)
@click.option("--reuse", is_flag=True, help="Go on from the finished measurements in the file.")
@click.option("--fresh", is_flag=True, help="Replace whatever measurements the file holds.")
@click.option("--html", help="The heat map's page.  [default: beside --out]", **_FILE)
@click.option("--write-hostfile", help="Also write the ring as a hostfile.", **_FILE)
@click.option("--slots", help="Put slots=N on the hostfile's lines.", **_COUNT)
@click.option("--devices", is_flag=True, help="Search inside the first host instead.")
@click.option("--ranks", help="With --devices.  [default: one per accelerator]", **_COUNT)
@click.option("--nccl-graph", help="With --devices: write the ring for NCCL_GRAPH_FILE.", **_FILE)
@click.option("--like", help="NCCL's own dump, whose adapters and channels to keep.", **_FILE)
@host_options
@json_option
@click.pass_context
def command(context: click.Context, /, **flags: Any) -> None:
    """Measure the links between the hosts, and find the order whose slowest hop is fastest.

    `network: {order: paths.json}` in the cluster file then launches every run in that order. After
    an interruption, the same command goes on where it stopped.

    \b
    Example:
      muster net path -w 'gpu[01-16]' --out paths.json

    Exit status: 0 there is a ring, even if some links are slow; 1 a host was left out, or no ring
    connects; 2 bad input; 130 interrupted.
    """
    _check_flags(context)
    try:
        well = _find(hosts_from(flags), flags)
    except OSError as error:
        raise MusterError(f"cannot write {error.filename}: {error.strerror}.") from None
    except KeyboardInterrupt:
        note("Interrupted. The same command goes on from here.")
        raise
    sys.exit(0 if well else 1)


def _find(chosen: Hosts, flags: dict[str, Any]) -> bool:
    from muster.cli.views import paths
    from muster.network.pathfinder import devices, explain, graphfile, hosts
    from muster.network.pathfinder.finder import Settings
    from muster.network.pathfinder.measurement_file import MeasurementFile

    loaded = chosen.loaded
    cluster, inside, out = loaded.cluster, flags["devices"], flags["out"]
    names = [host.name for host in cluster.hosts[: 1 if inside else None]]
    if (flags["best"] or 0) > len(names):
        raise InputError(f"there are only {len(names)} hosts to choose from.", "--best")
    like = graphfile.read_graphs(flags["like"], "--like") if flags["like"] else []
    if out:
        file = MeasurementFile(out, names, inside, flags["fresh"])
    else:
        file = MeasurementFile.default(
            "devices" if inside else "paths", names, inside, flags["fresh"]
        )
    outputs = {_flag(key): flags[key] for key in ("html", "write_hostfile", "nccl_graph")}
    paths.check_outputs({"--out": file.path, **outputs}, loaded.files)
    settings = Settings(flags["duration"], flags["budget"], flags["rounds"], flags["best"])
    request = hosts.PathRequest(
        file, settings, lambda: _environment(chosen), note, flags["transport"], flags["reuse"]
    )

    files = {"Saved": file.path}
    if inside:

        def check(numbers: list[int | None]) -> None:
            if flags["nccl_graph"]:
                paths.check_graph(numbers, like)

        ranks = flags["ranks"]
        found = chosen.on_fleet(lambda f: devices.find_device_ring(f, request, ranks, check))
        if flags["nccl_graph"]:
            files["NCCL graph"] = flags["nccl_graph"]
            paths.write_graph(found, flags["nccl_graph"], like)
    else:
        found = chosen.on_fleet(lambda fleet: hosts.find_path(fleet, request))
        files |= paths.write_page(found, file.path, flags["html"])
        if flags["write_hostfile"]:
            files["Hostfile"] = flags["write_hostfile"]
            paths.write_hostfile(found, cluster, flags["write_hostfile"], flags["slots"])
    paths.show(found, files, flags["as_json"])
    return explain.went_well(found)


def _environment(chosen: Hosts) -> JobEnvironment:
    from muster.config.environment import active_environment
    from muster.network.pathfinder.ranks import JobEnvironment

    (target,) = chosen.targets(None)
    run = target.runs[0]
    return JobEnvironment(run.environment[0], active_environment(), target.secrets, run.workdir)


def _check_flags(context: click.Context) -> None:
    given = {
        n for n in context.params if context.get_parameter_source(n) != ParameterSource.DEFAULT
    }
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise InputError(f"{_flag(name)} needs {_flag(needed)}.")
    for name, other in (("reuse", "fresh"), *((name, "devices") for name in _BETWEEN_HOSTS)):
        if name in given and other in given:
            raise InputError(f"{_flag(name)} and {_flag(other)} do not go together. Keep one.")
    if not 0.01 <= context.params["duration"] <= 30:
        raise InputError("a transfer takes from 10ms to 30s.", "--duration")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
