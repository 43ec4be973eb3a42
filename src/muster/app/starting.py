"""Starting a controller in another process: in the background, or in a batch job."""

from __future__ import annotations

from collections.abc import Mapping

from muster.app import background
from muster.app.batch.follow import Follower
from muster.app.hangup import on_hangup
from muster.app.request import RunRequest
from muster.app.result import Result
from muster.app.state import State, look
from muster.core.observer import Observer
from muster.store.files import Store


def follow(
    store: Store, request: RunRequest, secrets: Mapping[str, str], observer: Observer
) -> Result:
    """Run the experiment to its end, in batch jobs."""
    with on_hangup() as hangup:
        return Follower(store, request, secrets, observer, hangup).run()


def detach(
    store: Store, request: RunRequest, secrets: Mapping[str, str], observer: Observer
) -> State:
    """Start the experiment, and leave it."""
    if request.on_slurm:
        with on_hangup() as hangup:
            Follower(store, request, secrets, observer, hangup).submit()
    else:
        background.start(store, request, secrets)
    return look(store)
