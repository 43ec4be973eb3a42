"""The SSH keys on this machine: the user's own, and those recorded for hosts."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from muster.backends.ssh.transport import Route
from muster.core.errors import MusterError
from muster.fleet.pipes import capture

_TIMEOUT = 30


async def recorded_keys(route: Route) -> list[str]:
    """The host's keys in known_hosts, each as `TYPE BASE64`."""
    name, port = route.settings["hostname"], route.settings["port"]
    entry = route.settings.get("hostkeyalias") or (name if port == "22" else f"[{name}]:{port}")
    for file in map(os.path.expanduser, route.settings.get("userknownhostsfile", "").split()):
        if os.path.isfile(file):
            _, out, _ = await capture(["ssh-keygen", "-F", entry, "-f", file], _TIMEOUT)
            lines = [line.split() for line in out.splitlines() if line[:1] not in "#@"]
            if keys := sorted({" ".join(words[1:3]) for words in lines}):
                return keys
    return []


def fingerprint(key: str) -> str:
    """As `ssh-keygen -l` prints it."""
    kind, blob = key.split()[:2]
    digest = hashlib.sha256(base64.b64decode(blob)).digest()
    return f"{kind} SHA256:{base64.b64encode(digest).decode().rstrip('=')}"


async def user_key(route: Route, note: Callable[[str], None]) -> str:
    """The public half of a key that ssh offers this host unasked. One is made if there is none."""
    names = [Path(os.path.expanduser(name)) for name in route.identities]
    files = [file for file in names if file.is_file() and file.parent.name != "muster"]
    _, listed, _ = await capture(["ssh-add", "-L"], _TIMEOUT)
    in_agent = [line for line in listed.splitlines() if " AAAA" in line and "-cert-" not in line]
    for file in sorted(files, key=lambda file: file.name != "id_ed25519"):
        status, out, _ = await capture(["ssh-keygen", "-y", "-P", "", "-f", str(file)], _TIMEOUT)
        if status == 0:
            return out.strip()
        public = file if file.suffix == ".pub" else file.with_name(file.name + ".pub")
        text = public.read_text(errors="replace") if public.is_file() else ""
        if unlocked := [key for key in in_agent if key.split()[1] in text]:
            return unlocked[0]
    if in_agent and route.settings.get("identitiesonly") != "yes":
        return in_agent[0]
    if files:
        raise MusterError(
            f"ssh cannot use the key {files[0]} without asking. If it has a passphrase, run "
            "`ssh-add`; if others can read it, `chmod 600` it."
        )
    file = next((name for name in names if name.name == "id_ed25519"), names[0])
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(file)]
    status, _, errors = await capture(make, _TIMEOUT)
    if status:
        raise MusterError(f"cannot make a key at {file}: {errors.strip()}")
    note(f"You had no SSH key, so {file} was made. It has no passphrase.")
    return file.with_name(file.name + ".pub").read_text().strip()
