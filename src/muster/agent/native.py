"""Text for the operating system.

Under Python 3.6 and the C locale, which is what ssh gives, the standard library encodes paths and
arguments as ASCII. The agent therefore hands it bytes.
"""

import os
from typing import Dict


def raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def cooked(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def path(text: str) -> bytes:
    """A path from the controller, where `~` is this node's home."""
    return os.path.expanduser(raw(text))


def read(name: str) -> str:
    """A small file of the kernel's, or nothing if it cannot be read."""
    try:
        with open(raw(name), "rb") as file:
            return cooked(file.read()).strip()
    except OSError:
        return ""


def login_environment() -> Dict[bytes, bytes]:
    """The environment that the agent was given, before Python added its own LC_CTYPE to it."""
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in entries if name and equals}
