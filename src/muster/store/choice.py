"""The runs that a user names on the command line."""

from __future__ import annotations

import re

from muster.core.errors import InputError
from muster.core.manifest import param_text
from muster.core.record import RunRecord
from muster.store.files import Store, read_record


def chosen_runs(store: Store, choice: str) -> list[RunRecord]:
    """`choice` is an id, its start, parameters as in `lr=0.1,seed=2`, or a folder's name under
    superseded/. Raises InputError if it names none."""
    if "=" in choice:
        wanted = dict(re.findall(r"(\w+)=(.*?)(?=[, ]+\w+=|$)", choice))
        records = (store.load(path.name) for path in sorted(store.root.glob("runs/*")))
        found = [record for record in records if record and _has(record, wanted)]
    else:
        shelf = "superseded" if "-" in choice else "runs"
        paths = (p for p in sorted(store.root.glob(f"{shelf}/*")) if p.name.startswith(choice))
        found = [record for record in map(read_record, paths) if record and choice]
    if not found:
        raise InputError(f'no run is "{choice}". `muster status` lists the runs.', "--run")
    return found


def _has(record: RunRecord, wanted: dict[str, str]) -> bool:
    given = {"repeat": record.run.repeat, **record.params}
    return all(n in given and _same(param_text(given[n]), text) for n, text in wanted.items())


def _same(one: str, other: str) -> bool:
    try:
        return one == other or float(one) == float(other)
    except ValueError:
        return False
