"""What the `image` commands that copy print."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from muster.api.images import NoImage
from muster.api.outcome import Transfer
from muster.cli.options import hosts_from
from muster.cli.views.notes import note_errors
from muster.cli.views.transfers import show_hosts, transfer_view
from muster.core.errors import InputError
from muster.transfer.images.spread import Placed


def watch(call: Callable[..., Transfer[Placed]], as_json: bool, flags: dict[str, Any]) -> int:
    """Make the call under a progress bar, show each host's outcome, and return the exit status."""
    try:
        with transfer_view() as view:
            result = call(hosts_from(flags, changes=True, observer=view), **flags)
    except NoImage as failure:
        if not as_json or failure.exit_status == InputError.exit_status:
            note_errors(failure.others)
            raise
        result = failure.result
    name = result.about["image"]
    show_hosts(result, as_json, lambda placed: f"{name} is {placed.image.short}, {placed.how}")
    return result.exit_status
