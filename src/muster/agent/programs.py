"""Programs that run for long: one that a relayed stream comes from or goes into, and one whose
output the controller follows."""

import contextlib
import os
import select
import signal
import subprocess
import threading
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import children, native
from .relay_packets import EVERYONE, PIECE, Sink, Source

_KEEP = 1 << 20  # of what it says, the end


class _Program:
    def __init__(self, argv: List[str], env: Dict[str, str], cwd: str, **pipes: Any) -> None:
        variables = native.environment(env)
        said, says = os.pipe()
        try:
            pipes.setdefault("stdout", says)
            self.child = children.Child(argv, variables, cwd=native.path(cwd), stderr=says, **pipes)
        except OSError:
            os.close(said)
            raise
        finally:
            os.close(says)
        self.over = threading.Event()
        self._said, self._lock = bytearray(), threading.Lock()
        threading.Thread(target=self._listen, args=(said,), daemon=True).start()

    def take_words(self) -> bytes:
        """What it has said since the last call."""
        with self._lock:
            words, self._said = bytes(self._said), bytearray()
        return words

    def check(self, what: str) -> None:
        """Wait for its end. Raises OSError, with its last words, if it has failed."""
        self.over.wait()
        if self.child.status:
            lines = [line.strip() for line in native.cooked(self.take_words()).splitlines()]
            words = " / ".join([line for line in lines if line][-2:]).rstrip(".")
            raise OSError(f"{what} failed: " + (words or f"exit status {self.child.status}"))

    def kill(self) -> None:
        if not self.child.ended.is_set():
            with contextlib.suppress(OSError):
                os.killpg(self.child.popen.pid, signal.SIGTERM)

    def _listen(self, pipe: int) -> None:
        while True:
            ended = self.child.ended.is_set()
            if select.select([pipe], [], [], 0.05)[0]:
                piece = os.read(pipe, 1 << 16)
                if not piece:
                    break
                with self._lock:
                    self._said += piece
                    del self._said[:-_KEEP]
            elif ended:
                break  # something that it left in the background holds the pipe
        os.close(pipe)
        self.child.ended.wait()
        self.over.set()


class Output(Source):
    def __init__(self, argv: List[str], what: str) -> None:
        self._program, self._what = _Program(argv, {}, "/", stdout=subprocess.PIPE), what

    def pieces(self) -> Iterator[Tuple[int, bytes]]:
        stream = self._program.child.popen.stdout
        assert stream
        with stream:
            for piece in iter(lambda: stream.read(PIECE), b""):
                yield EVERYONE, piece
        self._program.check(self._what)

    def close(self) -> None:
        self._program.kill()


class Input(Sink):
    """The program starts with the first piece, and is ended if the stream breaks off."""

    def __init__(self, argv: List[str], what: str) -> None:
        super().__init__()
        self._argv, self._what = argv, what
        self._program: Optional[_Program] = None

    def write(self, piece: bytes) -> None:
        self._program = self._program or _Program(self._argv, {}, "/", stdin=subprocess.PIPE)
        pipe, rest = self._program.child.popen.stdin, memoryview(piece)
        assert pipe
        try:
            while rest:
                rest = rest[os.write(pipe.fileno(), rest) :]
        except BrokenPipeError:
            self._program.check(self._what)  # if it is content, the rest was only padding

    def finish(self) -> None:
        if self._program:
            self._end_input(self._program)
            self._program.check(self._what)

    def close(self) -> None:
        if self._program:
            self._program.kill()
            self._end_input(self._program)

    @staticmethod
    def _end_input(program: _Program) -> None:
        assert program.child.popen.stdin
        program.child.popen.stdin.close()


_followed: Dict[str, _Program] = {}


def start(key: str, argv: List[str], env: Dict[str, str], cwd: str) -> None:
    _followed[key] = _Program(argv, env, cwd)


def follow(key: str, wait: float) -> Dict[str, Any]:
    """What it has said meanwhile, and its `status` once it is over."""
    program = _followed[key]
    over = program.over.wait(wait)
    if over:
        del _followed[key]
    status = program.child.status if over else None
    return {"said": native.cooked(program.take_words()), "status": status}
