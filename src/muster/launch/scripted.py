"""torchrun and DeepSpeed: the launchers for which `run` is a script and its arguments."""

from __future__ import annotations

import re

from muster.core.shell import quote
from muster.launch.processes import Launch

_PYTHON = '"$MUSTER_PYTHON" -u'
_FLAG = re.compile(r"(-m|--module|--no[-_]python|--no_local_rank|-u|python3?)(\s|\\\n)+")
_COMMENTS = re.compile(r"(\s|#.*)*")


def launcher_command(launch: Launch, node: int) -> str:
    run, pipes = launch.run, launch.placement.pipes(node)
    meeting = f'--node_rank={node} --master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT"'
    if run.launcher == "torchrun":
        # Static, since the c10d rendezvous would hand out the node ranks by itself.
        shape = f"--nnodes={run.nodes} --nproc_per_node={run.ranks_per_node}"
        flags = f"--rdzv_backend=static --rdzv_id={quote(run.id)} --max_restarts=0 {shape}"
    else:
        flags = f"--hostfile={pipes}/slots --no_ssh --no_local_rank"
    return f"{run.launcher} {flags} {meeting} {pipes}/shim.py"


def deepspeed_hostfile(launch: Launch) -> str:
    """By the hosts' names, which unlike their addresses never repeat."""
    names = (re.sub(r"\s", "_", context.host.name) for context in launch.placement.nodes)
    return "".join(f"{name} slots={launch.run.ranks_per_node}\n" for name in names)


def rank_command(launch: Launch) -> str:
    """`run` as the launcher would start it, but in a shell, so that pipes and variables work."""
    run, flags = launch.run, set()
    rest = _COMMENTS.sub("", run.command, count=1)
    while flag := _FLAG.match(rest):
        if "--no-python" in flags and flag[1].startswith("python"):
            break  # it is the program
        flags.add(flag[1].replace("_python", "-python"))
        rest = rest[flag.end() :]
    start = f"{_PYTHON} -m " if flags & {"-m", "--module"} else f"{_PYTHON} "
    if "--no-python" in flags:
        start = ""
    plain = "--no_local_rank" in flags or run.uses_workloads or rest.startswith("-")
    if run.launcher == "torchrun" or plain:
        return start + rest
    body = f'muster_file=$1; shift; {start}"$muster_file" --local_rank="$LOCAL_RANK" "$@"'
    return f"muster_script() {{ {body}; }}\nmuster_script {rest}"
