"""Ranks under mpirun, whose remote shell leads through the agents, so that nodes need no SSH."""

from __future__ import annotations

from muster import backends
from muster.core.container import APPTAINERS
from muster.core.defaults import Default, Defaults
from muster.core.shell import quote
from muster.launch.containers.flags import engine_of
from muster.launch.processes import Launch
from muster.launch.shim import SHELL, pick_shim
from muster.network import variables

OPEN_MPI = '*"Open MPI"*|*OpenRTE*|*"Spectrum MPI"*'
# Under another MPI's launcher, a program starts as a world of one and all looks well. These make
# its MPI_Init fail instead: MPICH's family on a closed descriptor, and Open MPI 4 for lack of a
# way. Open MPI 5 always has one, so it is sent for a missing component, of a kind that 4 ignores.
NO_SINGLETONS = (
    '[ -n "${PMI_FD-}${PMI_PORT-}" ] || [ -z "${PMIX_RANK-}" ] || export PMI_FD=9999',
    '[ -n "${PMIX_RANK-}${OMPI_MCA_ess-}" ] || '
    "export OMPI_MCA_ess=^singleton OMPI_MCA_schizo=^orte OMPI_MCA_part=muster_other_mpi",
)
_OPEN_MPI_SETTINGS = (
    "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 "
    "OMPI_MCA_if_base_do_not_resolve=1 OMPI_MCA_orte_leave_session_attached=1 "
    "OMPI_MCA_plm_rsh_no_tree_spawn=1 PRTE_MCA_plm_ssh_no_tree_spawn=1 "
    "PRTE_MCA_prte_leave_session_attached=1"
)


def launcher_command(launch: Launch, node: int) -> str:
    """mpirun on the first node. The others wait to be told how to start its daemon. Only the first
    has the remote shell, so no MPI may start them as a tree."""
    run, placement = launch.run, launch.placement
    pipes, each = placement.pipes(node), run.ranks_per_node
    if node:
        return f'IFS= read -r muster_order <{pipes}/order; set +e; eval "$muster_order"'
    wrong_size = f"muster: mpirun did not start one world of {run.world_size} ranks"
    rank = (
        f'[ "${{OMPI_COMM_WORLD_SIZE-$PMI_SIZE}}" = {run.world_size} ] || '
        f'{{ echo "{wrong_size}" >&2; exit 1; }}; r=${{OMPI_COMM_WORLD_RANK-$PMI_RANK}}'
    )
    slots = ",".join(f"{_alias(index)}:{each}" for index in range(run.nodes))
    # Of every backend, since an SSH login or a local node may be inside a scheduler's job too.
    hidden = " ".join(name for one in backends.every() for name in one.hidden_from_mpirun)
    hook = quote(f"{SHELL} {pipes}/rsh")
    return f"""\
unset {hidden}
muster_mpirun=$(command -v mpirun || command -v mpiexec) ||
  {{ echo "mpirun: command not found. Load an MPI with the key modules." >&2; exit 127; }}
set -- {pick_shim(placement.private, rank, each)}
case $("$muster_mpirun" --version 2>&1) in
{OPEN_MPI})
  export {_OPEN_MPI_SETTINGS}
  export OMPI_MCA_plm_rsh_num_concurrent={run.nodes} PRTE_MCA_plm_ssh_num_concurrent={run.nodes}
  export OMPI_MCA_plm_rsh_agent={hook} PRTE_MCA_plm_ssh_agent={hook}
  {_interfaces(launch)}
  exec "$muster_mpirun" -np {run.world_size} --host {slots} --map-by slot --bind-to none "$@";;
*)
  export MUSTER_RSH_STAYS=1 I_MPI_HYDRA_BRANCH_COUNT={run.nodes}
  exec "$muster_mpirun" -launcher rsh -launcher-exec {pipes}/rsh -genvnone \\
    -localhost "$MASTER_ADDR" -hosts {_hydra_hosts(launch)} -ppn {each} -np {run.world_size} "$@";;
esac"""


def launcher_defaults(launch: Launch) -> Defaults:
    """For Intel MPI, which ignores the flags that tell the others the same."""
    found = {"I_MPI_PIN": Default("0", "Intel MPI would bind ranks without regard to their GPUs")}
    if gloo := launch.placement.nodes[0].defaults.get("GLOO_SOCKET_IFNAME"):
        reason = "the same interface, or Intel MPI's daemons would call the first host by its name"
        found["I_MPI_HYDRA_IFACE"] = Default(gloo.value, reason, declared=gloo.declared)
    return found


def rank_defaults(launch: Launch, node: int) -> Defaults:
    found = _apart(launch, node)
    is_apptainer = launch.run.container and engine_of(launch, node).runtime in APPTAINERS
    if is_apptainer and launch.placement.allocation.rank_starter.takes(launch):
        reason = "PMIx's other stores are in the scheduler's folder, which the container lacks"
        found["PMIX_MCA_gds"] = Default("hash", reason)
    return found


def _apart(launch: Launch, node: int) -> Defaults:
    """Open MPI names its files by the machine, so nodes that are one machine would share them."""
    contexts = launch.placement.nodes
    machines = {one.address or one.host.target for one in contexts}
    if len(machines) == len(contexts) and not launch.placement.shares_machine:
        return {}
    names = ("btl_vader_backing_directory", "btl_sm_backing_directory", "osc_sm_backing_directory")
    reason = "these nodes are one machine, and would share Open MPI's files"
    own = Default(launch.placement.pipes(node), reason, declared=True)
    return {f"OMPI_MCA_{name}": own for name in names}


def remote_shell(launch: Launch) -> str:
    """Stands in for ssh: asks the controller to have the command run on that node."""
    cases = [
        f"{_alias(index)}|{quote(context.address or context.host.target)}) node={index};;"
        for index, context in enumerate(launch.placement.nodes)
        if index
    ]
    return "\n".join(
        [
            f"#!{SHELL}",
            'while [ "${1#-}" != "$1" ]; do shift; done',
            "case $1 in",
            *cases,
            '*) echo "muster: $1 is not one of the other hosts of this run" >&2; exit 1;;',
            "esac",
            "shift",
            """printf 'order %s %s\\n' "$node" "$*" 1<>"${0%/*}/control\"""",
            # MPICH takes an early end for a failure. A line comes for each daemon that has ended.
            '[ -z "${MUSTER_RSH_STAYS-}" ] || read -r _ <"${0%/*}/order"\n',
        ]
    )


def _alias(node: int) -> str:
    """Made-up names keep the order, whatever the real ones resolve to on the first node."""
    return f"muster-node-{node}" if node else "localhost"


def _hydra_hosts(launch: Launch) -> str:
    """Real addresses, since MPICH's ranks give them to one another."""
    return quote(
        ",".join(context.address or context.host.target for context in launch.placement.nodes)
    )


def _interfaces(launch: Launch) -> str:
    """mpirun hands its own settings to every node, where the interface may have another name."""
    lines = []
    for name in variables.OPEN_MPI:
        found = (context.defaults.get(name) for context in launch.placement.nodes)
        values = [default.value if default else None for default in found]
        if values[0] and len(set(values)) > 1:
            joined = ",".join(dict.fromkeys(filter(None, values)))
            lines.append(f'[ "${{{name}-}}" != {quote(values[0])} ] || {name}={quote(joined)}')
    return "; ".join(lines) or ":"
