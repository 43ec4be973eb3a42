"""Starting processes and collecting their exit statuses.

The worker reaps every child, adopted orphans included, so `subprocess.run` would lose its status
to the reaper here. Start all processes through this module.
"""

import errno
import os
import subprocess
import threading
from typing import Any, Dict, List, Optional

from muster.agent.runtime import ledger, native

_changed = threading.Condition()
_running: Dict[int, "Child"] = {}
_reaper: Optional[threading.Thread] = None
_forbidden = False


class Child:
    """A process in a session of its own. `options` are Popen's."""

    def __init__(
        self, argv: List[str], env: Dict[bytes, bytes], owner: str = ledger.OWNER, **options: Any
    ) -> None:
        global _reaper
        self.ended = threading.Event()
        options.setdefault("stdin", subprocess.DEVNULL)
        with _changed:
            if _forbidden:
                raise OSError(errno.ESHUTDOWN, "the agent is ending")
            self.popen = subprocess.Popen(
                [native.fsencode(word) for word in argv],
                env={**env, native.fsencode(ledger.OWNER_VARIABLE): native.fsencode(owner)},
                start_new_session=True,
                **options,
            )
            self.pid = self.popen.pid
            _running[self.popen.pid] = self
            ledger.add("started", self.popen.pid)
            if _reaper is None:
                _reaper = threading.Thread(target=_reap, daemon=True)
                _reaper.start()
            _changed.notify()

    @property
    def status(self) -> Optional[int]:
        """The exit status, minus N for signal N, or None while it runs."""
        status: Optional[int] = self.popen.returncode
        return status


def exit_status(waited: int) -> int:
    return -os.WTERMSIG(waited) if os.WIFSIGNALED(waited) else os.WEXITSTATUS(waited)


def forbid_more() -> None:
    global _forbidden
    _forbidden = True


def agent_is_ending() -> bool:
    return _forbidden


def _reap() -> None:
    while True:
        try:
            # Only a look, so that a process is not collected before it has been registered.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            with _changed:
                pid, status = os.waitpid(-1, os.WNOHANG)
                child = _running.pop(pid, None)
        except ChildProcessError:
            with _changed:
                _changed.wait_for(lambda: _running)
            continue
        if child:
            child.popen.returncode = exit_status(status)
            child.ended.set()
