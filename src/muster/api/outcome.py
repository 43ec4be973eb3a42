"""What the functions' results have in common."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from muster.core.errors import HostError

T = TypeVar("T")


class Outcome(abc.ABC):
    @property
    @abc.abstractmethod
    def exit_status(self) -> int:
        """That of the command."""

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]:
        """The document that --json prints."""

    @abc.abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """A table, as `pandas.DataFrame` and `csv.DictWriter` take it."""

    @abc.abstractmethod
    def _brief(self) -> str: ...

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._brief()}>"


@dataclass(frozen=True, repr=False)
class Transfer(Outcome, Generic[T]):
    """What became of each host, in the cluster's order, when something was put on all of them."""

    hosts: dict[str, T | HostError]
    describe: Callable[[T], dict[str, Any]]
    about: dict[str, Any]

    @property
    def exit_status(self) -> int:
        return int(any(isinstance(one, HostError) for one in self.hosts.values()))

    def to_json(self) -> dict[str, Any]:
        hosts = {
            name: {"status": "failed", "error": str(one)}
            if isinstance(one, HostError)
            else {**self.describe(one), "error": None}
            for name, one in self.hosts.items()
        }
        return {**self.about, "hosts": hosts}

    def rows(self) -> list[dict[str, Any]]:
        return host_rows(self.to_json()["hosts"])

    def _brief(self) -> str:
        return tally(row["status"] for row in self.rows())


def host_rows(hosts: Mapping[str, Mapping[str, Any]]) -> list[dict[str, Any]]:
    columns = dict.fromkeys(name for fields in hosts.values() for name in fields)
    return [{"host": name, **columns, **fields} for name, fields in hosts.items()]


def tally(words: Iterable[str]) -> str:
    return ", ".join(f"{number:,} {word}" for word, number in Counter(words).items()) or "nothing"
