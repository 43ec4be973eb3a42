"""Building an image once, on the controller's machine or on one node."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from muster.core.codec import digest
from muster.core.errors import HostError, InputError
from muster.core.mask import Mask
from muster.core.secrets import SURE_SUFFIX, credentials_in, is_secret
from muster.core.text import read_text
from muster.transfer.files.copy import copy_listing
from muster.transfer.files.diff import Options
from muster.transfer.files.listing import Listing, check_source, list_source
from muster.transfer.files.selection import Selection
from muster.transfer.images.engine import Engine
from muster.transfer.programs import follow
from muster.transfer.relay.payload import TransferContext

_CONTEXTS = "~/.cache/muster/builds"
_RECIPES = ("Dockerfile", "Containerfile", "dockerfile")
# The engines keep these out of an image's history, unless the Dockerfile declares them.
_PROXY = re.compile(r"(?i)(https?|ftp|all)_proxy")
_ARGUMENT = re.compile(r"--build-arg[=\0]([\w.-]+)(=?)([^\0]*)")


@dataclass(frozen=True)
class Build:
    folder: Path
    recipe: Path
    tag: str
    flags: tuple[str, ...]
    env: dict[str, str]  # secrets, which stay out of argv, which every user of a host can read


def plan_build(
    folder: Path,
    recipe: Path | None,
    tag: str,
    arguments: Sequence[str],
    secrets: Sequence[str],
    flags: Sequence[str],
) -> Build:
    """Each of `arguments` is NAME=VALUE, or the NAME of a variable here, as each of `secrets` is.
    Raises InputError."""
    check_source(folder)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the folder, and this file with -f.")
    if "@" in tag:
        raise InputError(f"a built image cannot be named by a digest, as {tag} is.")
    recipe = recipe or next((folder / n for n in _RECIPES if (folder / n).is_file()), None)
    if not recipe:
        raise InputError(f"{folder} has no Dockerfile or Containerfile. Name one with -f.")
    if not recipe.is_file():
        raise InputError(f"the file {recipe} does not exist. Check the path.")
    words, env, text = list(flags), {}, read_text(recipe, "Dockerfile")
    for name in secrets:
        if "=" in name:
            raise InputError("--secret takes the name of a variable here. Export it, and name it.")
        if name not in os.environ:
            raise InputError(f"--secret {name} has no value, since ${name} is not set here.")
        env[name] = os.environ[name]
        words += ["--secret", f"id={name},env={name}"]
    for argument in arguments:
        name, given, value = argument.partition("=")
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f'--build-arg "{argument}" has no name. Write NAME=VALUE.')
        if not given and name not in os.environ:
            raise InputError(f"--build-arg {name} has no value, and ${name} is not set here.")
        value = value if given else os.environ[name]
        if _is_secret(name, value):
            env[name] = value
        words += ["--build-arg", name if name in env else f"{name}={value}"]
    refuse_secret_arguments(words, os.environ | env, text)
    return Build(folder, recipe, tag, tuple(words), env)


def refuse_secret_arguments(words: Sequence[str], env: Mapping[str, str], recipe: str = "") -> None:
    """Raises InputError if a `--build-arg` among `words` gives or names a secret."""
    for name, given, value in _ARGUMENT.findall("\0".join(words)):
        declared = re.search(rf"(?im)^\s*ARG\s.*\b{name}\b", recipe)
        kept = declared or not _PROXY.fullmatch(name)
        if kept and _is_secret(name, value if given else env.get(name, "")):
            raise InputError(
                f"--build-arg {name} is a secret, and would stay in the image's history. Export "
                f"it, give `--secret {name}` (or `secrets` in a Compose file), and in place of ARG "
                f"write `RUN --mount=type=secret,id={name} {name}=$(cat /run/secrets/{name}) "
                "COMMAND`. If it is no secret, give it another name."
            )


def _is_secret(name: str, value: str) -> bool:
    return is_secret(name, value) or any(credentials_in(value))


async def build_image(engine: Engine, build: Build, context: TransferContext) -> None:
    """Raises HostError, with the end of the output."""
    node, folder, recipe = engine.node, str(build.folder), str(build.recipe)
    if not node.host.local:
        folder, recipe = await _send_context(engine, build, context)
    context.note(f"Building {build.tag} on {node.name}.")
    argv = engine.argv("build", "-t", build.tag, "-f", recipe, *build.flags, folder)
    mask = Mask({name + SURE_SUFFIX: value for name, value in build.env.items()})
    done = await follow(node, argv, lambda line: context.note(f"  | {line}"), build.env, mask=mask)
    if done.status:
        problem = f"could not build {build.tag} (exit status {done.status})"
        if "unknown flag: --secret" in done.excerpt:
            problem += ": --secret needs Docker's buildx plugin there, or Podman"
        raise HostError(node.name, problem, done.excerpt, "environment")


async def _send_context(engine: Engine, build: Build, context: TransferContext) -> tuple[str, str]:
    """The copy stays, so that the next build sends only what has changed."""
    node = engine.node
    own = f"{node.facts.home}{_CONTEXTS[1:]}/{build.folder.name}-{digest(str(build.folder))[:6]}"
    folder, recipe = f"{own}/context", f"{own}/{build.recipe.name}"
    if within := build.recipe.is_relative_to(build.folder):
        recipe = f"{folder}/{build.recipe.relative_to(build.folder)}"
    kept = [".", *([str(build.recipe.relative_to(build.folder))] if within else [])]
    tree = Listing(build.folder, Selection(build.folder, False, _unused(build)), kept)
    copies = [(tree, folder)] + ([] if within else [(list_source(build.recipe), recipe)])
    for listing, dest in copies:
        outcomes = await copy_listing(
            [node], listing, dest, Options(prune=not listing.file), context
        )
        if isinstance(error := outcomes[node.name], HostError):
            raise error
    return folder, recipe


def _unused(build: Build) -> list[str]:
    """What .dockerignore keeps from the build need not travel. Its exceptions reach into ignored
    folders, as git's do not, so with any of those everything goes and the engine decides."""
    file, others = build.folder / ".dockerignore", build.folder / ".containerignore"
    if not file.is_file() or others.exists() or Path(f"{build.recipe}.dockerignore").exists():
        return []
    lines = [line.strip() for line in read_text(file, "file").split("\n")]
    patterns = [line for line in lines if line and not line.startswith("#")]
    if any(pattern.startswith("!") for pattern in patterns):
        return []
    return [*("/" + os.path.normpath(p).lstrip("/") for p in patterns), "!/.dockerignore"]
