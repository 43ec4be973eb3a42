"""What the benches share: text for an experiment's keys, and the file that is kept of them."""

from __future__ import annotations

import io
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from muster.api import experiments
from muster.app.result import Result
from muster.config.mapping import ORIGIN, UnwrittenFile
from muster.core.errors import InputError
from muster.core.files import write_text
from muster.core.nodes import JOB_PYTHON
from muster.core.observer import Observer
from muster.core.secrets import credentials_in, is_secret

_HEADING = "# `muster bench` writes this file afresh each time. A copy runs with `muster run`.\n"


class Bench:
    """The ranks work in the run folder, so paths in `keys` must be absolute. A measurement is never
    reused. The other `flags` are those of `muster run`."""

    def __init__(
        self,
        name: str,
        keys: Mapping[str, Any],
        *,
        nodes: int | None,
        ranks_per_node: int | None,
        repeat: int | None,
        env: Sequence[str],
        out: Path | None,
        **flags: Any,
    ) -> None:
        name = f"bench-{name}"
        given = {"nodes": nodes, "ranks_per_node": ranks_per_node, "repeat": repeat}
        self._keys = {"name": name, "workdir": "{{ run_dir }}", "reuse": False, **keys}
        self._keys |= {key: value for key, value in given.items() if value}
        settings = list(flags.pop("set"))
        for variable, value in variables(env, "--env").items():
            if is_secret(variable, value) or any(credentials_in(value)):  # kept out of the file
                settings.insert(0, f".env.{variable}={value}")
            else:
                self._keys["env"] = {**self._keys.get("env", {}), variable: value}
        self._file = (out or Path("results", name)).expanduser() / f"{name}.yaml"
        self._flags: dict[str, Any] = flags | {"out": self._file.parent, "set": settings}

    def dry_run(self, observer: Observer | None) -> experiments.DryRun:
        keys = UnwrittenFile(self._keys, self._file)
        try:
            return experiments.dry_run(keys, observer=observer, **self._flags)
        except InputError as error:
            if not error.where.startswith(ORIGIN):
                raise
            # The user wrote flags, and has never seen these keys.
            raise InputError(str(error).removeprefix(f"{error.where}: ")) from None

    def run(self, observer: Observer) -> Result:
        """From a file in the results folder, which the user can copy and the report names."""
        self.dry_run(None)  # first, so that bad input leaves nothing behind
        _keep(self._file, _as_yaml(self._keys))
        return experiments.run(self._file, observer=observer, **self._flags)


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


def _as_yaml(tree: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="rt", pure=True), io.StringIO()
    yaml.width = sys.maxsize
    yaml.dump(tree, text)
    return _HEADING + text.getvalue()


def _keep(file: Path, text: str) -> None:
    try:
        if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
            raise InputError(f"{file} was not written by Muster. Choose another --out.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, text)
    except OSError as error:
        message = f"cannot keep results in {file.parent}: {error.strerror}. Choose another --out."
        raise InputError(message) from None
