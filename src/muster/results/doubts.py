"""Signs that a job which exited 0 did not do what was asked of it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from muster.core import debug
from muster.core.errors import InputError
from muster.core.manifest import Run
from muster.core.text import decode, read_text
from muster.results.sheet import Sheet

_TOTALS = ("steps", "total_steps", "max_steps")
_START, _END = 1 << 18, 1 << 16  # the bytes of a log in which a rank introduces itself
_WORLD = re.compile(
    r"(\w{1,20}[ _-])?(?:\brank[ =:#]{0,9}\d{1,9}(?: out of | of | ?/ ?)"
    r"|world(?:[ _-]?size)?['\"]?(?:[ =:.]{0,60}[=:] ?|(?<=size) )|parameters on )(\d{1,9})\b",
    re.IGNORECASE,
)
_GLOO = re.compile(r"is connected to (\d{1,9}) peer ranks")
_A_GROUP = re.compile(r"local|node|group|parallel|\b[tdpce]p\b|_[tdpce]p|^[tdpce]p_", re.IGNORECASE)
_SCRIPT = re.compile(r"[\w./-]{1,300}\.(?:sh|bash)\b")
# Not an indented one, which is mostly for when the script is started by hand, with no $RANK.
_TORCHRUN = re.compile(
    r"(?m)^(?![ \t])[^#\n]*?\b(?:torchrun|torch\.distributed\.(?:run|launch))\b(.*)"
)
_NODES = re.compile(r"(?:--nnodes|PET_NNODES)[= ]+['\"]?([^\s'\"]+)")
_OPTIONS_IN_A_VARIABLE = re.compile(r"\s+(?:--\S+=\S+\s+)*\"?\$")


def stopped_early(sheet: Sheet) -> str | None:
    if sheet.format == "hf-trainer" and "train_runtime" not in sheet.numeric:
        return "it printed no final summary, so it may have stopped before its last step"
    every, counted, total = deque[float](maxlen=2), deque[float](maxlen=2), None
    first = None
    for batch in sheet.batches():
        totals = next((batch[name] for name in _TOTALS if name in batch), ())
        for step, given in zip_longest(batch.get("step", ()), totals):
            if isinstance(step, float):
                first = step if first is None else first
                every.append(step)
                if isinstance(given, float):
                    counted.append(step)
                    total = given
    # Where the steps come with their total, a line without it is of another loop, as an evaluation.
    recent = counted if len(counted) > 1 else every
    if total is None:
        return None
    # A job may print only every tenth step, and may count from 0.
    interval = max(1, recent[-1] - recent[0])
    if recent[-1] + interval > total - (first == 0):
        return None
    return f"it stopped before its last step, at step {recent[-1]:,.0f} of {total:,.0f}"


def separate_worlds(
    run: Run, logs: Sequence[Path], torchrun_nodes: Mapping[str, int]
) -> str | None:
    """By the torchruns that the nodes saw, by what the ranks say of themselves, or else by their
    script: the nodes may miss a torchrun that is brief, or in a container."""
    if max(torchrun_nodes.values(), default=0) > 1:
        return None
    sizes = [_world_size(log) for log in logs]
    largest = max(sizes)
    if len(torchrun_nodes) > 1:
        sign = "each node ran a torchrun for one node"
    elif largest >= run.world_size or largest > run.ranks_per_node:
        return None
    elif all(sizes):
        sign = f"each log speaks of a world of {largest}"
    elif _starts_one_node(run):
        sign = "each of them starts a torchrun for one node"
    else:
        return None
    return (
        f"its {run.world_size} ranks never formed one world: {sign}. Start the training program "
        "itself in `run`, or use `launcher: node` and give torchrun --nnodes and --node-rank"
    )


def _world_size(log: Path) -> int:
    """The largest that the log speaks of, or 0."""
    with log.open("rb") as file:
        data = file.read(_START)
        file.seek(max(len(data), log.stat().st_size - _END))
        text = decode(data + file.read(_END)).lower()
    if "rank" not in text and "world" not in text:
        return 0
    lines = (line for line in text.split("\n") if "rank" in line or "world" in line)
    claims = (claim for line in lines for claim in _WORLD.findall(line[:2000]))
    sizes = [int(size) for before, size in claims if not _A_GROUP.search(before)]
    return max([0, *sizes, *(int(peers) + 1 for peers in _GLOO.findall(text))])


def _starts_one_node(run: Run) -> bool:
    texts = [run.command]
    for name in _SCRIPT.findall(run.command):
        with debug.suppress(InputError):  # only the nodes may have it
            texts.append(read_text(Path(run.workdir, name), "script", limit=1 << 20))
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join(texts)).replace("\\\n", " ")
    calls, nodes = _TORCHRUN.findall(text), set(_NODES.findall(text))
    if not calls or not nodes <= {"1", "1:1"}:
        return False
    return all(nodes or "--standalone" in c or not _OPTIONS_IN_A_VARIABLE.match(c) for c in calls)
