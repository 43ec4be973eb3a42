"""The shell text that runs a command on a host, and the marks that it puts in the output.

It goes to `sh` on standard input, so no login shell ever parses it, and the rest of that input is
a lifeline: sshd signals nobody when a connection closes, so the script must see to that itself.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from shlex import quote

BEGIN, ALIVE, STATUS, END, WANTS_PASSWORD = "BASEP"
GO, PING = b"go\n", b"\n"
_SIGN = b"\x1e"
_TAIL = 4  # after the token: a letter and three digits

# It waits for GO so that a login that was given up on can never run the command later.
# `cat` lasts until the command's background jobs have closed their output, as plain ssh waits.
# The variable finds processes that have left the group, as those under `timeout` or `setsid` do.
# A command may signal its whole group, as `kill 0` does. The script must outlive that, or nothing
# would tell its status, and the watcher would keep the output open for ever.
_RUN = r"""
token=$1 group=$2 text=$4
export MUSTER_HOST="$3"
mark() { printf '\036%s%s%03d' "$token" "$1" "${2-0}"; }
mark B; mark B >&2
line=
until [ "$line" = go ]; do read -r line || exit; done
exec 3<&0 4>&2 </dev/null 2>/dev/null
signals='HUP INT QUIT TERM USR1 USR2'
trap : $signals
(
  trap '' $signals PIPE
  while read -r line; do mark A >&4; done <&3
  ours() {
    for found in $(command -p grep -ls "MUSTER_EXEC=$token" /proc/[0-9]*/environ); do
      found=${found#/proc/}; echo "${found%/*}"
    done
  }
  kill -s KILL $$
  kill -s TERM -- "-$group"; kill -s TERM $(ours)
  for line in 1 2 3 4 5 6 7 8 9 10; do [ -n "$(ours)" ] && command -p sleep 0.1 || break; done
  kill -s KILL $(ours); kill -s KILL -- "-$group"
) &
watcher=$!
if command -v bash >/dev/null; then set -- bash --norc; else set -- sh; fi
{
  trap : $signals
  (export MUSTER_EXEC="$token"; exec "$@" -c "$text" 2>&4 3<&- 4>&-)
  mark S $?
} | { trap '' $signals; command -p cat; }
kill -s KILL $watcher; wait $watcher
mark E; mark E >&4
"""
_ELEVATE = r"""
if [ "$(command -p id -u)" = 0 ]; then exec sh -c "$run" sh "$@"; fi
if said=$(LC_ALL=C sudo -n true 2>&1 </dev/null); then exec sudo -n sh -c "$run" sh "$@"; fi
case $said in
  *"password is required"*|*"authentication is required"*) printf '\036%sP000' "$1";;
  *) printf '%s\n' "$said" >&2;;
esac
"""
# Tried first with an input that ends, or after a wrong password sudo would wait for another.
_WITH_PASSWORD = r"""
printf '%s\n' "$password" | sudo -S -k -p '' true || { printf '\036%sP000' "$1"; exit; }
trap : TERM
{ trap '' TERM; printf '%s\n' "$password"; command -p cat; } |
  sudo -S -k -p '' sh -c "$run" sh "$@"
"""


class Script:
    def __init__(self, command: str, host: str, sudo: bool = False, password: str | None = None):
        self.token = os.urandom(12).hex()
        body = _RUN
        if password is not None:
            body = f"run={quote(_RUN)} password={quote(password)}{_WITH_PASSWORD}"
        elif sudo:
            body = f"run={quote(_RUN)}{_ELEVATE}"
        # In braces, the shell reads all of it before it runs any.
        text = f"{{ set -- {self.token} $$ {quote(host)} {quote(command)}\n{body}exit; }}\n"
        self.text = os.fsencode(text)


class Unmarker:
    """Parts one stream, cut anywhere, into output and marks."""

    def __init__(self, token: str) -> None:
        self._mark = _SIGN + token.encode()
        self._held = b""

    def feed(self, data: bytes) -> Iterator[bytes | tuple[str, int]]:
        """Pieces of output, and each mark as its letter and number."""
        data, size = self._held + data, len(self._mark) + _TAIL
        while (at := data.find(self._mark)) >= 0 and len(data) >= at + size:
            if at:
                yield data[:at]
            tail, data = data[at + size - _TAIL : at + size], data[at + size :]
            yield chr(tail[0]), int(tail[1:]) if tail[1:].isdigit() else 0
        at = data.rfind(_SIGN, max(0, len(data) - size + 1))
        begun = at >= 0 and self._mark.startswith(data[at : at + len(self._mark)])
        data, self._held = (data[:at], data[at:]) if begun else (data, b"")
        if data:
            yield data
