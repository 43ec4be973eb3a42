"""Where a job can safely get Open MPI's list of interfaces.

A script that sets any other variable just replaces Muster's value. But its list to exclude stands
beside Muster's list to include, and Open MPI then refuses both. No kind of parameter file avoids
that. So the default goes only where Muster can see all that comes between it and the MPI program.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from muster.core.defaults import Default, Defaults
from muster.core.manifest import Run
from muster.core.shell import quote_path
from muster.network.variables import OPEN_MPI

_STARTS_MPI = re.compile(r"\b(mpirun|mpiexec|orterun|srun|horovodrun)\b")
_PATH = r"""(?<![^\s;&|(])["']?([^\s;&|()<>="'-][^\s;&|()<>="']*)"""
_COMMAND = r"(?:^|[;&|(\n])\s*(?:exec\s+)?"
_SHELL_SCRIPTS = (
    re.compile(rf"{_PATH}(?<=\.sh)(?![\w.])"),
    re.compile(rf"(?:\b(?<!\.)(?:bash|sh|source)|{_COMMAND}\.)[ \t]+(?:-[euxvl]+[ \t]+)*{_PATH}"),
)
_PROGRAMS = re.compile(rf"{_PATH}(?<=\.py)(?![\w.])"), re.compile(rf"{_COMMAND}(?=\S*/){_PATH}")
_READ = """\
for muster_file in {files}; do
  [ -f "$muster_file" ] && [ -r "$muster_file" ] || continue
  while read -r muster_rest || [ -n "$muster_rest" ]; do
    case $muster_rest in '#'*) ;; ?ELF*) break;;
    *_tcp_if_exclude*) muster_chosen="${{muster_chosen}}OMPI_MCA_btl_tcp_if_exclude ";;
    *_tcp_if_include[=\\ ]*|*.sh|*.sh[!a-z_]*|'. '*|'source '*|*'; source '*|*'&& source '*)
      {unsure};;
    esac; muster_rest=
  done <"$muster_file"
done"""
# A list that follows from `network.interface` does not give way to this.
_UNSURE = f'muster_chosen="${{muster_chosen}}{" ".join(OPEN_MPI)} "'


def is_list(name: str) -> bool:
    return name.startswith("OMPI_MCA_") and name.endswith(("_if_include", "_if_exclude"))


def for_run(defaults: Mapping[str, Default], run: Run) -> Defaults:
    """A script that calls mpirun by itself gets a list only if the user has named the interface."""
    starts_mpi = run.launcher == "mpi" or _STARTS_MPI.search(run.command)
    return {n: one for n, one in defaults.items() if starts_mpi or one.declared or not is_list(n)}


def look_into_scripts(command: str) -> list[str]:
    """Shell text for `launch.defaults`. A script counts as having chosen if it names a list, if it
    leads to another script, or if it cannot be read from here."""
    scripts, programs = (
        [quote_path(path) for pattern in patterns for path in pattern.findall(command)]
        for patterns in (_SHELL_SCRIPTS, _PROGRAMS)
    )
    lines = [f"[ -f {script} ] || {_UNSURE}" for script in dict.fromkeys(scripts)]
    files = " ".join(dict.fromkeys(scripts + programs))
    return [*lines, _READ.format(files=files, unsure=_UNSURE)] if files else []
