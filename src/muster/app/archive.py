"""Muster's controller as one zipapp, which needs Python 3.10 and nothing else."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import importlib.util
import io
import marshal
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from muster.app import plugins
from muster.core.cluster import Cluster
from muster.core.environment import Environment
from muster.core.files import replacing

_SOURCE = Path(__file__).parents[2]  # the folder that holds the package, or the zipapp itself
_STAYS = (
    "muster/cli/",
    "muster/config/",
    "muster/examples/",
    "muster/api/",
    "muster/__main__.py",
)
_MAIN = b"from muster.app.main import main\n\nmain()\n"
USUAL_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(14, 9, -1)))


@functools.cache
def name() -> str:
    """By its content, so that another version never changes it under a queued job."""
    if _SOURCE.is_file():
        return _SOURCE.name
    digest = hashlib.sha256(importlib.util.MAGIC_NUMBER)
    for path, data in _files().items():
        digest.update(b"%s %d %s" % (path.encode(), len(data), data))
    return f"controller-{digest.hexdigest()[:16]}.pyz"


@functools.cache
def content() -> bytes:
    if _SOURCE.is_file():
        return _SOURCE.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as packed:
        for path, data in (_files() | _bytecode() | _plotly()).items():
            packed.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED, 3)
    return buffer.getvalue()


def place(folder: Path) -> Path:
    path = folder / name()
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path, binary=True) as file:
            file.write(content())
    return path


def pythons(cluster: Cluster, layers: Iterable[Environment], here: bool) -> list[str]:
    """Where to look for an interpreter. `here` says that this one may be there as well."""
    if cluster.slurm and cluster.slurm.python:
        return [cluster.slurm.python]
    declared = (layer.venv or layer.conda for layer in layers)
    found = [f"{path}/bin/python" for path in declared if path.startswith(("/", "~"))]
    first = sys.executable if here else cluster.ssh.python
    return list(dict.fromkeys([*filter(None, [first]), *USUAL_PYTHONS, *found]))


@functools.cache
def _files() -> dict[str, bytes]:
    files = {"__main__.py": _MAIN}
    for package in ("muster", "muster_workloads"):
        for path in sorted((_SOURCE / package).rglob("*")):
            relative = path.relative_to(_SOURCE).as_posix()
            if path.is_file() and "__pycache__" not in relative and not relative.startswith(_STAYS):
                files[relative] = path.read_bytes()
    return files | plugins.packed()[1]


def _bytecode() -> dict[str, bytes]:
    """Python keeps none for a zip, and compiling would hold up each job's start. Another version
    of Python passes over it, and reads the source."""
    unchecked = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    sources = (path for path in _files() if path.startswith("muster/") and path.endswith(".py"))
    loaders = {p: importlib.machinery.SourceFileLoader(p, str(_SOURCE / p)) for p in sources}
    return {f"{p}c": unchecked + marshal.dumps(one.get_code(p)) for p, one in loaders.items()}


def _plotly() -> dict[str, bytes]:
    """The report embeds this one file of Plotly's, and needs none of its Python."""
    script = "package_data/plotly.min.js"
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    data = Path(spec.origin).parent.joinpath(script).read_bytes()
    return {"plotly/__init__.py": b"", f"plotly/{script}": data}
