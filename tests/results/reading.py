"""Calling the commands in this process, which is far quicker than starting one."""

import io
import json
import signal

from click.testing import CliRunner

from muster.cli.main import main
from muster.results.logfiles import Log
from muster.results.parsing import parse
from project import Done


def read(content):
    """The document of `muster parse --json`, with NaN as a number in its records."""
    data = content if isinstance(content, bytes) else content.encode()
    log = Log("-", parse(io.BytesIO(data)))
    return json.loads(json.dumps(log.document())) | {"records": list(log.main.records())}


def muster(*arguments, status=0, input=None):
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        done = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert status in (None, done.exit_code), done.output
    return Done(done.exit_code, done.stdout, done.stderr)


def has(found, **wanted):
    some = {name: found.get(name) for name in wanted}
    assert some == wanted, some
