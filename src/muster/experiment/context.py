"""What all of an experiment's attempts share."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping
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

    @functools.cached_property
    def note_once(self) -> Callable[[str], None]:
        return functools.cache(self.observer.note)
