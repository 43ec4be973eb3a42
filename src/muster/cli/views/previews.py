"""What --dry-run prints."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import click

from muster.api.experiments import DryRun
from muster.cli.views import differences
from muster.cli.views.output import print_json
from muster.core.codec import to_plain
from muster.core.job import NodeJob, Process
from muster.core.mask import HIDDEN
from muster.core.shell import show_slots
from muster.core.steps import Step
from muster.core.text import count, printable
from muster.engine.inputs.changes import listed
from muster.engine.preview import Preview
from muster.engine.resume import SETTLED, Plan
from muster.launch.defaults import abridged
from muster.launch.processes import PRELUDE, RUN_PRELUDE
from muster.launch.services import ServiceJobs

_MOST_IN_FULL = 3
_MOST_LISTED = 200
_WHY = "  # default: "


def show(planned: DryRun, as_json: bool) -> None:
    """With a scheduler, standard output has the batch script alone, to be submitted."""
    if as_json:
        print_json(planned.to_json())
        return
    scripts = planned.scripts()
    for lines in _paragraphs(list(_thinned(planned))):
        click.echo(printable("\n".join(lines)) + "\n", err=bool(scripts))
    for number, script in enumerate(scripts, start=1):
        heading = f"Job {number} of {len(scripts)} takes {count(len(script.runs), 'run')}."
        by_hand = f" By hand: {script.command} {shlex.quote(script.path)}" if script.path else ""
        click.echo(printable(heading + by_hand), err=True)
        click.echo(script.text)


def _thinned(runs: Iterable[Preview]) -> Iterator[Preview]:
    """To save memory, a run that cannot be shown in full keeps only its first rank."""
    seen = Counter[Plan]()
    for one in runs:
        seen[one.plan] += 1
        if one.job and seen[one.plan] > _MOST_IN_FULL:
            node = replace(one.job.nodes[0], processes=one.job.nodes[0].processes[:1])
            yield replace(one, job=replace(one.job, nodes=(node,)), services=())
        else:
            yield one


def _paragraphs(runs: list[Preview]) -> Iterator[list[str]]:
    if len(runs) <= _MOST_IN_FULL:
        yield from map(_in_full, runs)
        return
    plans = Counter(one.plan.value for one in runs)
    shapes = Counter(_shape(one) for one in runs if one.job)
    tallies = (f"{count(n, 'run')}: {what}" for what, n in (*plans.items(), *shapes.items()))
    yield [f"The sweep has {count(len(runs), 'run')}.", *_indented(tallies)]
    chosen = [one for one in runs if one.plan is not Plan.LEFT]
    if len(chosen) <= _MOST_IN_FULL:
        yield from map(_in_full, chosen)
        return
    first = min(chosen, key=lambda one: (one.job is None, one.plan in SETTLED))
    yield _in_full(first)
    yield list(_the_others(first, [one for one in chosen if one is not first]))
    yield ["To see other runs in full, choose them with --set or --only. --json has them all."]


def _the_others(first: Preview, others: list[Preview]) -> Iterator[str]:
    """Variants can have little in common, so each is held against its own first run."""
    yield "How the others differ, on their first rank:"
    start = first.record.id, _parts(first) if first.job else {}
    bases, left_out = {first.record.run.params.get("variant"): start}, 0
    for number, one in enumerate(others):
        if number >= _MOST_LISTED and not (one.changes or one.record.run.remark):
            left_out += 1
            continue
        yield from _heading(one)
        if one.job and number < _MOST_LISTED:
            variant, parts = one.record.run.params.get("variant"), _parts(one)
            base, theirs = bases.get(variant, start)
            bases.setdefault(variant, (one.record.id, parts))
            lines = list(differences.between(theirs, parts))
            if len(lines) == 1:
                yield from _indented([f"as {base}, but {lines[0]}"])
            else:
                yield from (f"  as {base}" + ", but" * bool(lines), *_indented(lines, 4))
    if left_out:
        yield f"and {count(left_out, 'more run')}"


def _shape(one: Preview) -> str:
    run = one.record.run
    size = f"{count(run.nodes, 'node')} x {count(run.ranks_per_node, 'rank')}"
    return f"{size}, launcher {run.launcher}"


def _heading(one: Preview) -> list[str]:
    run = one.record.run
    lines = [f"run {run.label}: {_shape(one)}; {one.plan.value}"]
    lines += _indented([f"changed: {listed(one.changes)}"] if one.changes else [])
    return lines + _indented([run.remark] if run.remark else [])


def _in_full(one: Preview) -> list[str]:
    run, lines = one.record.run, _heading(one)
    if one.job:
        lines += _indented(f"requires: {p.path or p.command}" for p in run.prerequisites)
        lines += _indented(_step_lines(run.before))
        lines += _indented(line for jobs in one.services for line in _service_lines(jobs))
        for node in one.job.nodes[: run.nodes]:
            lines += [f"  {node.host}:", *_indented(_node_lines(node), 4)]
        lines += _indented(_step_lines(run.after))
    return lines


def _parts(one: Preview) -> dict[str, str]:
    """What the experiment sets, by title. What Muster adds follows from this and the heading."""
    assert one.job
    run, process = one.record.run, one.job.nodes[0].processes[0]
    container = to_plain(run.container or run.node_image) or {}
    parts = {
        "requires": [p.path or p.command for p in run.prerequisites],
        "before": _step_lines(run.before),
        "services": (f"{service}: {show_slots(service.command)}" for service in run.services),
        "container": (f"{key}={value}" for key, value in container.items() if value),
        "folder": [process.cwd],
        "environment": [abridged(process.env[PRELUDE]), *process.secrets],
        "run": [process.argv[-1].removeprefix(RUN_PRELUDE)],
        "after": _step_lines(run.after),
    }
    return {title: "\n".join(lines).replace(run.id, "<id>") for title, lines in parts.items()}


def _step_lines(steps: Iterable[Step]) -> Iterator[str]:
    for step in steps:
        yield f"{step}, on {step.on}{', once' * step.once}:"
        yield from _indented([show_slots(step.command).rstrip("\n")])


def _service_lines(jobs: ServiceJobs) -> Iterator[str]:
    yield f"{jobs.service}:"
    for node in jobs.job.nodes:
        yield from (f"  {node.host}:", *_indented(_node_lines(node), 4))
    if jobs.ready:
        yield "  is ready when this succeeds:"
        yield from _indented([show_slots(jobs.service.ready).rstrip("\n")], 4)


def _node_lines(node: NodeJob) -> Iterator[str]:
    """What all of the node's processes share is said once."""
    if not node.processes:
        yield "nothing is started here"
        return
    first, last = node.processes[0], node.processes[-1]
    variables = [_variables(process) for process in node.processes]
    common = [word for word in variables[0] if all(word in others for others in variables)]
    for title, starter in (("started by:", node.launcher), ("through:", node.inner)):
        if starter:
            yield title
            own = [word for word in _defaults(starter) if word not in common]
            yield from _indented([*own, starter.argv[-1].removeprefix(RUN_PRELUDE)])
    yield f"folder: {first.cwd}"
    yield "environment:"
    yield from _indented(common)
    for process, words in zip(node.processes, variables, strict=True):
        own = [word.partition(_WHY)[0] for word in words if word not in common]
        yield f"rank {process.rank}: " + " ".join([*own, f"> {process.log}"])
    for word in _defaults(first):
        if word not in common:
            yield f"each rank has its own {word.partition('=')[0]}{_WHY}{word.rpartition(_WHY)[2]}"
    yield f"first, as ${PRELUDE}:"
    shared, only = set(abridged(last.env[PRELUDE]).split("\n")), f"  # rank {first.rank} only"
    lines = abridged(first.env[PRELUDE]).split("\n")
    yield from _indented(line + only * (line not in shared) for line in lines)
    *shell, script = first.argv
    yield f"then, under {shlex.join(shell)}:"
    yield from _indented([script.removeprefix(RUN_PRELUDE).rstrip("\n")])


def _variables(process: Process) -> list[str]:
    words = [
        f"{name}={shlex.quote(value)}" for name, value in process.env.items() if name != PRELUDE
    ]
    words += [f"{name}={HIDDEN}" for name in process.secrets]
    return words + _defaults(process)


def _defaults(process: Process) -> list[str]:
    return [
        f"{name}={shlex.quote(value)}{_WHY}{process.reasons[name]}"
        for name, value in process.defaults.items()
    ]


def _indented(texts: Iterable[str], depth: int = 2) -> list[str]:
    return [textwrap.indent(text, " " * depth) for text in texts]
