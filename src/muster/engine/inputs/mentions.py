"""What a script or a config file names, as far as its text shows."""

from __future__ import annotations

import contextlib
import json
import re

from muster import backends
from muster.agent.probes.file_types import CONFIGS, PROSE, SCRIPTS

LISTS_FOLDERS = "*"
IS_MUSTERS = "!"  # an experiment or cluster file

_SUFFIXES = "|".join(suffix[1:] for suffix in (*SCRIPTS, *PROSE, "-yaml", "-yml", "-log", "-out"))
_SUFFIX = re.compile(rf"\.(?:{_SUFFIXES})(?![\w(.])")
_STEM = re.compile(r"[\w.-]*\Z")
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_IMPORT = re.compile(r"(?m)(?:^|;|: )[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|.*)")
_MODULE = re.compile(r"""(?: -m +|import_module\(["']|__import__\(["'])([\w.]+)""")
_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)\s*["']|getenv\(\s*["']|oc\.env:)(\w+)""")
_LISTING = ("listdir", "glob", "walk", "iterdir", "scandir", "iter_modules")
_TOP_KEY = re.compile(r"(?m)^(\w+):(.*)")
# The controller travels without the parser of these files, so it has their keys here,
# but for those of the backends.
MUSTER_KEYS = re.compile(
    "name|cluster|nodes|ranks_per_node|launcher|workdir|sync|container|before|run|after|"
    "model|params|sweep|variants|exclude|repeat|metrics|collect|expect|allow_failure|timeout|"
    "hang_timeout|host_timeout|reuse|retries|spares|parallel|resubmit|on_finish|inputs|secrets|"
    "pre_setup|modules|conda|venv|env|pass_env|setup|"
    "hosts|hostfile|ssh|network|storage|checks|prepare"
)


def mentions(name: str, content: bytes) -> list[str]:
    """Files by their last name, or by their suffix alone where the text makes the name up;
    modules as `import NAME`; variables as `$NAME`; and the two marks above."""
    if not name.endswith((*SCRIPTS, *CONFIGS)):
        return []
    text = _COMMENT.sub("", content.decode(errors="replace"))
    if name.endswith((".yaml", ".yml")) and _is_musters(text):
        return [IS_MUSTERS]
    found = {_file_name(text, match) for match in _SUFFIX.finditer(text)}
    modules = " ".join([*map(" ".join, _IMPORT.findall(text)), *_MODULE.findall(text)])
    found.update(f"import {module}" for module in re.findall(r"\w+", modules))
    found.update(f"${variable}" for variable in _VARIABLE.findall(text))
    if any(word in text for word in _LISTING):
        found.add(LISTS_FOLDERS)
    return sorted(found - {name.rpartition("/")[2]})


def _is_musters(text: str) -> bool:
    keys = dict(_TOP_KEY.findall(text))
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        keys = dict(json.loads(text))
    is_command = re.match(r"\s*([|>]|\S+\s+\S)", str(keys.get("run", "")))
    others = {key for key in keys if not MUSTER_KEYS.fullmatch(key)}
    names_hosts = others or keys.keys() & {"hosts", "hostfile"}
    return bool(is_command or names_hosts) and others <= set(backends.names())


def _file_name(text: str, suffix: re.Match[str]) -> str:
    stem = _STEM.search(text[max(0, suffix.start() - 100) : suffix.start()])
    return (stem[0] if stem else "") + suffix[0]
