"""`--library`: a variant for each, whose runs fail unless that library did the work."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from muster.api.bench.experiment import literal, variables
from muster.core.errors import InputError
from muster.core.shell import quote_path

# The loader only warns of a file that it cannot preload. `grep` is given the same ones, so its own
# map shows which were loaded. A file with no collectives in it, such as an allocator, need only
# be loaded.
_PRELOADED = """\
test -r "$library" || { echo "cannot read the library $library" >&2; exit 1; }
grep -qF "$(readlink -f "$library")" /proc/self/maps ||
  { echo "the loader cannot load the library $library" >&2; exit 1; }
if basename "$library" | grep -q ccl || grep -aqE '[nh]ccl(CommInitRank|AllReduce)' "$library"
then wanted="$wanted $library"; fi
"""
_SEARCHED = """\
test -d "$folder" || { echo "there is no folder $folder" >&2; exit 1; }
if ls "$folder" | grep '^lib[nrh]ccl[.]so' >/dev/null; then searched="$searched $folder"; fi
"""
# A program that has NCCL linked in, or that names another by its path, loads the library and never
# calls it. glibc's loader logs each function that it finds for one file in another, once.
_WATCH = """\
if [ -n "$wanted$searched" ]; then
  bindings=$(mktemp -d)
  trap 'rm -rf "$bindings"' EXIT
  export MUSTER_LIBRARY="$wanted$searched" LD_DEBUG=bindings LD_DEBUG_OUTPUT="$bindings/ld"
fi
"""
_PROVE = r"""
unset LD_DEBUG
[ -n "$wanted$searched" ] || exit 0
called=$(find "$bindings" -type f -exec grep -ahE 'symbol .[nh]ccl[A-Z]' {} + |
  sed -n -e '/file \(.*\) \[[0-9]*\] to \1 \[/d' -e 's/.*\] to \(.*\) \[[0-9]*\]: .*/\1/p' |
  sort -u) || true
served() {
  for file in $called; do
    if [ "$file" -ef "$1" ] || [ "$(dirname "$file")" -ef "$1" ]; then return 0; fi
  done
  return 1
}
unused() {
  echo "the program did not use the library $1, so these figures are not that library's." \
    "It called ${called:-no shared NCCL: link it dynamically}." >&2
  exit 1
}
for library in $wanted; do
  served "$library" || unused "$library"
  echo "# collectives from $library"
done
for folder in $searched; do
  if served "$folder"; then echo "# collectives from $folder"; exit 0; fi
done
[ -n "$wanted" ] || unused "in$searched"
"""


def library_variants(libraries: Sequence[str], run: str) -> dict[str, Any]:
    """A variant for each `NAME [LIBRARY.so]... [VARIABLE=VALUE]...`."""
    variants: dict[str, Any] = {}
    for text in libraries:
        try:
            name, *words = shlex.split(text)
        except ValueError:
            name, words = "=", []
        if "=" in name or "/" in name or name in variants:
            example = "--library stock --library 'ours /opt/ours/libnccl.so NCCL_ALGO=Ring'"
            message = f'"{text}" must begin with a name of its own, as in {example}.'
            raise InputError(message, "--library")
        variants[name] = _variant(words, run)
    return {"variants": variants} if variants else {}


def _variant(words: Sequence[str], run: str) -> dict[str, Any]:
    files = [word for word in words if not word.partition("=")[0].isidentifier()]
    settings = [word for word in words if word not in files]
    env: dict[str, Any] = variables(settings, "--library")
    given = dict(word.split("=", 1) for word in settings)
    files += re.findall("[^: ]+", given.get("LD_PRELOAD", ""))
    folders = re.findall("[^:]+", given.get("LD_LIBRARY_PATH", ""))
    if any(re.search(r"[\s:*?\[]", on_node(path)) for path in (*files, *folders)):
        raise InputError("a library's path cannot hold a space, a colon, *, ? or [.", "--library")
    if not files and not folders:
        return {"env": env, "run": run}
    if files:
        env["LD_PRELOAD"] = {"prepend": [literal(on_node(file)) for file in files]}
    if folders:
        env["LD_LIBRARY_PATH"] = {"prepend": [literal(on_node(folder)) for folder in folders]}
    checks = [f"library={node_path(file)}\n{_PRELOADED}" for file in files]
    checks += [f"folder={node_path(folder)}\n{_SEARCHED}" for folder in folders]
    return {"env": env, "run": "".join(["wanted= searched=\n", *checks, _WATCH, run, _PROVE])}


def on_node(path: str) -> str:
    return path if path.startswith("~/") else os.path.abspath(path)


def node_path(path: str) -> str:
    """As shell text."""
    return literal(quote_path(on_node(path)))
