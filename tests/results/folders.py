"""Results folders, filled as a controller would fill them, with no job started."""

import json

from muster.config.cluster import HostChoice
from muster.config.experiment import Experiment
from muster.core.cluster import Host
from muster.core.record import Attempt, Failure, RunRecord
from muster.report.conclusion import finalize
from muster.results.evaluation import evaluate
from muster.store.files import Store


def filled(folder, output, name="sweep", files=None, amend=None, **keys):
    """`output(**params)` gives a run's log, a log for each rank, a Failure, or a tuple of such
    (log, Failure or None), one for each attempt. `amend(record)` changes a record once it has been
    read. Returns the store, the records and the checks."""
    path = folder / f"{name}.yaml"
    words = "".join(f" {{{{ {axis} }}}}" for axis in keys.get("sweep", ()))
    path.write_text(json.dumps({"run": f"true{words}", "cluster": {"local": 4}, **keys}))
    manifest = Experiment(path, HostChoice(), ()).resolve([0])
    store = Store(folder / name)
    store.root.mkdir(exist_ok=True)
    store.save_manifest(manifest)
    records = [RunRecord(run) for run in manifest.runs]
    for record in records:
        given = output(**record.params, repeat=record.run.repeat)
        if not isinstance(given, tuple):
            given = (("", given),) if isinstance(given, Failure) else ((given, None),)
        for number, (texts, failure) in enumerate(given):
            record.status, record.failure = "failed" if failure else "ok", failure
            began = f"2031-02-03T04:{number:02}:00+00:00"
            names = [f"gpu{number + node}" for node in range(record.run.nodes)]
            hosts = [Host(name, name) for name in names]
            record.attempts.append(
                Attempt(number, began, 50, record.status, hosts, failure=failure)
            )
            for rank, text in enumerate([texts] if isinstance(texts, str) else texts):
                _write(store.log(record.id, number, rank), text)
        for relative, content in (files or {}).items():
            _write(store.folder(record.id) / relative, content)
        evaluate(store, record, manifest.expect)
        if amend:
            amend(record)
            store.save(record)
    return store, records, finalize(store, manifest, records)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
