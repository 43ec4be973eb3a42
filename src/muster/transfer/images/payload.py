"""Images as the relay's payload: `save` at one end, and `load` on each node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from muster.agent.runtime import programs
from muster.agent.transfer.relay.packets import Source
from muster.core.errors import HostError
from muster.fleet.node import Node
from muster.transfer.images.engine import Engine, Image, is_id
from muster.transfer.relay.payload import RemoteSource, Spec, spec


class Images:
    """`wanted` has the image that each tag is to name."""

    def __init__(
        self,
        engines: Sequence[Engine],
        wanted: Mapping[str, Image],
        source: Source | RemoteSource,
        on_start: Callable[[], None],
    ) -> None:
        self.tagged: set[Node] = set()
        self.loaded: set[Node] = set()
        self._engines = {engine.node: engine for engine in engines}
        self._wanted, self._source, self._on_start = wanted, source, on_start
        self._size = max(1, *(image.size for image in wanted.values()))

    async def need(self, node: Node, deliveries: int) -> int:
        """It is asked again after each delivery, and so is also the final check."""
        engine = self._engines[node]
        for tag, image in self._wanted.items():
            found = await engine.image(tag)
            # By its id: it may have another tag, as it has after a load from the other engine.
            if not image.same_as(found) and not is_id(tag) and await engine.image(image.id):
                await engine.ask("tag", image.id, tag)
                self.tagged.add(node)
                found = await engine.image(tag)
            if image.same_as(found):
                continue
            if not deliveries:
                return self._size
            have = found.short if found else "no image"
            problem = f"has {have} as {tag} after the copy, and not {image.short}"
            advice = "Was the tag moved meanwhile? Copy it again."
            raise HostError(node.name, problem, advice, "environment")
        if deliveries:
            self.loaded.add(node)
        return 0

    def sink(self, node: Node) -> Spec:
        engine = self._engines[node]
        return spec(programs.Input, argv=engine.argv("load", "-q"), what=f"{engine.runtime} load")

    def source(self, order: Sequence[Node]) -> tuple[Source | RemoteSource, int]:
        self._on_start()
        return self._source, self._size


def saved_by(engine: Engine, tag: str) -> RemoteSource:
    what = f"{engine.runtime} save"
    return RemoteSource(
        engine.node, spec(programs.Output, argv=engine.argv("save", tag), what=what)
    )
