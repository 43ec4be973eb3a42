"""The keys under `prepare:` in cluster.yaml."""

from __future__ import annotations

import re
from typing import Annotated

from muster.config.fields import Line, Many, Section, parsed_by, short_for, whole_number
from muster.config.values import Text
from muster.core.errors import InputError
from muster.core.prepare import AUTO, UNLIMITED, Folder, Prepare

_SIZE = re.compile(r"([0-9]{1,12})\s*(?:([kmgt])(?:i?b)?)?")
_FEWEST_FILES = 1024  # with fewer, logins begin to fail


def _hugepages(text: Text) -> str:
    if text.lower() == AUTO:
        return AUTO
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError(f'"{text}" is not a number of pages. Write one, such as 15000, or auto.')
    return str(int(text))


def _governor(text: Text) -> str:
    if not re.fullmatch(r"[a-z_]+", text):
        raise ValueError(f'"{text}" is not a CPU governor. Write one, such as performance.')
    return str(text)


def _memlock(text: Text) -> str:
    if text.lower() in (UNLIMITED, "infinity", "-1"):
        return UNLIMITED
    if not (size := _SIZE.fullmatch(text.lower())):
        raise ValueError(f'"{text}" is not a limit. Write unlimited, 64GiB, or a number of KiB.')
    return str(int(size[1]) << 10 * "kmgt".index(size[2] or "k"))


def _sysctl_name(text: Text) -> Text:
    if not re.fullmatch(r"[a-z]\w*([./][\w@:+-]+)+", text, re.ASCII):
        raise ValueError(f'"{text}" is not a kernel setting. Write one as net.core.rmem_max.')
    return text


def _sysctl_value(text: Text) -> str:
    if text.null or "\n" in text.strip():
        raise ValueError("needs a value on one line.")
    return " ".join(text.split())


def check_image(text: str) -> str:
    if not re.fullmatch(r"\w[\w.:/@\[\]+-]*", text, re.ASCII):
        raise ValueError(f'"{text}" is not an image\'s name. Write one as ubuntu:24.04.')
    return str(text)


class FolderKeys(Section):
    src: Line
    dest: Line | None = None


class PrepareKeys(Section):
    trust: bool = False
    hugepages: Annotated[str, parsed_by(_hugepages)] = ""
    governor: Annotated[str, parsed_by(_governor)] = ""
    memlock: Annotated[str, parsed_by(_memlock)] = ""
    open_files: Annotated[int, parsed_by(lambda text: whole_number(text, _FEWEST_FILES))] = 0
    sysctl: dict[
        Annotated[Text, parsed_by(_sysctl_name)], Annotated[str, parsed_by(_sysctl_value)]
    ] = {}
    compose: bool = False
    sync: Many[Annotated[FolderKeys, short_for("src")]] = []
    images: Many[Annotated[str, parsed_by(check_image)]] = []


def build_prepare(keys: PrepareKeys | None) -> Prepare:
    if keys is None:
        return Prepare()
    for name in keys.sysctl:
        if keys.hugepages and name.replace("/", ".") == "vm.nr_hugepages":
            raise InputError(f"both `hugepages` and {name} are set. Keep one.", name.where)
    return Prepare(
        trust=keys.trust,
        hugepages=keys.hugepages,
        governor=keys.governor,
        memlock=keys.memlock,
        open_files=keys.open_files,
        sysctl={str(name): value for name, value in keys.sysctl.items()},
        compose=keys.compose,
        sync=tuple(
            Folder(str(item.src.local_path()), (item.dest or item.src).node_path())
            for item in keys.sync
        ),
        images=tuple(dict.fromkeys(keys.images)),
    )
