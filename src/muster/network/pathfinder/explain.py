"""The result of `muster net path` in sentences."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from muster.core import hostlist
from muster.core.text import count
from muster.network.pathfinder.groups import crossings, is_across, numbered
from muster.network.pathfinder.heatmap import rate_text

_MOST_LINES = 12

Document = Mapping[str, Any]


def went_well(document: Document) -> bool:
    """Slow and broken links are results. A host left out, or no ring at all, is a fault."""
    return not document.get("unusable_hosts") and document["after_gb_s"] != 0


def about_hosts(document: Document) -> Iterator[str]:
    hosts, ring = document["hosts"], document["ring"]
    for host, problem in list(document["unusable_hosts"].items())[:_MOST_LINES]:
        yield f"Left out: {host} {problem}."
    if not document["links"]:
        yield f"There is only one host, {', '.join(ring)}, so there is no link to measure."
        return
    pairs = len(hosts) * (len(hosts) - 1) // 2
    measured = document["pairs_measured"]
    sample = count(pairs, "pair") if measured == pairs else f"{measured:,} of {pairs:,} pairs"
    latencies = sorted(link["latency_us"] for link in document["links"] if link["latency_us"])
    usual = f" A typical link carries {_rate(document['typical_gb_s'])}" if latencies else ""
    usual += f", with a latency of {latencies[len(latencies) // 2]:.0f} us." if latencies else ""
    yield f"Measured {sample} over {document['transport']}.{usual}"
    yield from _faults(document)
    yield f"Ring: {hostlist.fold(ring)}"
    if others := [h for h in hosts if h not in ring and h not in document["unusable_hosts"]]:
        yield f"Not chosen: {hostlist.fold(others)}"
    if document["after_gb_s"] == 0:
        yield "No ring avoids the pairs that cannot connect."
    elif len(hosts) == len(ring) == 2:
        yield "Two hosts have only one order."
    elif len(ring) > 1:
        yield _gain(document)
        if document["bound_gb_s"] > document["search_gb_s"] * 1.01:
            yield (
                f"By single links, the search reached {_rate(document['search_gb_s'])}; no ring "
                f"of the measured ones beats {_rate(document['bound_gb_s'])}."
            )


def about_devices(document: Document) -> Iterator[str]:
    ring, host = document["ring"], document["hosts"][0]
    if len(ring) == 1:
        yield f"{host} has only one device, so there is no ring to choose."
        return
    sets = count(len(document["transfers"]), "set")
    yield f"Measured {sets} of transfers in {host} over {document['transport']}."
    if not document["search_complete"]:
        yield "The budget cut the search short. Run it again with --reuse to go on."
    yield f"Ring of local ranks: {' '.join(map(str, ring))}"
    yield _gain(document)


def _gain(document: Document) -> str:
    before, after = document["before_gb_s"], document["after_gb_s"]
    if document["kept_given_order"]:
        return (
            f"The given order is kept: its slowest hop carries {_rate(after)} with all hops at "
            "once, and no other was faster beyond the noise."
        )
    gain = f" ({after / before:.1f}x)" if before else ""
    return (
        f"Slowest hop with all hops at once: {_rate(before)} before, in the given order, and "
        f"{_rate(after)} after{gain}."
    )


def _faults(document: Document) -> Iterator[str]:
    links = {(link["from"], link["to"]): link for link in document["links"]}

    def both(pair: Sequence[str]) -> list[Any]:
        return [links[hop] for hop in ((pair[0], pair[1]), (pair[1], pair[0])) if hop in links]

    broken = {tuple(pair) for pair in document["broken_links"]}
    groups, group = document["groups"], numbered(document["groups"])
    across = functools.partial(is_across, group=group)
    slow = [p for p in document["slow_links"] if tuple(p) not in broken and not across(p)]
    if groups:
        rates = sorted(link["gb_s"] for hop, link in links.items() if across(hop))
        names = "; ".join(map(hostlist.fold, groups[:_MOST_LINES]))
        yield (
            f"The hosts form {len(groups)} groups, as racks do: {names}"
            f"{' and more' * (len(groups) > _MOST_LINES)}. Links between groups carry up to "
            f"{_rate(rates[-1])}, and less when several are busy. The ring passes between them "
            f"{count(crossings(document['ring'], groups), 'time')}."
        )
    for pair in document["broken_links"][:_MOST_LINES]:
        link = next(link for link in both(pair) if link["error"])
        yield f"Cannot connect: {link['from']} to {link['to']} ({link['error']})."
    for host in document["slow_hosts"]:
        rates = sorted(min(o["gb_s"] for o in both(hop)) for hop in links if hop[0] == host)
        yield (
            f"Slow host: {host}, whose links carry about {_rate(rates[len(rates) // 2])}. No order "
            "avoids it; leave it out with -x, or with --best."
        )
    for pair in slow[:_MOST_LINES]:
        ways = (f"{link['from']} to {link['to']} {_rate(link['gb_s'])}" for link in both(pair))
        yield f"Slow link: {', '.join(ways)}."
    if more := max(0, len(slow) - _MOST_LINES) + max(0, len(broken) - _MOST_LINES):
        yield f"And {count(more, 'more link')}; the saved file has them all."
    if unchecked := sum(not across(pair) for pair in document["unchecked_links"]):
        yield (
            f"Slow in company, and not measured alone: {count(unchecked, 'pair')}. "
            "Run it again with --reuse to go on."
        )
    elif not (document["slow_links"] or document["slow_hosts"] or groups):
        yield "No slow link."


def _rate(gb_s: float) -> str:
    return f"{rate_text(gb_s)} GB/s"
