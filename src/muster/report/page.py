"""report.html: one file that opens offline, with the verdict first."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from html import escape

from muster.core.files import write_text
from muster.core.manifest import Manifest
from muster.core.record import RunRecord
from muster.results.store import Store
from muster.results.tables import format_cell, results_table
from muster.results.verdict import Check, exit_status, summary

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
.verdict { padding: .75rem 1rem; border-left: .4rem solid; font-size: 1.15rem; }
.good { border-color: #2a8f4d; background: #2a8f4d22; }
.bad { border-color: #d1343e; background: #d1343e22; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #8884; text-align: left; white-space: pre; }
pre { padding: .75rem; background: #8882; overflow-x: auto; }
"""


def write_report(
    store: Store, manifest: Manifest, records: Sequence[RunRecord], checks: Sequence[Check]
) -> None:
    tone = "bad" if exit_status(manifest, records, checks) else "good"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(manifest.name)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(manifest.name)}</h1>",
        f'<p class="verdict {tone}">{escape(summary(records, checks))}</p>',
        "<h2>Results</h2>",
        _table(*results_table(records)),
    ]
    if checks:
        rows = [(c.row, "pass" if c.passed else "MISS", c.message) for c in checks]
        parts += ["<h2>Expected figures</h2>", _table(("row", "verdict", "detail"), rows)]
    for record in records:
        if failure := record.failure:
            parts.append(f"<h2>{escape(record.run.label)}: {escape(failure.cause)}</h2>")
            parts.append(f"<p>{escape(failure.message)} {escape(failure.advice)}</p>")
            if failure.lines:
                parts.append(f"<pre>{escape(chr(10).join(failure.lines))}</pre>")
    settings = (word for setting in manifest.settings for word in ("--set", setting))
    command = shlex.join(["muster", "run", manifest.source, *settings])
    parts += ["<h2>To repeat it</h2>", f"<pre>{escape(command)}</pre></html>"]
    write_text(store.report, "\n".join(parts) + "\n")


def _table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    def line(cells: Iterable[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(format_cell(c))}</{tag}>" for c in cells) + "</tr>"

    return "\n".join(
        ["<table>", line(columns, "th"), *(line(row, "td") for row in rows), "</table>"]
    )
