"""Putting a node's part of a job inside its one container.

The container runs a shell that reads from the agent. That shell starts the launcher or the ranks,
passes on signals, and ends everything when its input ends, however the agent went.
"""

from __future__ import annotations

import dataclasses
from posixpath import dirname

from muster.core.container import APPTAINERS, PODMANS
from muster.core.job import NodeJob
from muster.core.shell import quote
from muster.launch.containers import flags
from muster.launch.processes import PRELUDE, Launch
from muster.launch.shim import SHELL, process_script, rank_script

NO_HOST_PYTHON = "unset PYTHONPATH PYTHONHOME PYTHONUSERBASE VIRTUAL_ENV CONDA_PREFIX"
# As the first process of its namespace the shell cannot be killed, but there "all" is only ours.
_END_OWN = "[ $$ != 1 ] || kill -KILL -1; kill -KILL $$"
# In a container that others use too, ours are those below this shell or with the agent's mark.
_END_JOINED = """\
rm -f "$muster_pipes/shim"; kill -STOP $$; read -r me _ </proc/self/stat; ours=" "; more=yes
while [ -n "$more" ]; do more=
  for entry in /proc/[0-9]*; do pid=${entry#/proc/}; found=
    case " $$ $me$ours" in *" $pid "*) continue;; esac
    read -r stat <"$entry/stat" || continue; set -- ${stat##*) }
    case " $$$ours" in *" $2 "*) found=yes;; esac
    while IFS= read -r line || [ -n "$line" ]; do
      case $line in *"MUSTER_OWNER=$MUSTER_OWNER"*) found=yes;; esac; line=
    done <"$entry/environ"
    [ -z "$found" ] || { kill -STOP "$pid"; ours="$ours$pid "; more=yes; }
  done
done 2>/dev/null
kill -KILL $ours 2>/dev/null; kill -CONT $$"""


def enclose(launch: Launch, node: int, node_job: NodeJob, by_cluster: bool) -> NodeJob:
    """`node_job` as it would run under a shim on the node itself, moved into the container.
    `by_cluster` says that the cluster's RankStarter starts it."""
    runtime, pipes = flags.engine_of(launch, node).runtime, launch.placement.pipes(node)
    files = dict(node_job.files)
    if by_cluster and launch.run.launcher == "mpi":
        for process in node_job.processes:
            script = _exports(launch, node) + files[f"{pipes}/rank-{process.rank}"]
            if runtime in APPTAINERS:
                # The MPI's variables and descriptors must get in, so each rank enters by itself.
                inside = f"{pipes}/inside-{process.rank}"
                files[inside] = _exports(launch, node) + process_script(
                    process, starts_anywhere(launch, node)
                )
                enter = f"exec {flags.apptainer_command(launch, node)} {SHELL} {inside}"
                entering = launch.outside(node, enter, last=[NO_HOST_PYTHON])
                script = rank_script(dataclasses.replace(entering, rank=process.rank))
                node_job = dataclasses.replace(node_job, inner=node_job.inner or entering)
            files[f"{pipes}/rank-{process.rank}"] = script
        return dataclasses.replace(node_job, files=files)

    # A pipeline runs them side by side; with `&` they would ignore SIGINT.
    work = " | ".join(f"{SHELL} {pipes}/shim {p.rank}" for p in node_job.processes) + " || true"
    if node_job.launcher:
        files[f"{pipes}/launch"] = process_script(node_job.launcher, starts_anywhere(launch, node))
        work = f"{SHELL} {pipes}/launch"
        node_job = dataclasses.replace(node_job, inner=node_job.launcher)
    if by_cluster:
        files[f"{pipes}/enter"] = f"{_exports(launch, node)}{work}\n"
        return dataclasses.replace(node_job, files=files, launcher=None)

    command, cleanup, arrival = f"exec {flags.start_command(launch, node)}", "", ""
    joined = bool(flags.container_of(launch).name)
    if joined:
        command = f"{_bridges(launch, node, node_job)}\n{command}"
        arrival, cleanup = _arrival(launch, node, files), _departure(launch, node)
    elif runtime not in APPTAINERS:
        timeout = " --time=0" if runtime in PODMANS else ""
        cleanup = f"{runtime} rm --force{timeout} {flags.container_name(launch, node)}"
    script = f"""\
{{
muster_pipes={pipes}
{flags.raise_file_limit(launch, node)}
{arrival}{_exports(launch, node)}exec 8<>{pipes}/control 9<&0 </dev/null
{{ while IFS= read -r line; do eval "$line"; done <&9
{_END_JOINED if joined else _END_OWN}
}} &
exec 9<&-
{work}
echo "finished $?" >&8
wait
exit 0
}}"""
    launcher = launch.outside(node, command)
    if cleanup:  # with the prelude, which may be what puts the runtime on the PATH
        words = [*launcher.argv[:-1], f"{launcher.env[PRELUDE]}\n{cleanup}"]
        cleanup = " ".join(map(quote, words))
    launcher = dataclasses.replace(launcher, input=script)
    return dataclasses.replace(node_job, files=files, launcher=launcher, cleanup=cleanup)


def starts_anywhere(launch: Launch, node: int) -> bool:
    """Where the job's folder cannot be mounted, the container may lack it; then its own serves."""
    container = launch.run.container
    if not container or container.workdir:
        return False
    return bool(container.name) or not flags.engine_of(launch, node).has_workdir


def _exports(launch: Launch, node: int) -> str:
    lines = [f"export {k}={quote(v)}\n" for k, v in flags.variables(launch, node).items()]
    return "".join([*lines, 'export PATH="$PATH:$PYTHONUSERBASE/bin"\n']) if lines else ""


def _bridges(launch: Launch, node: int, node_job: NodeJob) -> str:
    """A container that is up can take no mount. It gets FIFOs of its own, joined to the agent's."""
    pipes, context = launch.placement.pipes(node), launch.placement.nodes[node]
    outputs = [f"out-{process.rank}" for process in node_job.processes]
    plain = flags.exec_command(launch, node, "-e", "MUSTER_OWNER")
    fed = flags.exec_command(launch, node, "-i", "-e", "MUSTER_OWNER")
    make = f"umask 077; mkdir -p {pipes}; cd {pipes}; mkfifo control order {' '.join(outputs)}"
    make += '; echo "$0" >id; cat >workloads.zip'
    mark, token = _mark(launch, node, "id"), launch.placement.token
    lines = [
        f"muster_id=$(cat {mark} 2>/dev/null) || true",
        f'[ -n "$muster_id" ] || {{ muster_id={token}; echo {token} >{mark}; }}',
        f"{fed} {SHELL} -ec '{make}' \"$muster_id\" <{quote(context.workloads)}",
    ]
    lines += [f"{plain} cat {pipes}/{name} >{pipes}/{name} &" for name in outputs]
    lines.append(f"{plain} {SHELL} -c 'exec cat 0<>{pipes}/control' 1<>{pipes}/control &")
    if launch.run.launcher == "mpi":
        lines.append(f"{fed} {SHELL} -c 'exec cat 1<>{pipes}/order' <{pipes}/order &")
    return "\n".join(lines)


def _arrival(launch: Launch, node: int, files: dict[str, str]) -> str:
    """Writes the scripts there. A run folder that it does not share is made there too."""
    pipes, context = launch.placement.pipes(node), launch.placement.nodes[node]
    ours = {path: text for path, text in files.items() if path.startswith(pipes)}
    lines = [f"printf %s {quote(text)} >{path}" for path, text in ours.items()]
    if f"{pipes}/rsh" in ours:
        lines.append(f"chmod +x {pipes}/rsh")
    folder, copy = quote(context.run_dir), _mark(launch, node, "copy-of")
    # A run that starts afresh may have its old path, where the container still has checkpoints.
    lines.append(f"""\
if [ ! -e {_mark(launch, node, "id")} ]; then
  read -r muster_id <{pipes}/id; muster_old=$(cat {copy} 2>/dev/null)
  [ "${{muster_old:-$muster_id}}" = "$muster_id" ] || [ ! -e {folder} ] ||
    mv {folder} {folder}"-$muster_old" || exit 1
  mkdir -p {folder} && echo "$muster_id" >{copy} && : >{pipes}/unshared
fi""")
    return "\n".join(lines) + "\n"


def _mark(launch: Launch, node: int, name: str) -> str:
    """A file beside the run's folder. The node's `id` is new whenever the folder is, and a
    container that sees it shares the folder."""
    return quote(f"{dirname(launch.placement.nodes[node].run_dir)}/.muster-{name}")


def _departure(launch: Launch, node: int) -> str:
    """Brings out a run folder that was not shared, and removes our files."""
    pipes, context = launch.placement.pipes(node), launch.placement.nodes[node]
    runtime, name = flags.engine_of(launch, node).runtime, flags.container_of(launch).name
    tidy = f"ls {pipes}; rm -rf {pipes}; rmdir {launch.placement.private}"
    return (
        f"case $({flags.exec_command(launch, node)} {SHELL} -c '{tidy}') in *unshared*) "
        f"{runtime} cp {quote(f'{name}:{context.run_dir}/.')} {quote(context.run_dir)};; esac"
    )
