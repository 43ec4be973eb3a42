"""Starting a controller on this machine: in this process, in the background, or in Slurm."""

from __future__ import annotations

from collections.abc import Mapping

from muster.app import background
from muster.app.batch.follow import Follower
from muster.app.foreground import Resolver, run_here
from muster.app.hangup import on_hangup
from muster.app.request import RunRequest
from muster.app.result import Result
from muster.app.state import State, look
from muster.core.observer import Observer
from muster.store.files import Store


def attend(
    store: Store,
    order: RunRequest,
    secrets: Mapping[str, str],
    observer: Observer,
    resolve: Resolver,
) -> Result:
    """Run the experiment to its end."""
    if not order.on_slurm:
        return run_here(store, order, secrets, observer, resolve)
    with on_hangup() as hangup:
        return Follower(store, order, secrets, observer, hangup).run()


def detach(
    store: Store, order: RunRequest, secrets: Mapping[str, str], observer: Observer
) -> State:
    """Start the experiment, and leave it."""
    if order.on_slurm:
        with on_hangup() as hangup:
            Follower(store, order, secrets, observer, hangup).submit()
    else:
        background.start(store, order, secrets)
    return look(store)
