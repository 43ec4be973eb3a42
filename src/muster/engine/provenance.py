"""What one attempt reads: recording it, and telling what did not stay as it was."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import enum
from collections.abc import Sequence

from muster.agent.probes import file_types
from muster.agent.transfer import copies
from muster.core import debug
from muster.core.codec import digest
from muster.core.errors import HostError
from muster.core.hostlist import fold
from muster.core.manifest import Run
from muster.core.record import Attempt, Code, RunRecord
from muster.engine.code import CodeCopy
from muster.engine.context import Context
from muster.engine.inputs import checkpoints
from muster.engine.inputs.archive import Tree, is_frozen
from muster.engine.inputs.changes import Change, awaited, for_training, listed
from muster.engine.inputs.nodes import PYTHON, NodeStates, State, is_in_place
from muster.engine.inputs.sources import is_absolute
from muster.engine.storage import Layout
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.results.parsed_run import load_parsed_run
from muster.transfer.relay.payload import TransferContext

_MEANWHILE = "changed while this run was going on."


class _Phase(enum.Enum):
    BEFORE_JOB = enum.auto()
    JOB = enum.auto()
    AFTER_JOB = enum.auto()


class Provenance:
    """Its public methods are called in the order in which they stand."""

    def __init__(
        self, context: Context, record: RunRecord, attempt: Attempt, nodes: Sequence[Node]
    ) -> None:
        self.copy = CodeCopy(context, record, nodes)
        self._context, self._record, self._attempt, self._nodes = context, record, attempt, nodes
        self._run, self._tracker = record.run, context.tracker
        self._inputs = context.frozen[record.id]
        self._edits: list[Change] = []  # of the controller's files, since they were frozen
        self._phase = _Phase.BEFORE_JOB
        self._on_nodes = NodeStates(None, {})  # as they were last seen
        self._in_place = self._has_code = True
        self._old_checkpoints = checkpoints.Watch()
        self._outputs: set[str] = set()  # that were known before the job
        self._wrote = False  # the job, among its inputs

    async def look(self) -> None:
        """Before any step. The job's Python is asked meanwhile, if nothing is still to change it
        and its environment runs none of the user's commands, which could write files."""
        run = self._run
        waits = run.before or run.sync or any(e.pre_setup or e.setup for e in run.environment)
        asking = [] if waits else [self._context.node_inputs.python(run, self._nodes[0])]
        await on_all([*asking, self._look_at_files()])

    async def _look_at_files(self) -> None:
        context, run = self._context, self._run
        unseen = await context.node_inputs.unseen(run, self._nodes)
        left_out = context.node_inputs.left_out(run, unseen)
        self._inputs = dataclasses.replace(self._inputs, unseen=left_out)
        self._in_place = is_in_place(run, unseen)
        self._has_code = not self._in_place or self._tracker.locator.reads(run).home not in unseen
        # Jobs that run beside this one may have written files since they were last listed.
        await self._read_edits(jobs_ran=bool(context.watching))
        context.watching.add(self)
        targets = self._tracker.locator.reads(run).targets
        await asyncio.to_thread(self._tracker.outputs.open_window, self._inputs.trees, targets)

    async def after_local_steps(self) -> None:
        steps_done = self._tracker.after_local_steps
        self._inputs = await asyncio.to_thread(steps_done, self._run, self._inputs, self._edits)
        await self._read_edits(jobs_ran=False)

    async def place_code(self, layout: Layout, setting: TransferContext) -> Run:
        """The run as it is to run on the nodes. Raises HostError."""
        began_in_copy = any(one.inputs and one.inputs.copy for one in self._record.attempts)
        if self._in_place and not (
            self._has_code and (began_in_copy or self._can_undo(self._edits))
        ):
            return self._run
        run = dataclasses.replace(self._run, sync=None) if self._in_place else self._run
        return await self.copy.make(run, self._inputs, self._edits, layout, setting)

    async def must_move(self, once_ran: bool) -> bool:
        """After the steps on the nodes: whether they ran in a folder that has been edited since."""
        new = await self._read_edits()
        if self.copy.dest or not self._has_code or not self._can_undo(new):
            return False
        if once_ran:
            self._warn("changed while a `once` step ran. The job has the old version.", new)
        return True

    async def begin(self, run: Run, run_dirs: Sequence[str], training: bool) -> Run:
        """Just before the job. `run` is as `place_code` gave it. Raises HostError."""
        record, node_inputs = self._record, self._context.node_inputs
        python = await node_inputs.python(self._run, self._nodes[0], run)
        survey = await node_inputs.survey(self._run, self._nodes, self._inputs, python)
        self._on_nodes, self._phase = survey, _Phase.JOB if training else _Phase.AFTER_JOB
        if training:
            nodes = await asyncio.to_thread(node_inputs.stored, survey)
            own_copy = self.copy.dest if self.copy.is_own else None
            inputs = dataclasses.replace(self._inputs, python=python, nodes=nodes, copy=own_copy)
            if not self._has_code:  # the controller's checkout did not make the result
                inputs = dataclasses.replace(inputs, commit=None, dirty=None)
            await self._check_earlier_attempts(survey, run_dirs)
            self._attempt.inputs = inputs
            self._attempt.warnings += inputs.warnings
            record.code = Code(
                digest([inputs.trees, inputs.unseen])[:16], inputs.commit, inputs.dirty
            )
            since = await asyncio.to_thread(node_inputs.since_first_run, self._run, inputs, survey)
            self._warn("changed after this command's first run began.", since)
            self._warn("changed after the command began, and cannot be frozen.", self._reaching())
            self._outputs = set(self._tracker.outputs.own)
            old = (name for name in record.old_checkpoints if name not in record.checkpoints)
            self._old_checkpoints = checkpoints.Watch(map(self._tracker.locator.path, old))
        return await self.copy.with_own_imports(run, python)

    async def job_ended(self, passed: bool = True) -> None:
        """The job has read all that it will. Its steps may still write files."""
        read = [Change(self._tracker.locator.name(path)) for path in self._old_checkpoints.end()]
        self._warn(
            "is left from the result that this one replaces, and the job may have read it.", read
        )
        at_start, known = self._on_nodes, self._reaching()
        before = at_start.states
        on_nodes = await self._look_again()
        self._phase = _Phase.AFTER_JOB
        self._warn(_MEANWHILE, [change for change in self._reaching() if change not in known])
        self._warn(_MEANWHILE, on_nodes)
        silent = before.keys() - self._on_nodes.states.keys()
        if silent and passed:  # otherwise the next attempt is held against this one
            self._attempt.warnings.append(
                f"{fold(sorted(silent))} did not answer after the job, so files and packages "
                f"there may have {_MEANWHILE}"
            )
        self._attempt.left_files = True  # unless the nodes can tell that it left none
        if not (self._wrote or any(before[host].keys() - {PYTHON} for host in silent)):
            with debug.suppress(HostError):
                self._attempt.left_files = await self.copy.has_new_files()
        added = await asyncio.to_thread(self._added_by_people, at_start)
        self._warn("appeared while this run was going on, and the job may have read it.", added)

    async def end(self, passed: bool, timeout: float | None) -> None:
        """However the job and its steps ended."""
        if self not in self._context.watching:
            return
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._finish(passed), timeout)
        finally:
            self._context.watching.discard(self)
            if not self._context.watching:
                self._tracker.outputs.close_window()

    async def _finish(self, passed: bool) -> None:
        if self._phase is _Phase.JOB:
            await self.job_ended(passed)
        else:  # what the steps wrote is no input either
            await self._look_again()
        await self.copy.tidy()
        if copy := await self.copy.untouched():
            # A record that still named it would lay claim to what the next job writes there.
            if (inputs := self._attempt.inputs) and inputs.copy == copy.dest:
                self._attempt.inputs = dataclasses.replace(inputs, copy=None)
                await asyncio.to_thread(self._context.store.save, self._record)
            self._context.code_sync.untouched.put(copy)

    async def _look_again(self) -> list[Change]:
        """Here and on the nodes at once. Returns the edits on those that answer."""
        before = self._on_nodes
        nodes = [node for node in self._nodes if node.name in before.states and not node.lost]
        _, states = await asyncio.gather(self._read_edits(), self._states(nodes))
        after = self._on_nodes = NodeStates(before.python, states)
        edits, wrote = self._context.node_inputs.edits(self._run, self._inputs, before, after)
        self._wrote |= wrote
        return edits

    async def _states(self, nodes: Sequence[Node]) -> dict[str, State]:
        """Of those that answer. One that fails must not hide the edits on the others."""
        if not nodes:
            return {}
        survey = self._context.node_inputs.survey
        with debug.suppress(HostError):
            return (await survey(self._run, nodes, self._inputs, self._on_nodes.python)).states
        each = await on_all(self._states([node]) for node in nodes) if len(nodes) > 1 else []
        return {host: state for states in each for host, state in states.items()}

    async def _read_edits(self, jobs_ran: bool = True) -> list[Change]:
        """Returns those that are new since the last call."""
        known, away = set(self._edits), bool(self.copy.dest)
        self._edits, wrote = await asyncio.to_thread(
            self._tracker.edits, self._run, self._inputs, jobs_ran, away
        )
        if self._phase is _Phase.JOB and wrote:
            self._wrote = True
            self._record.checkpoints = checkpoints.among({*self._record.checkpoints, *wrote})
        return [change for change in self._edits if change not in known]

    def _added_by_people(self, before: NodeStates) -> list[Change]:
        """From here on these are inputs, so the runs that lacked them are not reused."""
        outputs = self._tracker.outputs
        if not (new := set(outputs.own) - self._outputs):
            return []
        tree = self._tracker.tree(self._inputs) or Tree()
        parts = (part for state in before.states.values() for part in state.values())
        files = {n: f for part in parts for n, f in part.items() if n not in self._outputs}
        tree = dataclasses.replace(tree, files=files | tree.files)
        names = awaited(new, tree, self._tracker.locator.reads(self._run))
        return [Change(name) for name in outputs.disown(names)]

    def _can_undo(self, edits: Sequence[Change]) -> bool:
        """Whether the frozen copy would keep one of them from the job. New data is no reason to
        leave the folder."""
        files = (self._tracker.tree(self._inputs) or Tree()).files
        return any(
            file_types.is_source(one.name) and not is_absolute(one.name)
            if one.how == "new"
            else is_frozen(files.get(one.name, ""))
            for one in edits
        )

    def _reaching(self) -> list[Change]:
        """The edits that the job may have read."""
        tree, reads = (
            self._tracker.tree(self._inputs) or Tree(),
            self._tracker.locator.reads(self._run),
        )
        edits = for_training(self._edits, tree, tree, reads)
        return self.copy.unfrozen(self._run, tree, edits) if self.copy.dest else edits

    async def _check_earlier_attempts(self, survey: NodeStates, run_dirs: Sequence[str]) -> None:
        context, run = self._context, self._run
        if not (earlier := [one for one in self._record.attempts[:-1] if one.master]):
            return
        changes: list[Change] = []
        for old in filter(None, (attempt.inputs for attempt in earlier)):
            changes += await asyncio.to_thread(self._tracker.changes, run, old, self._inputs)
            changes += context.node_inputs.changes(run, old, survey, any_host=False)
        calls = (n.call(copies.is_empty, f) for n, f in zip(self._nodes, run_dirs, strict=True))
        empty = [answer is True for answer in await fan_out(calls)]
        findings = load_parsed_run(context.store.folder(run.id))
        # A job that printed a step may have saved it anywhere.
        if (
            not all(empty)
            or any(one.left_files for one in earlier)
            or (findings and findings.steps)
        ):
            self._warn("changed, and the run went on from what it had saved before that.", changes)
        gone = {host.name for host in earlier[-1].hosts} - {node.name for node in self._nodes}
        if not (any(empty) and self._record.sharing == "none"):
            return
        if run.node_image and not context.manifest.clusters[run.cluster].storage:
            # A new node may have the name of the old one.
            if set(earlier[-1].hosts) != {node.host for node in self._nodes}:
                context.observer.note(
                    f"Warning: {run.label} goes on in new nodes, which lack what it had saved, so "
                    "it may start from the beginning. Put `storage` on a volume."
                )
        elif gone:
            context.observer.note(
                f"Warning: {run.label} is unfinished, and goes on without {fold(gone)}. Any "
                f"checkpoint that it has there, in {self._record.run_dir}, is not found on the "
                "other hosts, so it may start from the beginning."
            )

    def _warn(self, what: str, changes: Sequence[Change]) -> None:
        if changes and (text := f"{listed(changes)} {what}") not in self._attempt.warnings:
            self._attempt.warnings.append(text)
