"""The agent's two processes. Each ends everything below it when the other dies.

One is not enough: when a lone subreaper is killed, children that called setsid go on running.
"""

import os
import signal
import sys
import traceback

from muster.agent.runtime import ledger, processes, termination

# Short, because nobody is left to use what a rank might still save.
GRACE = 1.5
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def main() -> None:
    if not os.path.exists("/proc/self/stat"):
        sys.exit("a node needs Linux with /proc mounted")
    processes.adopt_orphans()
    ledger.open_note()
    lifeline, held = os.pipe()
    worker = os.fork()
    if worker == 0:
        os.close(held)
        _work(lifeline)
    os.close(lifeline)
    for number in _ENDING:
        signal.signal(number, lambda heard, _: processes.send([worker], heard))
    while os.wait()[0] != worker:
        pass
    _finish()


def _work(lifeline: int) -> None:
    try:
        # In a session of its own, one signal to a process group cannot take both.
        os.setsid()
        processes.adopt_orphans()
        ledger.add("agents", os.getpid())
        from muster.agent.runtime import worker

        worker.serve(lifeline, _ENDING)
        termination.wait()
    except Exception:
        traceback.print_exc()
    finally:
        _finish(guardian=False)


def _finish(guardian: bool = True) -> None:
    for number in _ENDING:
        signal.signal(number, lambda *_: None)
    for release in list(ledger.lifelines.values()):
        release()
    spared = ledger.spared()
    survivors = processes.end(lambda: processes.descendants([os.getpid()], spared), GRACE)
    # The guardian is the next parent of those that are spared, and learns of them from the note.
    if not ledger.settle() and not survivors and (guardian or not spared):
        ledger.close_note()
    os._exit(0)
