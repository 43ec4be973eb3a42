"""What passes between a controller and the command that follows it."""

import subprocess
import sys
from pathlib import Path

from muster.agent.runtime import rpc, wire
from muster.app import archive
from muster.app.event_log import EventLogReader, EventLogWriter
from muster.store.files import Store

STORED = Path(__file__).parents[1] / "stored/format-1/results/stored"
# As the first release wrote it.
JOURNAL = """\
{"event": "note", "message": "n1 is set aside"}
{"event": "started", "run": "6e664451ae49", "attempt": 0}
{"event": "finished", "run": "6e664451ae49"}
"""


def test_a_journal_of_the_first_release_is_read_and_written_alike(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    listener = EventLogReader(Store(STORED), EventLogWriter(new), [old])
    old.write_text(JOURNAL)
    listener.listen()
    assert new.read_text() == JOURNAL


def test_the_remote_controller_refuses_a_function_that_it_does_not_have(tmp_path, tmp_path_factory):
    request = rpc.pack({"call": "muster.app.remote.service:statsu"}, {})
    program = archive.place(tmp_path_factory.mktemp("controller"))
    said = subprocess.check_output(
        [sys.executable, program, "service", tmp_path], input=b"".join(wire.encode(*request))
    )
    (hello, _), (answer, _) = wire.Decoder().feed(said)
    assert hello == {"hello": True}
    assert answer["error"] == "this controller has no function muster.app.remote.service:statsu."
    assert not list(tmp_path.iterdir())
