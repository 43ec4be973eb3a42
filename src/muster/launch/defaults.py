"""The shell text that gives a job Muster's defaults, where nobody else has chosen.

Only the job's own shell, after `setup` and inside the container, sees all that the user, the site,
the modules and the image have chosen. The text needs nothing but a POSIX shell.

To add a default, put a `Default` into `NodeContext.defaults`, or pass it to `Launch.rank`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from muster.core.defaults import Default, Defaults, switched_on
from muster.core.environment import Environment
from muster.core.job import Process
from muster.core.shell import quote
from muster.launch import mpi_lists

_BEGIN, _END = "{ : the defaults", "} 2>/dev/null"  # or a `set -x` in `setup` would fill the log
# A variable beats a library's own file, so the names in those files count as chosen.
_FUNCTIONS = """\
muster_chosen=' '
muster_read() { for muster_file; do
  [ -f "$muster_file" ] && [ -r "$muster_file" ] || continue
  while IFS='= \t' read -r muster_name muster_next muster_rest || [ -n "$muster_name" ]; do
    case $muster_name in -x|-mca|--mca) muster_name=$muster_next;; esac
    muster_chosen="$muster_chosen$muster_name OMPI_MCA_$muster_name "; muster_name=
  done <"$muster_file"
done; }
muster_free() { for muster_name; do
  case $muster_chosen in *" $muster_name "*) return 1;; esac
  eval "[ -z \\"\\${$muster_name+set}\\" ]" || return 1
done; }"""
_COLLECTIVES = 'muster_read /etc/{0}.conf "${{NCCL_CONF_FILE:-${{HOME-}}/.{0}.conf}}"'
_UCX = """\
muster_read /etc/ucx/ucx.conf "${HOME-}/ucx.conf" "${UCX_CONFIG_DIR-}/ucx.conf" ucx.conf
! muster_tool=$(command -v ucx_info) || muster_read "${muster_tool%/*}/../etc/ucx/ucx.conf\""""
# Its folder is compiled in. A distribution's is known, which saves starting a program.
_OPEN_MPI = """\
muster_tool=$(command -v ompi_info) || true
case $muster_tool in ''|/usr/bin/*|/bin/*) muster_etc=/etc/openmpi;;
*) muster_etc=$("$muster_tool" --path sysconfdir --parsable </dev/null) || true;; esac
muster_tool=$(command -v mpirun) || true
for muster_etc in "${muster_etc#path:sysconfdir:}" "${muster_tool%/*}/../etc" \\
  "${OPAL_PREFIX-}/etc" "${OPAL_SYSCONFDIR-}"; do
  muster_read "$muster_etc/openmpi-mca-params.conf" "$muster_etc/openmpi-mca-params-override.conf"
done
muster_read "${HOME-}/.openmpi/mca-params.conf"
muster_etc=${OMPI_MCA_mca_base_param_files-},${OMPI_MCA_mca_param_files-}
muster_etc=$muster_etc,${OMPI_MCA_mca_base_envar_file_prefix-},
while [ -n "$muster_etc" ]; do
  muster_read "${muster_etc%%[,:]*}"; muster_etc=${muster_etc#*[,:]}
done"""


def still_open(
    defaults: Mapping[str, Default], layers: Sequence[Environment], command: str
) -> Defaults:
    """Less those that the files settle in plain sight. The shell decides on the others."""
    actions = {c.name: c.action for layer in layers for c in layer.env if not c.secret}

    def clashes(rival: str) -> bool:
        # The command comes after the decision, and may give it as a flag of mpirun's.
        named = re.search(rf"\b{rival}=|mca\s+{rival.removeprefix('OMPI_MCA_')}\s", command)
        return bool(named) or actions.get(rival, "unset") != "unset"

    return {
        name: default
        for name, default in switched_on(defaults, layers).items()
        if name not in actions and not any(map(clashes, default.unless))
    }


def around(
    steps: Sequence[str],
    defaults: Mapping[str, Default],
    vendor: str,
    scripted: bool,
    command: str = "",
) -> list[str]:
    """`steps` build the job's environment. `scripted` says that they hold the user's own text.
    `command` is what will run afterwards."""
    if not defaults:
        return list(steps)
    declared = [name for name, default in defaults.items() if default.declared]
    before = [f"unset {' '.join(declared)}"] if declared else []
    after = [_BEGIN, _FUNCTIONS, *_read_files(defaults, vendor)]
    if any(map(mpi_lists.is_list, defaults)):
        after += mpi_lists.look_into_scripts(command)
    if scripted:
        # An `unset` is a choice too. It shows, since it takes away this mark without a value.
        before.append(f"export {' '.join(defaults)}")
        after.append('muster_marked="$(export -p)\n"')
    # One that gives way to another variable must not take Muster's own for somebody's choice.
    for name, default in sorted(defaults.items(), key=lambda item: not item[1].unless):
        tests = [f'[ -z "${{{name}+set}}" ]'] if default.declared else []
        tests.append(" ".join(["muster_free", *[name] * (not default.declared), *default.unless]))
        tests += [f"[ -e {quote(default.needs)} ]"] if default.needs else []
        line = f"if {' && '.join(tests)}; then export {name}={quote(default.value)}; fi"
        after.append(f'case $muster_marked in *" {name}\n"*) {line};; esac' if scripted else line)
    return [*before, *steps, *after, _END]


def noted(process: Process, defaults: Mapping[str, Default]) -> Process:
    """With the values and the reasons that --dry-run shows."""
    values = {name: default.value for name, default in defaults.items()}
    return replace(process, defaults=values, reasons={n: defaults[n].reason for n in defaults})


def abridged(prelude: str) -> str:
    """For people, who are shown the defaults as a list."""
    block = f"(?ms)^{re.escape(_BEGIN)}$.*?^{re.escape(_END)}$"
    return re.sub(block, "# here the defaults are set, where nothing else has chosen", prelude)


def _read_files(defaults: Mapping[str, Default], vendor: str) -> list[str]:
    libraries = {"amd": ["rccl"], "nvidia": ["nccl"]}.get(vendor, ["nccl", "rccl"])
    readers = {
        # NCCL puts all of its file into the environment, where its plugins read theirs.
        ("NCCL_", "RCCL_", "FI_", "HSA_", "UCX_"): "\n".join(map(_COLLECTIVES.format, libraries)),
        ("UCX_",): _UCX,
        ("OMPI_MCA_",): _OPEN_MPI,
    }
    return [text for kind, text in readers.items() if any(n.startswith(kind) for n in defaults)]
