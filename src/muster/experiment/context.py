"""What all of an experiment's attempts share."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.experiment.shipping import Shipping
from muster.experiment.storage import Storage
from muster.results.store import Store


@dataclass(frozen=True)
class Context:
    manifest: Manifest
    secrets: Mapping[str, str]
    store: Store
    storage: Storage
    observer: Observer
    step_turns: asyncio.Lock = field(default_factory=asyncio.Lock)  # for steps on this machine
    shipping: Shipping = field(default_factory=Shipping)
    _told: set[str] = field(default_factory=set)

    def note_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self.observer.note(message)
