"""One process of a job: its variables, its prelude and its shell."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from muster.core.cluster import Host
from muster.core.container import DOCKER_LIKE
from muster.core.defaults import Default, are_on
from muster.core.environment import EnvChange, Environment
from muster.core.job import Process, launcher_log_name, log_name
from muster.core.manifest import Run
from muster.core.nodes import JOB_PYTHON, shell_argv
from muster.core.shell import fill_slots, quote
from muster.launch import defaults, mpi_lists
from muster.launch.placement import Placement
from muster.launch.prelude import build_prelude, export, secret_carriers, unmarked

# The prelude travels in this variable and not in argv, which every user of the node can read.
PRELUDE = "MUSTER_PRELUDE"
RUN_PRELUDE = f'eval "${PRELUDE}"; '
PACKAGES_FILE = "packages.json"
_BOOT = "muster_workloads/boot"
# These time single collectives, to the microsecond.
_UNWATCHED = ("muster_workloads.collectives", "muster_workloads.links")
_PYTHON = {
    "PYTHONUNBUFFERED": Default("1", "a killed rank would lose what Python holds back"),
    "PYTHONFAULTHANDLER": Default("1", "a crash in native code shows where it was"),
}
_END_ON_ERROR = Default(
    "1", "a failed collective ends the rank, as under torchrun", ("NCCL_ASYNC_ERROR_HANDLING",)
)
_ONE_THREAD = Default("1", "ranks share the machine, and each would take every core")


@dataclass(frozen=True)
class Launch:
    """A run in its place."""

    run: Run
    placement: Placement
    active: Environment | None = None

    def paths(self, node: int) -> dict[str, str]:
        paths = self.placement.nodes[node].paths
        if self.run.container and self.run.container.name:  # which sees none of the node's files
            paths["hostfile"] = f"{self.placement.pipes(node)}/hostfile"
        return paths

    def workloads(self, node: int) -> str:
        if self.run.container and self.run.container.name:
            return f"{self.placement.pipes(node)}/workloads.zip"
        return self.placement.nodes[node].workloads

    def has_workloads(self, node: int) -> bool:
        """muster_workloads is importable, unless `env` fixes PYTHONPATH and has no use for it."""
        return self._pythonpath_action(node) not in ("set", "unset") or self.run.uses_workloads

    def boots(self, node: int) -> bool:
        """Whether Muster's sitecustomize is to bring the straggler watch and the adapters."""
        wanted = is_watched(self.run) or are_on(self.run.environment)
        return wanted and self._pythonpath_action(node) != "unset"

    def _pythonpath_action(self, node: int) -> str:
        """The last thing that `env` does to it."""
        layers = job_layers(self.run, self.placement.nodes[node].host)
        actions = [c.action for layer in layers for c in layer.env if c.name == "PYTHONPATH"]
        return actions[-1] if actions else ""

    def workdir(self, node: int) -> str:
        """On the node; a container has it at the same path."""
        return self.placement.nodes[node].at_home(fill_slots(self.run.workdir, self.paths(node)))

    def own_devices(self, node: int) -> list[Environment]:
        """The last layer of a run that shares the node."""
        context = self.placement.nodes[node]
        engine = context.engine
        renumbered = bool(engine and engine.gpus and engine.runtime in DOCKER_LIKE)
        return [context.share.layer(renumbered)] if context.share else []

    def rank(
        self,
        node: int,
        rank: int,
        command: str,
        variables: Mapping[str, str],
        first: Sequence[str] = (),
        last: Sequence[str] = (),
        more: Mapping[str, Default] | None = None,
    ) -> Process:
        """What runs `command` in the job's environment, with `first` and `last` around the
        prelude's own lines. `more` are defaults beside the node's."""
        run, placement = self.run, self.placement
        context = placement.nodes[node]
        layers = job_layers(run, context.host) + self.own_devices(node)
        env = {**self._variables(node), **variables}
        offered = _PYTHON | mpi_lists.for_run(context.defaults, run) | dict(more or {})
        if "RANK" in variables:
            offered["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = _END_ON_ERROR
            if run.ranks_per_node > 1 or placement.shares_machine or context.share:
                offered["OMP_NUM_THREADS"] = _ONE_THREAD
        wanted = defaults.still_open(offered, layers, run.command)
        scripted = any(layer.pre_setup or layer.setup for layer in layers)
        steps = build_prelude(layers, None if run.container else self.active, command)
        # The job's scripts do not reach Muster's own mpirun, and each rank decides anew.
        later = "" if run.launcher == "mpi" and "RANK" not in variables else run.command
        steps = defaults.around(steps, wanted, context.vendor, scripted, later)
        inner = run.container.workdir if run.container else ""
        process = self._process(
            node,
            [*first, *steps, *self._workloads(node), *last],
            command,
            Process(
                rank=rank,
                argv=shell_argv(context.bash or bool(run.container)),
                cwd=fill_slots(inner, context.paths) or self.workdir(node),
                log=f"{context.attempt_dir}/{log_name(rank)}",
                env=env,
                secrets=secret_carriers(layers, run.command),
            ),
        )
        return defaults.noted(process, wanted)

    def outside(
        self, node: int, command: str, first: Sequence[str] = (), last: Sequence[str] = ()
    ) -> Process:
        """What runs `command` on the node itself, to start a container or a RankStarter."""
        context = self.placement.nodes[node]
        has_workdir = not context.engine or context.engine.has_workdir
        layers = job_layers(self.run, context.host) + self.own_devices(node)
        starter = self.placement.allocation.rank_starter
        prelude = (
            build_prelude(host_layers(self.run, starter.variables), None)
            if self.run.container
            else build_prelude(layers, self.active)
        )
        return self._process(
            node,
            [*first, *prelude, *last],
            command,
            Process(
                rank=node,
                argv=shell_argv(context.bash),
                cwd=self.workdir(node) if has_workdir else "/",
                log=f"{context.attempt_dir}/{launcher_log_name(node)}",
                env=self._variables(node),
                secrets=secret_carriers(layers, self.run.command),  # for the ranks that it starts
            ),
        )

    def list_packages(self, node: int) -> str:
        target = f"{self.placement.nodes[node].attempt_dir}/{PACKAGES_FILE}"
        return (
            f'PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{quote(self.workloads(node))} '
            f"{JOB_PYTHON} -m muster_workloads.versions {quote(target)} >/dev/null 2>&1 || true"
        )

    def boot(self, node: int) -> list[str]:
        """It comes first on PYTHONPATH, since Python imports only the first sitecustomize."""
        changes = (
            EnvChange("PYTHONPATH", "prepend", f"{self.workloads(node)}/{_BOOT}"),
            EnvChange("MUSTER_WATCH", "set", str(int(is_watched(self.run)))),
        )
        return list(map(export, changes)) if self.boots(node) else []

    def _variables(self, node: int) -> dict[str, str]:
        """What every process gets."""
        placement, context = self.placement, self.placement.nodes[node]
        warning = placement.warning_signal
        return {
            "MASTER_ADDR": placement.address,
            "MASTER_PORT": placement.port,
            "NODE_RANK": str(node),
            "NNODES": str(self.run.nodes),
            "MUSTER_HOST": context.host.name,
            "MUSTER_HOSTFILE": self.paths(node)["hostfile"],
            "MUSTER_ATTEMPT": str(placement.attempt),
            "MUSTER_RUN_DIR": context.run_dir,
            "MUSTER_RUN_ID": self.run.id,
            **({"MUSTER_FROM_DIR": self.run.parent.run_dir} if self.run.parent else {}),
            **placement.variables,
            **({"MUSTER_WARNING_SIGNAL": warning} if warning else {}),
        }

    def _process(self, node: int, prelude: list[str], command: str, base: Process) -> Process:
        text = fill_slots("\n".join([f"unset {PRELUDE}", *prelude]), self.paths(node))
        argv = (*base.argv, RUN_PRELUDE + unmarked(fill_slots(command, self.paths(node))))
        return dataclasses.replace(base, argv=argv, env={**base.env, PRELUDE: text})

    def _workloads(self, node: int) -> list[str]:
        change = EnvChange("PYTHONPATH", "append", self.workloads(node))
        return [export(change)] if self.has_workloads(node) else []


def is_watched(run: Run) -> bool:
    """For stragglers. Under `node`, the command may start any number of ranks."""
    if run.on_straggler == "ignore" or any(name in run.command for name in _UNWATCHED):
        return False
    return run.launcher == "node" or (run.world_size > 1 and run.launcher != "ray")


def torch_variables(run: Run, rank: int, attempt: int) -> dict[str, str]:
    node, local = divmod(rank, run.ranks_per_node)
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local,
        "WORLD_SIZE": run.world_size,
        "LOCAL_WORLD_SIZE": run.ranks_per_node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": run.nodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": run.world_size,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # Rank 0 hosts the store, since there is no torchrun to do it.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_RESTART_COUNT": attempt,
    }
    return {name: str(value) for name, value in variables.items()}


def job_layers(run: Run, host: Host) -> list[Environment]:
    """What applies where the job runs. A host's own `env` comes right after its cluster's."""
    cluster, *rest = run.environment or (Environment(),)
    layers = [dataclasses.replace(cluster, env=cluster.env + host.env), *rest]
    if run.container:
        return [
            dataclasses.replace(one, pre_setup="", modules=(), conda="", venv="") for one in layers
        ]
    return layers


def host_layers(run: Run, variables: tuple[str, ...]) -> list[Environment]:
    """What applies outside the run's container, where it may bring the runtime or the MPI."""
    return [
        Environment(
            pre_setup=layer.pre_setup,
            modules=layer.modules,
            env=tuple(change for change in layer.env if change.name.startswith(variables)),
            origins=layer.origins,
        )
        for layer in run.environment
    ]
