"""`muster report`."""

from __future__ import annotations

import os
from pathlib import Path

import click

from muster.cli.options import PATH, json_option, names
from muster.core.errors import InputError

_SUFFIXES = {".csv": "csv", ".md": "markdown", ".tex": "latex"}


@click.command("report", short_help="Rebuild the HTML report, or export a table.")
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "-o",
    "--out",
    type=PATH,
    metavar="FILE",
    help="What to write: .html, .csv, .md or .tex.  [default: DIR/report.html; ./ for several]",
)
@click.option(
    "--table",
    "--format",
    type=click.Choice(list(_SUFFIXES.values())),
    help="Print a pivoted table in place of the page.",
)
@click.option(
    "--metrics",
    "--metric",
    metavar="NAME,...",
    multiple=True,
    callback=names,
    help="The metrics to plot or tabulate.",
)
@click.option("--across", metavar="PARAM", help="The x axis, and the table's columns.")
@click.option("--baseline", metavar="PARAM=VALUE", help="What speed-ups are measured against.")
@json_option
def command(
    folders: tuple[Path, ...],
    out: Path | None,
    table: str | None,
    metrics: tuple[str, ...],
    across: str | None,
    baseline: str | None,
    as_json: bool,
) -> None:
    """Write the report of a results folder again, or one report of several folders.

    \b
    Examples:
      muster report results/scaling --baseline method=ring
      muster report results/a100 results/h100 --out both.html
      muster report results/scaling --table latex --metric tflops_per_gpu --across seq
    """
    from muster.cli.views.output import one_line, print_json, short_path
    from muster.cli.views.runtable import warning_lines
    from muster.core.text import printable
    from muster.report import page, pivot
    from muster.report.data import Choices, ReportData
    from muster.results import verdict
    from muster.results.captions import warnings_of
    from muster.results.outputs import check_output, write_output
    from muster.store.folder import read_folder

    table = table or (_SUFFIXES.get(out.suffix.lower()) if out else None)
    if table and baseline:
        raise InputError("--baseline is for the page's plots, and a table has none. Leave it out.")
    found = [read_folder(path) for path in {os.path.realpath(p): p for p in folders}.values()]
    stores = [folder.store for folder in found]
    if not table:
        out = out or (stores[0].report if len(found) == 1 else Path(stores[0].report.name))
    check_output(out, [p for s in stores for p in (s.results_csv, s.records_csv, s.manifest_file)])
    subject = ReportData(found, [verdict.judge(f.store, f.manifest, f.records) for f in found])
    choices = Choices(metrics, across, baseline)
    text = pivot.WRITERS[table](pivot.pivot(subject, choices)) if table else ""
    if out:
        write_output(out, text or page.render(subject, choices, out))
    summary = verdict.summary(subject.records, subject.checks)
    if as_json:
        document = {"file": os.path.abspath(out)} if out else {"table": text}
        about = {"warnings": warnings_of(subject.records), "reductions": subject.reductions}
        print_json({**document, "summary": summary, **about})
    elif out:
        for line in warning_lines(subject.records):
            click.echo(line)
        click.echo(f"{summary}\n{'Table' if table else 'Report'}: {one_line(short_path(out))}")
    else:
        click.echo(printable(text.replace("\r\n", "\n")), nl=False)
