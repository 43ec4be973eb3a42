"""The container that a run's processes live in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Runtime = Literal["docker", "podman", "apptainer", "singularity", "pyxis"]
ENGINES: tuple[Runtime, ...] = ("docker", "podman")  # they keep images, and know them by id
APPTAINERS: tuple[Runtime, ...] = ("apptainer", "singularity")
IMAGE_FILES = (".sif", ".simg", ".sqsh", ".squashfs")


@dataclass(frozen=True)
class Mount:
    source: str = ""  # on the node; may begin with `~`
    target: str = ""
    read_only: bool = False


@dataclass(frozen=True)
class Container:
    """Either `image` is started for the job, or the job joins `name`, which is already up."""

    image: str = ""  # a tag, a URI, or a file's path on the nodes, which may begin with `~`
    name: str = ""
    runtime: Runtime | None = None  # detected on each node when None
    mounts: tuple[Mount, ...] = ()
    user: str = ""
    workdir: str = ""
    options: tuple[str, ...] = ()  # more arguments for the runtime, a word each

    @property
    def is_file(self) -> bool:
        return self.image.startswith(("/", "~"))

    @property
    def candidates(self) -> tuple[Runtime, ...]:
        """The runtimes that could serve, the preferred first."""
        if self.runtime:
            return (self.runtime,)
        if self.name:
            return ENGINES
        if self.image.endswith((".sqsh", ".squashfs")) or "#" in self.image:
            return ("pyxis",)
        if self.is_file or "://" in self.image:
            return APPTAINERS
        return (*ENGINES, "pyxis", *APPTAINERS)
