"""Starting a controller on this machine: in this process, in the background, or in Slurm."""

from __future__ import annotations

from collections.abc import Mapping

from muster.core.observer import Observer
from muster.detached import background
from muster.detached.follow import Follower
from muster.detached.here import Resolver, run_here
from muster.detached.leaving import on_hangup
from muster.detached.order import Order
from muster.detached.result import Result
from muster.detached.state import State, look
from muster.results.store import Store


def attend(
    store: Store, order: Order, secrets: Mapping[str, str], observer: Observer, resolve: Resolver
) -> Result:
    """Run the experiment to its end."""
    if not order.on_slurm:
        return run_here(store, order, secrets, observer, resolve)
    with on_hangup() as leaving:
        return Follower(store, order, secrets, observer, leaving).run()


def detach(store: Store, order: Order, secrets: Mapping[str, str], observer: Observer) -> State:
    """Start the experiment, and leave it."""
    if order.on_slurm:
        with on_hangup() as leaving:
            Follower(store, order, secrets, observer, leaving).submit()
    else:
        background.start(store, order, secrets)
    return look(store)
