"""A Compose project on each node."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster.agent.runtime import files as agent_files
from muster.agent.runtime import ledger
from muster.agent.transfer.tree import places as tree_places
from muster.core.container import ENGINES
from muster.core.environment import Environment
from muster.core.errors import HostError, InputError
from muster.core.mask import Mask
from muster.fleet.node import Node
from muster.fleet.tasks import within
from muster.launch.prelude import host_prelude, prelude_on
from muster.transfer.files.listing import Listing, check_source
from muster.transfer.files.selection import Selection, looks_like_code
from muster.transfer.images.engine import Engine, find_engine
from muster.transfer.programs import after_prelude, follow

_TIMEOUT = 60.0
_PROGRAMS = {
    "docker": (["docker", "compose"], ["docker-compose"]),
    "podman": (["podman-compose"], ["podman", "compose"]),
}
_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_FALLBACK = "~/muster/compose"
_FOLDER_LABEL = "com.docker.compose.project.working_dir"
_FILES_LABEL = "com.docker.compose.project.config_files"
_SERVICE_LABEL = "com.docker.compose.service"


@dataclass(frozen=True)
class Project:
    folder: Path
    files: tuple[str, ...]  # relative to the folder

    def listing(self, everything: bool) -> Listing:
        """Compose needs its files of variables, which git usually ignores."""
        selection = Selection(self.folder, not everything and looks_like_code(self.folder))
        return Listing(self.folder, selection, [".", *self.files, *self._variable_files()])

    def may_use(self, variable: str) -> bool:
        """Files that these draw in are not read, and so may."""
        paths = (self.folder / name for name in (*self.files, *self._variable_files()))
        texts = (path.read_bytes() for path in paths if os.access(path, os.R_OK))
        words = (variable.encode(), b"include", b"extends", b"env_file")
        return any(word in text for text in texts for word in words)

    def _variable_files(self) -> list[str]:
        patterns = (".env", ".env.*", "*.env")
        return [p.name for one in patterns for p in self.folder.glob(one) if p.is_file()]


def find_project(named: Sequence[Path]) -> Project:
    """The first file's folder is the project's. Raises InputError."""
    paths = [Path(os.path.abspath(path)) for path in named or [Path()]]
    if paths[0].is_dir():
        first = next((paths[0] / name for name in _FILES if (paths[0] / name).is_file()), None)
        if not first:
            raise InputError(f"{paths[0]} has no compose.yaml. Name the file with -f.")
        overrides = (first.with_suffix(f".override.{ending}") for ending in ("yaml", "yml"))
        paths[:1] = [first, *[path for path in overrides if path.is_file()][:1]]
    folder = paths[0].parent
    for path in paths:
        if not path.is_file():
            raise InputError(f"the Compose file {path} does not exist. Check the path.")
        if not path.is_relative_to(folder):
            raise InputError(f"{path} is outside the project's folder {folder}. Move it there.")
        check_source(path)
    return Project(folder, tuple(str(path.relative_to(folder)) for path in paths))


async def find_compose(
    node: Node, runtimes: Sequence[str] = ENGINES, prelude: str = ""
) -> list[str]:
    """The words that start Compose on the node, or none."""
    for words in (words for runtime in runtimes for words in _PROGRAMS[runtime]):
        ran = await node.run(after_prelude(node, prelude, [*words, "version"]), _TIMEOUT)
        if ran.status == 0:
            return words
    return []


@dataclass(frozen=True)
class Service:
    """One container of the project."""

    name: str
    service: str
    state: str
    exit: int
    image: str

    @property
    def state_text(self) -> str:
        return f"{self.state} ({self.exit})" if self.state == "exited" else self.state


@dataclass(frozen=True)
class Composer:
    """The project on one node. Its methods raise HostError."""

    engine: Engine
    program: list[str]
    project: Project
    folder: str  # the project's, on the node
    layer: Environment = field(default_factory=Environment)
    has_folder: bool = False  # before anything is copied

    async def run(
        self,
        words: Sequence[str],
        variables: Mapping[str, str],
        secrets: Mapping[str, str],
        on_line: Callable[[str], None],
    ) -> str:
        """Returns the end of its output."""
        node = self.engine.node
        prelude, env = prelude_on(node.host, self.layer, None, secrets)
        files = [word for file in self.project.files for word in ("-f", f"{self.folder}/{file}")]
        argv = after_prelude(node, prelude, [*self.program, *files, *words])
        done = await follow(node, argv, on_line, env | {**variables}, self.folder, Mask(secrets))
        if self.engine.runtime == "podman":  # it has no daemon, so the containers are the agent's
            await node.call(ledger.let_go)
        if done.status:
            problem = f"failed in `{' '.join(self.program)} {words[0]}` (exit status {done.status})"
            raise HostError(node.name, problem, done.excerpt, "environment")
        return done.excerpt

    async def services(self) -> list[Service]:
        """Asked of the engine, since each Compose prints them in a way of its own."""
        ask = self.engine.ask
        ids = (await ask("ps", "-aq", "--filter", f"label={_FOLDER_LABEL}={self.folder}")).split()
        found = json.loads(await ask("container", "inspect", *ids)) if ids else []
        services = (
            Service(
                name=facts["Name"].lstrip("/"),
                service=facts["Config"]["Labels"].get(_SERVICE_LABEL, ""),
                state=facts["State"]["Status"],
                exit=facts["State"]["ExitCode"],
                image=facts["Config"]["Image"],
            )
            for facts in found
            if self._is_ours(facts["Config"]["Labels"].get(_FILES_LABEL, ""))
        )
        return sorted(services, key=lambda service: service.name)

    def _is_ours(self, files: str) -> bool:
        """A folder may have several projects."""
        names = {os.path.basename(file) for file in files.split(",")}
        return not files or os.path.basename(self.project.files[0]) in names


async def find_composer(
    node: Node, project: Project, dest: str | None, layer: Environment
) -> Composer:
    """Without `dest`, the folder has the path that it has here, where the node allows that."""
    prelude = host_prelude([layer])
    engine = await find_engine(node, prelude)
    if not (program := await find_compose(node, [engine.runtime], prelude)):
        names = " nor ".join(f"`{' '.join(words)}`" for words in _PROGRAMS[engine.runtime])
        advice = "Install it with `muster setup compose`." if engine.runtime == "docker" else ""
        raise HostError(node.name, f"has no Compose: neither {names} runs", advice, "environment")
    choices = [dest] if dest else [str(project.folder), f"{_FALLBACK}/{project.folder.name}"]
    folder = await within(node, node.call(tree_places.choose, paths=choices), _TIMEOUT)
    there = await within(node, node.call(agent_files.can_enter, path=folder), _TIMEOUT)
    return Composer(engine, program, project, folder, layer, there)
