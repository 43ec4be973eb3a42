"""Giving every node one and the same image: by a copy, a pull, or whichever will do."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from muster.agent.relay_packets import Source
from muster.core.errors import HostError, InputError
from muster.core.hostlist import fold
from muster.fleet.fleet import fan_out
from muster.provision.here import this_machine
from muster.provision.images.archive import Archive
from muster.provision.images.cargo import Images, saved_by
from muster.provision.images.engine import (
    Engine,
    Image,
    describe_groups,
    find_engine,
    group_by_image,
)
from muster.provision.programs import follow
from muster.provision.relay.broadcast import broadcast
from muster.provision.relay.cargo import Remote, Setting

UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Placed:
    image: Image
    how: str = UNCHANGED

    @property
    def changed(self) -> bool:
        return self.how != UNCHANGED


Outcomes = dict[str, Placed | HostError]


@contextlib.asynccontextmanager
async def own_engine() -> AsyncIterator[Engine | HostError]:
    """The engine of the controller's machine, or why there is none."""
    async with contextlib.AsyncExitStack() as stack:
        found: Engine | HostError
        try:
            found = await find_engine(await stack.enter_async_context(this_machine()))
        except HostError as error:
            found = error
        yield found


class Spread:
    """Each way of spreading leaves an entry for every engine in `outcomes`."""

    def __init__(self, engines: Sequence[Engine], setting: Setting) -> None:
        self.outcomes: Outcomes = {}
        self._engines = {engine.name: engine for engine in engines}
        self._setting = setting

    async def copy(self, tag: str, origin: Engine) -> None:
        """Raises HostError if `origin` lacks the image."""
        if not (image := await origin.image(tag)):
            raise _unknown(origin.name, tag)
        if "@" in tag:
            advice = "An engine forgets the digest in a copy. Pull it, or give it a tag first."
            raise HostError(origin.name, f"cannot pass on {tag}", advice, "environment")
        if origin.name in self._engines:
            self.outcomes.setdefault(origin.name, Placed(image))
        await self._deliver({tag: image}, saved_by(origin, tag), origin.name)

    async def load(self, archive: Archive) -> None:
        await self._deliver(archive.images, archive, archive.path.name)

    async def copy_from_any(self, tag: str) -> None:
        """From this machine, or else from the hosts if they agree. Raises MusterError."""
        if await self._copy_from_here(tag):
            return
        groups = group_by_image(await self._look(tag))
        if len(groups) > 1:
            raise InputError(f"{tag} differs: {describe_groups(groups)}. Choose one with --from.")
        if groups:
            await self.copy(tag, self._engines[groups[0][1][0]])
        self._fail_the_rest(tag)

    async def pull(self, tag: str, once: bool = False) -> None:
        """Those that cannot pull get a copy from one that can, be it this machine."""
        before = await self._look(tag)
        engines = self._waiting()[:1] if once else self._waiting()
        if not engines:
            return
        self._setting.note(f"Pulling {tag} on {fold(engine.name for engine in engines)}.")
        results = await fan_out(_pull(engine, tag) for engine in engines)
        refusals = {error.host: error for error in results if isinstance(error, HostError)}
        pulled = {e.name: i for e, i in zip(engines, results, strict=True) if isinstance(i, Image)}
        if groups := group_by_image(pulled):
            image, hosts = groups[0]
            for name in hosts:
                how = UNCHANGED if image.same_as(before[name]) else "pulled"
                self.outcomes[name] = Placed(pulled[name], how)
            if self._waiting() and "@" not in tag:
                await self._pass_on(tag, self._engines[hosts[0]], refusals)
        elif "@" not in tag and not engines[0].node.host.local:
            async with own_engine() as here:
                if isinstance(here, Engine):
                    with contextlib.suppress(HostError):  # the hosts' own reasons say more
                        await self.pull_on(tag, here)
        self.outcomes = refusals | self.outcomes
        self._fail_the_rest(tag)

    async def pull_on(self, tag: str, engine: Engine) -> None:
        """Raises HostError if that engine cannot pull."""
        self._setting.note(f"Pulling {tag} on {engine.name}.")
        before, image = await engine.image(tag), await _pull(engine, tag)
        if engine.name in self._engines and not image.same_as(before):
            self.outcomes[engine.name] = Placed(image, "pulled")
        await self.copy(tag, engine)

    async def ensure(self, tag: str, dry_run: bool = False) -> None:
        """An image that is there is never replaced, so a tag that differs is an error."""
        images = await self._look(tag)
        groups = group_by_image(images)
        for rank, (_, hosts) in enumerate(groups):
            for name in hosts:
                image = images[name]
                assert image
                self.outcomes[name] = differing(name, tag, groups) if rank else Placed(image)
        if not self._waiting():
            return
        if len(groups) > 1:
            self.outcomes.update({e.name: differing(e.name, tag, groups) for e in self._waiting()})
        elif dry_run:
            how = f"copied from {groups[0][1][0]}" if groups else "pulled or copied"
            self.outcomes.update({e.name: Placed(Image(""), how) for e in self._waiting()})
        elif groups and "@" not in tag:
            await self.copy(tag, self._engines[groups[0][1][0]])
        elif "@" in tag or not await self._copy_from_here(tag):
            await self.pull(tag)

    def _waiting(self) -> list[Engine]:
        return [engine for name, engine in self._engines.items() if name not in self.outcomes]

    async def _look(self, tag: str) -> dict[str, Image | None]:
        engines, images = self._waiting(), {}
        for engine, found in zip(
            engines, await fan_out(e.image(tag) for e in engines), strict=True
        ):
            if isinstance(found, HostError):
                self.outcomes[engine.name] = found
            else:
                images[engine.name] = found
        return images

    async def _copy_from_here(self, tag: str) -> bool:
        async with own_engine() as here:
            if isinstance(here, HostError) or not await here.image(tag):
                return False
            await self.copy(tag, here)
        return True

    async def _pass_on(self, tag: str, origin: Engine, refusals: Mapping[str, HostError]) -> None:
        if refusals:
            first = next(iter(refusals.values()))
            self._setting.note(f"{first.host} {first.problem}. Passing it on to {fold(refusals)}.")
        await self.copy(tag, origin)

    async def _deliver(self, wanted: Mapping[str, Image], source: Source | Remote, of: str) -> None:
        engines = self._waiting()
        setting, news = self._setting, f"Copying {', '.join(wanted)} from {of}."
        cargo = Images(engines, wanted, source, lambda: setting.note(news))
        from_node = isinstance(source, Remote) and not source.node.host.local
        errors = await broadcast([engine.node for engine in engines], cargo, setting, from_node)
        for node in (engine.node for engine in engines):
            how = "tagged" if node in cargo.tagged else UNCHANGED
            how = f"copied from {of}" if node in cargo.loaded else how
            self.outcomes[node.name] = errors.get(node) or Placed(next(iter(wanted.values())), how)

    def _fail_the_rest(self, tag: str) -> None:
        self.outcomes.update({e.name: _unknown(e.name, tag) for e in self._waiting()})


async def _pull(engine: Engine, tag: str) -> Image:
    done = await follow(engine.node, engine.argv("pull", "-q", tag))
    if not done.status and (image := await engine.image(tag)):
        return image
    said = " / ".join(done.tail[-1:]).rstrip(".") or f"exit status {done.status}"
    advice = "Check its name, or use `muster image build` or `muster image copy`."
    raise HostError(engine.name, f"cannot pull the image {tag}: {said}", advice, "environment")


def differing(
    host: str, tag: str, groups: Sequence[tuple[Image, list[str]]], cure: str = ""
) -> HostError:
    cure = cure or f"muster image copy {tag} --from {groups[0][1][0]}"
    problem = f"does not agree with the others on the image {tag}: it is {describe_groups(groups)}"
    advice = f"Make them the same, as with `{cure}`."
    return HostError(host, problem, advice, "environment")


def _unknown(host: str, tag: str) -> HostError:
    advice = "Check its name with `muster image list`, or use `muster image build` or `pull`."
    return HostError(host, f"has no image {tag}", advice, "environment")
