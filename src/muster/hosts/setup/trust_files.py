"""What each host's ~/.ssh must hold for it to log in to the others."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

KEY, PUBLIC_KEY = "~/.ssh/muster/id_ed25519", "~/.ssh/muster/id_ed25519.pub"
PEERS, HOST_KEYS = "~/.ssh/muster/config", "~/.ssh/muster/known_hosts"
CONFIG, AUTHORIZED = "~/.ssh/config", "~/.ssh/authorized_keys"
ALL = (KEY, PUBLIC_KEY, PEERS, HOST_KEYS, CONFIG, AUTHORIZED)

# It comes last, so that the user's own settings win.
_INCLUDE = f"Host *\n  Include {PEERS}\n"
# Naming any key stops ssh from trying the usual ones, so those are named too.
_IDENTITIES = (KEY, "~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")


@dataclass(frozen=True)
class Peer:
    alias: str  # its name in the cluster, made fit for ssh
    names: tuple[str, ...]  # what else it may be called, addresses included
    address: str
    port: int
    user: str
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Edits:
    replace: dict[str, str]
    append: dict[str, str]


def entries(peers: Sequence[Peer], resolvable: Collection[str]) -> dict[str, dict[str, str]]:
    """For each of Muster's two lists, the lines for each peer."""
    claims = Counter(name for peer in peers for name in {peer.alias, *peer.names})
    config, known = {}, {}
    for peer in peers:
        own = [name for name in peer.names if claims[name] == 1 and name != "localhost"]
        names = list(dict.fromkeys([peer.alias, *own]))
        lines = []
        if unknown := [name for name in names if name not in resolvable]:
            lines += [f"Host {' '.join(unknown)}", f"  HostName {peer.address.replace('%', '%%')}"]
        lines += [f"Host {' '.join(names)}", f'  User "{peer.user}"', f"  Port {peer.port}"]
        lines += [f"  IdentityFile {file}" for file in _IDENTITIES]
        lines.append(f"  UserKnownHostsFile ~/.ssh/known_hosts {HOST_KEYS}")
        config[peer.alias] = "\n".join(lines)
        spellings = dict.fromkeys(name.lower() for name in (*names, peer.address))
        patterns = ",".join(s if peer.port == 22 else f"[{s}]:{peer.port}" for s in spellings)
        known[peer.alias] = "\n".join(f"{patterns} {key}" for key in peer.keys)
    return {PEERS: config, HOST_KEYS: known}


def edits(
    files: Mapping[str, str],
    lists: Mapping[str, Mapping[str, str]],
    pair: tuple[str, str],
    public_keys: Sequence[str],
) -> Edits:
    """`pair` is the key for a host that has none. A host that has one keeps it."""
    replace = {} if has_key(files) else dict(zip((KEY, PUBLIC_KEY), pair, strict=True))
    for path, wanted in lists.items():
        # Hosts that this run does not name keep their entries.
        old = dict(re.findall(r"^# (\S+)\n(.*?)\n\n", files[path], re.M | re.S))
        if (new := old | dict(wanted)) != old:
            replace[path] = "".join(f"# {alias}\n{text}\n\n" for alias, text in new.items())
    append = {} if _INCLUDE in files[CONFIG] else {CONFIG: _INCLUDE}
    allowed = {w for line in files[AUTHORIZED].splitlines() for w in line.partition("#")[0].split()}
    if missing := [key for key in public_keys if key.split()[1] not in allowed]:
        append[AUTHORIZED] = "".join(missing)
    return Edits(replace, append)


def has_key(files: Mapping[str, str]) -> bool:
    return bool(files[KEY]) and bool(re.fullmatch(r"ssh-\S+ \S+.*\n", files[PUBLIC_KEY]))
