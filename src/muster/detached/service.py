"""The far end of `remote`: one request about one results folder, over standard input and output."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muster.core.codec import from_plain
from muster.core.errors import MusterError
from muster.core.observer import Observer
from muster.detached import starting, state
from muster.detached.follow import Follower
from muster.detached.here import count_accelerators
from muster.detached.leaving import Leaving, LeftRunning, on_hangup
from muster.detached.logs import LogChoice, show_logs
from muster.detached.messages import CANCEL, Sender
from muster.detached.order import Order
from muster.fleet.fleet import Fleet
from muster.fleet.interrupts import run_interruptibly
from muster.results.store import Store


def main(folder: Path) -> int:
    store = Store(Path(os.path.abspath(folder)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sender = Sender(sys.stdout.buffer)
    sender.send("hello")
    lines = _input_lines()
    request = json.loads(next(lines, b"null"))
    try:
        with on_hangup() as leaving:
            threading.Thread(target=_listen, args=(lines, leaving), daemon=True).start()
            sender.send("answer", value=request and _serve(store, sender, leaving, **request))
    except KeyboardInterrupt:
        sender.send("error", message="interrupted.", status=LeftRunning.exit_status)
    except MusterError as error:
        sender.send("error", message=str(error), status=error.exit_status)
    except OSError as error:
        sender.send("error", message=f"{error.strerror}: {error.filename or folder}", status=1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sender.close()
    return 0


def _serve(store: Store, sender: Sender, leaving: Leaving, what: str, **given: Any) -> Any:
    if what == "status":
        return state.look(store, given["stacks"])
    if what == "cancel":
        return state.cancel(store, sender, given.get("force", False))
    if what == "logs":
        choice = from_plain(LogChoice, given["choice"])

        def write(data: bytes) -> None:
            leaving.sleep(0)
            sender.data(data)

        return show_logs(store, choice, sender, write, leaving.sleep)
    if what == "busy":
        return store.load_manifest() is not None and state.look(store).live
    order = from_plain(Order, given["order"])
    if what == "count":
        run_interruptibly(_reach_hosts(order, sender))
        return count_accelerators(store, order.manifest, sender)
    if what == "detach":
        return starting.detach(store, order, given["secrets"], sender)
    return Follower(store, order, given["secrets"], sender, leaving).run().exit_status


async def _reach_hosts(order: Order, observer: Observer) -> None:
    """The laptop's keys stay on the laptop, which is better learnt before it leaves."""
    advice = (
        "If it is one of the cluster's hosts and lacks a key, set `prepare: {trust: true}` and run "
        "`muster setup ssh`."
    )
    for cluster in order.manifest.clusters:
        async with Fleet(cluster) as fleet:
            nodes, errors = await fleet.connect_all()
        if not nodes:
            raise MusterError(f"it can log in to none of the hosts by itself. {errors[0]} {advice}")
        if errors:
            observer.note(f"Warning: the controller cannot use every host. {errors[0]} {advice}")


def _listen(lines: Iterator[bytes], leaving: Leaving) -> None:
    for line in lines:
        if line + b"\n" == CANCEL:
            os.kill(os.getpid(), signal.SIGINT)
    leaving.wish()


def _input_lines() -> Iterator[bytes]:
    """Without sys.stdin: a thread that waits in a buffered file upsets the interpreter's exit."""
    rest = bytearray()
    while piece := os.read(0, 1 << 20):
        rest += piece
        if b"\n" in piece:
            *lines, rest = rest.split(b"\n")
            yield from map(bytes, lines)
