"""The kinds of cluster. Each is a package here, or an entry point of `muster.backends`.

Its name is its key in the cluster file. Nothing else imports one: all go through the interface.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING

from muster.backends.base import Allocation, Backend, CurrentJob
from muster.backends.scheduler import Scheduler
from muster.core import plugins
from muster.core.cluster import Cluster
from muster.core.errors import InputError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@functools.cache
def built_in() -> tuple[str, ...]:
    packages = (found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
    return tuple(name for name in packages if not name.startswith("_"))


@functools.cache
def _outside() -> dict[str, EntryPoint]:
    return {p.name: p for p in plugins.find(plugins.BACKENDS) if p.name not in built_in()}


def names() -> list[str]:
    return [*built_in(), *sorted(_outside())]


@functools.cache
def named(name: str) -> Backend:
    if name in built_in():
        backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    elif name not in _outside():
        raise InputError(f'the backend "{name}" is not installed. Install its package.')
    else:
        try:
            backend = _outside()[name].load()
        except Exception as error:
            problem = f'the backend "{name}" ({_outside()[name].value}) does not load: {error!r}.'
            advice = f"Mend it, or go without it: {plugins.SKIP_VARIABLE}={name}."
            raise InputError(f"{problem} {advice}") from error
    if not isinstance(backend, Backend):
        raise InputError(f'the backend "{name}" must be an instance of a subclass of Backend.')
    return backend


def every() -> list[Backend]:
    return [named(name) for name in names()]


def with_keys() -> list[str]:
    """Those that have a key in the cluster file. It calls no `key`, so a controller may ask."""
    return [name for name in names() if type(named(name)).key is not Backend.key]


def providing(runtime: str) -> list[str]:
    """The backends that alone can use this container runtime; none, if all can."""
    return [name for name in names() if runtime in named(name).allocation().rank_starter.runtimes]


def allocation_of(cluster: Cluster) -> Allocation:
    return named(cluster.backend).allocation()


def scheduler_of(cluster: Cluster) -> Scheduler | None:
    """None if the cluster has its hosts already."""
    return named(cluster.backend).scheduler(cluster) if cluster.submits else None


def current_job(among: Iterable[str], needed: bool = True) -> tuple[str, CurrentJob] | None:
    """The scheduler's job that this process runs in, and its backend's name. A job whose hosts
    cannot be read is an error only if they are `needed`."""
    for name in among:
        backend = named(name)
        try:
            if (job := backend.current_job()) and job.hosts:
                return name, job
        except InputError:
            if needed:
                raise
    return None


def require_hosts(cluster: Cluster, where: str = "") -> None:
    if scheduler := scheduler_of(cluster):
        raise InputError(
            f"a {scheduler.title} cluster has hosts only inside an allocation. Run this command "
            f"under {scheduler.interactive}, or name hosts that you can log in to with -w.",
            where,
        )
