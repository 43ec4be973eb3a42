"""The user's plug-ins travel in the controller's zipapp, with the pure Python that they import."""

from __future__ import annotations

import ast
import functools
import importlib.util
import json
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from muster.core import debug, plugins
from muster.core.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_FOLDER, _LIST = "plugins/", "plugins.json"  # in the zipapp
_LARGEST = 8 << 20  # bytes, of one package
_THERE = {*sys.stdlib_module_names, "muster", "muster_workloads"}


@dataclass
class Plugin:
    name: str
    value: str
    group: str
    used: bool  # by a run. A check that is not `quick` belongs to `muster check` alone
    needs: dict[str, str] = field(default_factory=dict)  # packages that cannot travel, and why

    @property
    def point(self) -> EntryPoint:
        from importlib.metadata import EntryPoint  # slow, so only when it is needed

        return EntryPoint(self.name, self.value, self.group)

    def __str__(self) -> str:
        return f'the plug-in "{self.name}" ({self.value})'


_arrived: list[Plugin] = []


@functools.cache
def packed() -> tuple[list[Plugin], dict[str, bytes]]:
    """The plug-ins that work here, and their files by their paths in the zipapp."""
    found: list[Plugin] = []
    files: dict[str, bytes] = {}
    for point in (*plugins.find(plugins.FORMATS), *plugins.find(plugins.CHECKS)):
        with debug.suppress(Exception):  # what is broken here is left out there too
            used = plugins.is_quick(point.load()) or point.group == plugins.FORMATS
            found.append(Plugin(point.name, point.value, point.group, used))
            files |= _follow_imports(point.module, found[-1].needs)
            if dist := point.dist:  # a package may ask for its own version
                folder = f"{dist.name.replace('-', '_')}-{dist.version}.dist-info"
                files[f"{folder}/METADATA"] = (
                    f"Name: {dist.name}\nVersion: {dist.version}\n".encode()
                )
    inside = {_FOLDER + name: data for name, data in sorted(files.items())}
    return found, inside | {_LIST: json.dumps([vars(one) for one in found]).encode()}


def warnings() -> Iterator[str]:
    for plugin in packed()[0]:
        if plugin.used and plugin.needs:
            reasons = ", ".join(f"{name} {why}" for name, why in plugin.needs.items())
            yield (
                f"Warning: {plugin} cannot travel whole with the controller: {reasons}. The "
                "controller starts only if its own Python has what is missing."
            )


def arrive(zipapp: Path) -> None:
    """In a controller that travelled. Real files, since a plug-in may read one beside itself."""
    with zipfile.ZipFile(zipapp) as archive:
        listed = [Plugin(**one) for one in json.loads(archive.read(_LIST))]
    _arrived[:] = (one for one in listed if one.used)
    plugins.carried = [one.point for one in _arrived]
    folder = zipapp.absolute().with_suffix(".plugins")
    if plugins.carried and not folder.exists():
        with (
            zipfile.ZipFile(zipapp) as archive,
            tempfile.TemporaryDirectory(dir=zipapp.parent) as new,
        ):
            archive.extractall(new, (n for n in archive.namelist() if n.startswith(_FOLDER)))
            with debug.suppress(OSError):  # another controller was first, or no file travelled
                os.rename(Path(new, _FOLDER), folder)
    sys.path.insert(1, str(folder))


def require() -> None:
    """Without one of them, a run would have other figures or checks than where it was typed."""
    for plugin in _arrived:
        try:
            plugin.point.load()
            for name in plugin.needs:
                importlib.import_module(name)
        except Exception as error:
            raise InputError(
                f"{plugin} does not load in the controller's {sys.executable} on "
                f"{os.uname().nodename}: {type(error).__name__}: {error}. Install what it needs "
                f"there, or go without it: {plugins.SKIP_VARIABLE}={plugin.name}."
            ) from None


def _follow_imports(start: str, needs: dict[str, str]) -> dict[str, bytes]:
    """Each package that the module `start` leads to travels whole, or goes into `needs`."""
    own, seen = start.partition(".")[0], set()
    files: dict[str, bytes] = {}
    todo = [(start, True)]
    while todo:
        module, required = step = todo.pop()
        top = module.partition(".")[0]
        if step in seen or not top or top in _THERE:
            continue
        seen.add(step)
        if isinstance(package := _package(top), str):
            needs |= {top: package} if required else {}
            continue
        files |= package
        todo.append((module.rpartition(".")[0], required))
        path = module.replace(".", "/")
        for name in filter(package.__contains__, (f"{path}.py", f"{path}/__init__.py")):
            parent = os.path.dirname(name).replace("/", ".")
            found = _imports(ast.parse(package[name]), parent, in_functions=top == own)
            todo += ((other, required and sure) for other, sure in found)
    return files


def _imports(node: ast.AST, package: str, in_functions: bool) -> Iterator[tuple[str, bool]]:
    """Each module that may be imported, and whether the code cannot do without it. What a library
    imports inside a function is mostly for a feature that the plug-in does not use."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, True) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (package or not node.level):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{base}.{alias.name}", True) for alias in node.names)
    elif in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
        idle = "TYPE_CHECKING" in test or "__main__" in test
        for child in (
            node.orelse if isinstance(node, ast.If) and idle else ast.iter_child_nodes(node)
        ):
            for name, sure in _imports(child, package, in_functions):
                yield name, sure and not isinstance(node, ast.Try)


@functools.cache
def _package(name: str) -> dict[str, bytes] | str:
    """Its files, or why it cannot travel. One that is not installed here has none."""
    if not (spec := importlib.util.find_spec(name) if name != "__main__" else None):
        return {}
    roots = map(Path, spec.submodule_search_locations or ())
    below = (
        (Path(name, path.relative_to(root)), path) for root in roots for path in root.rglob("*")
    )
    alone = Path(spec.origin or "")
    files, size = {}, 0
    for place, path in below if spec.submodule_search_locations else [(Path(alone.name), alone)]:
        if path.suffix == ".so":
            return "is compiled"
        if path.is_file() and not any(
            part.startswith((".", "__pycache__")) for part in place.parts
        ):
            if (size := size + path.stat().st_size) > _LARGEST:
                return f"is larger than {_LARGEST >> 20} MiB"
            files[place.as_posix()] = path.read_bytes()
    return files or "is not in plain files"
