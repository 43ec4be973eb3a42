"""Hiding secrets in what a job printed."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import html
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

from muster.core.files import write_text
from muster.core.manifest import Run
from muster.core.secrets import WORD_START, credentials_in, is_ordinary, is_secret
from muster.core.text import strip_escapes

HIDDEN = "<secret>"
MASK_FILE = "secret-hashes.json"  # in a run's folder
_STRONG = 16  # characters, from which a value is in no text by chance
_TAIL = 16 << 10  # bytes, the least of a long log that the nodes send
_TOKEN = 256  # characters, more than a token of a well-known form has
_FIGURE = re.compile(r"""[\w/]*['"]?\s*[=:]\s*([-+]?\.?\d|nan|inf|tensor)""")
_ENCODINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],  # inside text that has both kinds of quote
    lambda text: repr(text.encode(errors="replace"))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: quote(text, errors="replace"),
    lambda text: quote(text, "", errors="replace"),
    lambda text: quote_plus(text, errors="replace"),
    lambda text: text.replace("'", "'\\''"),  # set -x
    lambda text: text.replace("'", "'\"'\"'"),  # shlex.quote
    lambda text: re.sub(r'([\\"$`])', r"\\\1", text),  # export -p
    lambda text: re.sub(r"([^\w@%+=:./~#-])", r"\\\1", text),  # printf %q
    html.escape,
)


class Mask:
    """It knows each secret only by its length, its first few characters and a salted hash. So it
    can be kept beside the logs, for later commands that read them and do not have the secrets."""

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        """`secrets` may hold harmless values too, such as pass_env's LR=0.1. Those stay."""
        self._salt = os.urandom(16).hex()
        self._known: dict[str, dict[int, set[str]]] = {}  # hashes, by start and length
        self._learn(secrets or {})

    @classmethod
    def of_job(cls, secrets: Mapping[str, str]) -> Mask:
        return cls({**_inherited(), **secrets})

    @classmethod
    def for_file(cls, path: Path) -> Mask:
        """That of the run in whose folder the file lies. For any other file it is empty."""
        mask = cls()
        for folder in Path(os.path.realpath(path)).parents:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                stored = json.loads((folder / MASK_FILE).read_bytes())
                for start, length, hashes in stored["known"]:
                    mask._known.setdefault(start, {})[length] = set(hashes)
                mask._salt = stored["salt"]
                break
        return mask

    @classmethod
    def store(cls, folder: Path, run: Run, secrets: Mapping[str, str]) -> None:
        """Add to the mask of a run's folder, where earlier attempts may have had other values."""
        path = folder / MASK_FILE
        mask = cls.for_file(path) if path.exists() else cls()
        before = mask._entries()
        # What the run's metrics search for must stay readable.
        keep = " ".join(str(part) for metric in run.metrics for part in vars(metric).values())
        mask._learn({**_inherited(), **secrets}, keep.replace("\\", ""))
        if (known := mask._entries()) != before:
            folder.mkdir(parents=True, exist_ok=True)
            text = json.dumps({"format": 1, "salt": mask._salt, "known": known})
            write_text(path, text + "\n", private=True)

    def hide(self, text: str) -> str:
        pieces, at = [], 0
        for start, end in sorted(self._spans(text)):
            if start >= at:
                pieces += [text[at:start], HIDDEN]
            at = max(at, end)
        return "".join([*pieces, text[at:]])

    def show(self, text: str) -> str:
        """For text that people read. It also hides credentials that only the job knew."""
        return without_credentials(self.hide(strip_escapes(text)))  # colours may split a secret

    def show_bytes(self, data: bytes) -> bytes:
        return self.show(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def show_tail(self, data: bytes) -> bytes:
        """For the end of a log. If it was cut, it may begin with the rest of a secret."""
        longest = max([_TOKEN, *(length for by in self._known.values() for length in by)])
        return self.show_bytes(data)[longest if len(data) >= _TAIL else 0 :]

    def _learn(self, secrets: Mapping[str, str], keep: str = "") -> None:
        for form in {form for item in secrets.items() for form in _forms(*item)}:
            if form not in keep:
                lengths = self._known.setdefault(form[: min(4, 1 + len(form) // 4)], {})
                lengths.setdefault(len(form), set()).add(self._hash(form))

    def _entries(self) -> list[tuple[str, int, list[str]]]:
        return [(s, n, sorted(h)) for s, by in self._known.items() for n, h in by.items()]

    def _hash(self, text: str) -> str:
        return hashlib.sha256((self._salt + text).encode(errors="replace")).hexdigest()[:32]

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for beginning, lengths in self._known.items():
            at = -1
            while (at := text.find(beginning, at + 1)) >= 0:
                for length, hashes in lengths.items():
                    end = at + length
                    if self._hash(text[at:end]) in hashes and not _by_chance(text, at, end):
                        yield at, end


def without_credentials(text: str) -> str:
    for found in set(credentials_in(text)):
        text = re.sub(rf"{WORD_START}{re.escape(found)}(?![^\W_])", HIDDEN, text)
    return text


def _inherited() -> dict[str, str]:
    """A local job and a Slurm job get this machine's variables, whether they are named or not."""
    return {n: v for n, v in os.environ.items() if len(v) >= _STRONG and is_secret(n, v)}


def _forms(name: str, value: str) -> Iterator[str]:
    """How a secret may look in a log. Logs are read by lines, so each of its lines counts too."""
    values = {form for found in credentials_in(value) for form in (found, unquote(found))}
    if is_secret(name, value, passed=True):
        values |= {value.strip(), *(line.strip() for line in value.splitlines())}
    for one in values:
        # Hiding every "1" or "yes" would change figures, and make the text unreadable.
        if len(one) > 5 or (len(one) > 3 and not re.fullmatch(r"[\d.e+-]+|true|false", one)):
            once = {encode(one) for encode in _ENCODINGS}
            yield from (encode(form) for form in once for encode in _ENCODINGS)
            if len(one) >= _STRONG:
                yield base64.b64encode(one.encode(errors="replace")).decode().rstrip("=")


def _by_chance(text: str, start: int, end: int) -> bool:
    """A password such as `loss` may be part of a word or a number, or the name of a figure."""
    found = text[start:end]
    if not is_ordinary(found):
        return False
    before, after = text[max(0, start - 1) : start], text[end : end + 2]
    if found.isdigit():
        return bool(re.match(r"[\d.]", before) or re.match(r"\.?\d", after))
    inside = len(found) < 8 and (before.isalnum() or after[:1].isalnum())
    return inside or bool(_FIGURE.match(text, end))
