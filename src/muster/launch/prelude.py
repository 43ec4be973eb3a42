"""The shell text that builds a job's environment before its command runs.

It runs in each process's own shell, so that a `ulimit`, a shell function or a use of $LOCAL_RANK
in `setup` does what it says.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from muster.core.environment import EnvChange, Environment
from muster.core.job import Process
from muster.core.shell import quote, quote_path

FAILED = "muster: could not build the environment at"
SECRET_PREFIX = "MUSTER_SECRET_"

_MODULE_SCRIPTS = (
    '"${MODULESHOME:-/usr/share/modules}/init/bash" /etc/profile.d/*lmod.sh '
    "/etc/profile.d/modules.sh /usr/share/lmod/lmod/init/bash"
)


def build_prelude(layers: Sequence[Environment], active: Environment | None) -> list[str]:
    """`active` is the controller's own Python environment; a declared one takes its place."""
    lines = []
    if active and not any(layer.conda or layer.venv for layer in layers):
        folder = quote_path(active.venv or active.conda)
        lines += [f"if [ -x {folder}/bin/python ]; then", *_indented(_activation(active)), "fi"]
    for layer in layers:
        for key, step in _steps(layer):
            if key != "env":
                lines.append("muster_step=" + quote(f"{layer.origins.get(key, '')} ({key})"))
            lines += step
    if any(line.startswith("muster_step=") for line in lines):
        # Also after an `exit 0`, which would otherwise pass for a job that ended well.
        trap = f"""trap 'echo "{FAILED} $muster_step" >&2; exit 1' EXIT"""
        lines = [trap, *lines, "trap - EXIT"]
    return lines


def secret_carriers(layers: Sequence[Environment]) -> dict[str, str]:
    """The variables that bring the secrets to the prelude, and the key of each."""
    changes = (change for layer in layers for change in layer.env if change.secret)
    return {SECRET_PREFIX + change.value: change.value for change in changes}


def with_secrets(process: Process, secrets: Mapping[str, str]) -> Process:
    """The process as its node gets it, with the values in place."""
    values = {name: secrets[key] for name, key in process.secrets.items() if key in secrets}
    if process.input is None:
        return dataclasses.replace(process, env=process.env | values)
    lines = [f"export {name}={quote(value)}\n" for name, value in values.items()]
    return dataclasses.replace(process, input="".join(lines) + process.input)


def export(change: EnvChange) -> str:
    name = change.name
    if change.action == "unset":
        return f"unset {name}"
    carrier = SECRET_PREFIX + change.value
    if change.secret:
        value = f'"${carrier}"'
    else:
        value = quote(change.value) if change.action == "set" else quote_path(change.value)
    if change.action == "prepend":
        value += f'"${{{name}:+:${name}}}"'
    elif change.action == "append":
        value = f'"${{{name}:+${name}:}}"{value}'
    line = f"export {name}={value}"
    return f'[ -z "${{{carrier}+set}}" ] || {line}; unset {carrier}' if change.secret else line


def _steps(layer: Environment) -> Iterator[tuple[str, list[str]]]:
    if layer.pre_setup:
        yield "pre_setup", _user_script(layer.pre_setup)
    if layer.modules:
        load = _leniently("module load " + " ".join(map(quote, layer.modules)))
        yield "modules", [*_find_module_command(), load]
    if layer.conda or layer.venv:
        yield "conda" if layer.conda else "venv", _declared_activation(layer)
    if layer.env:
        yield "env", [export(change) for change in layer.env]
    if layer.setup:
        yield "setup", _user_script(layer.setup)


def _user_script(script: str) -> list[str]:
    """In an eval of its own, so that an unclosed quote cannot swallow the steps after it."""
    return [*(_find_module_command() if "module" in script else []), f"eval {quote(script)}"]


def _find_module_command() -> list[str]:
    """`module` is a shell function, which a non-interactive shell lacks."""
    return [
        f"for muster_file in {_MODULE_SCRIPTS}; do",
        '  command -v module >/dev/null || [ ! -r "$muster_file" ] || . "$muster_file" || true',
        "done",
    ]


def _declared_activation(layer: Environment) -> list[str]:
    path = layer.venv or layer.conda
    if layer.conda and not path.startswith(("/", "~")):
        hook = 'muster_hook=$("${CONDA_EXE:-conda}" shell.posix hook)'
        return [hook, 'eval "$muster_hook"', _leniently(f"conda activate {quote(path)}")]
    complaint = quote(f"muster: there is no environment at {path} on this host")
    return [
        f"[ -d {quote_path(path)}/bin ] || {{ echo {complaint} >&2; exit 1; }}",
        *_activation(layer),
    ]


def _activation(layer: Environment) -> list[str]:
    """What the activate scripts do, without needing conda itself on the node."""
    variable, path = ("VIRTUAL_ENV", layer.venv) if layer.venv else ("CONDA_PREFIX", layer.conda)
    lines = [f"export {variable}={quote_path(path)}", f'export PATH="${variable}/bin:$PATH"']
    if layer.venv:
        return [*lines, "unset PYTHONHOME"]
    return [
        *lines,
        'for muster_file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do',
        '  [ ! -r "$muster_file" ] || . "$muster_file" || true',
        "done",
    ]


def _leniently(command: str) -> str:
    """For shell functions that were not written for `set -e`: only their own status counts."""
    return f"{command} || exit"


def _indented(lines: list[str]) -> list[str]:
    return ["  " + line for line in lines]
