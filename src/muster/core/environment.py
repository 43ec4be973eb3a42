"""A job's declared environment, and what in it is secret."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

_SECRET_WORDS = frozenset(
    {"TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "PASS", "KEY", "APIKEY"}
    | {"CREDENTIAL", "CREDENTIALS", "AUTH", "PAT", "PGPASSWORD", "WEBHOOK"}
)
_URL_PASSWORD = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")
HIDDEN = "<secret>"


@dataclass(frozen=True)
class EnvChange:
    """One change to one variable."""

    name: str
    action: Literal["set", "unset", "prepend", "append"]
    value: str = ""
    # A secret's `value` is only its key in a separate mapping, so that no record can hold it.
    secret: bool = False


@dataclass(frozen=True)
class Environment:
    """One file's share of the environment. The fields apply in this order."""

    pre_setup: str = ""
    modules: tuple[str, ...] = ()
    conda: str = ""
    venv: str = ""
    env: tuple[EnvChange, ...] = ()
    setup: str = ""
    # For messages, the file and line of each field, and as `setup.2` of its later lines or items.
    origins: dict[str, str] = field(default_factory=dict, compare=False)


def is_secret(name: str, value: str = "") -> bool:
    """Whole segments of the name count, so TOKENIZERS_PARALLELISM is no secret."""
    named = not _SECRET_WORDS.isdisjoint(re.split(r"[_.-]", name.upper()))
    return named or bool(_URL_PASSWORD.search(value))


def redact(text: str, secrets: Iterable[str]) -> str:
    """Hide the secrets in an excerpt, also one line of a secret that has several."""
    pieces = {piece.strip() for value in secrets for piece in value.splitlines()}
    pieces |= {password for piece in pieces for password in _URL_PASSWORD.findall(piece)}
    # Hiding every "1" or "yes" would only make the text unreadable.
    for piece in sorted((p for p in pieces if len(p) > 3), key=len, reverse=True):
        text = text.replace(piece, HIDDEN)
    return text
