"""The heat map of `muster net path`, as one page that opens offline."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape
from typing import Any

from muster.network.pathfinder.explain import about_hosts
from muster.network.pathfinder.heatmap import LEGEND, Cell, heat_map, rate_text

START = '<!doctype html><html lang="en"><meta name="generator" content="muster net path">'
_MOST_CELLS = 128
_WITH_FIGURES = 32
# From dark to light, so that the order holds without colour vision too.
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { margin: 2rem; }
p { max-width: 60rem; margin: .3rem 0; overflow-wrap: anywhere; }
table { border-spacing: 2px; margin-top: 1rem; font-variant-numeric: tabular-nums; }
td, .key { padding: .3rem .5rem; text-align: right; border-radius: 3px; }
th { font-weight: 500; text-align: right; padding: 0 .3rem; white-space: nowrap; }
thead th { writing-mode: vertical-rl; padding: .3rem 0; }
.dense { border-spacing: 0; font-size: 8px; line-height: 1; }
.dense td { padding: 0; min-width: 9px; height: 9px; border-radius: 0; }
.ring { outline: 2px solid #1d5fd1; outline-offset: -2px; font-weight: 700; }
.level0 { background: #222; color: #fff; }
.level1 { background: #9b1420; color: #fff; }
.level2 { background: #ee7733; color: #000; }
.level3 { background: #f3d98b; color: #000; }
.level4 { background: #d5efdf; color: #000; }
"""


def links_page(document: Mapping[str, Any]) -> str:
    grid = heat_map(document, _MOST_CELLS)
    figures = len(grid.labels) <= _WITH_FIGURES
    keys = [f'<span class="key level{at}">{name}</span>' for at, name in enumerate(LEGEND)]
    each = grid.hosts_per_cell
    scale = f" A cell shows the slowest link between two runs of {each} hosts." if each > 1 else ""
    names = list(map(escape, grid.labels))
    parts = [
        f'{START}<meta charset="utf-8"><title>Links between hosts</title><style>{_STYLE}</style>',
        f"<h1>Links between hosts</h1><p>{escape(document['measured'])}</p>",
        *(f"<p>{escape(line)}</p>" for line in about_hosts(document)),
        f"<h2>GB/s, from each row to each column</h2><p>{' '.join(keys)} ",
        f'<span class="key ring">a hop of the ring</span> Empty: not measured.{scale}</p>',
        f'<table class="{"" if figures else "dense"}"><thead><tr><td></td>',
        "".join(f'<th scope="col">{name}</th>' for name in names) + "</tr></thead>",
        *(
            f'<tr><th scope="row">{name}</th>{"".join(_cell(cell, figures) for cell in row)}</tr>'
            for name, row in zip(names, grid.rows, strict=True)
        ),
        "</table></html>\n",
    ]
    return "\n".join(parts)


def _cell(cell: Cell | None, figures: bool) -> str:
    if cell is None:
        return "<td></td>"
    link, rate = cell.link, rate_text(cell.gb_s)
    detail = link["error"] or f"{rate} GB/s, {link['latency_us']:g} us"
    title = escape(f"{link['from']} to {link['to']}: {detail}")
    kind = f"level{cell.level}" + (" ring" if cell.in_ring else "")
    return f'<td class="{kind}" title="{title}">{rate if figures else ""}</td>'
