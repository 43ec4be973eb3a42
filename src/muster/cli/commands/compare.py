"""`muster compare`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from muster.cli.options import PATH, F, json_option, names
from muster.core.errors import InputError

if TYPE_CHECKING:
    from muster.core.measures import Tolerance, Way

T = TypeVar("T")


def _by_name(parse: Callable[[str], T], bare: bool = False) -> Callable[..., dict[str, T]]:
    """The callback for `NAME=VALUE`. With `bare`, a value alone holds for every metric."""

    def callback(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> dict[str, T]:
        from muster.core.measures import EVERY_METRIC

        found = {}
        for text in texts:
            parts = text.split(",")
            several = all("=" in part for part in parts[1:])
            for part in parts if several else [text]:
                name, equals, value = part.rpartition("=")
                if not (name.strip() if equals else bare):
                    raise click.BadParameter(f'"{part}" needs the form NAME=VALUE.')
                try:
                    found[name.strip() or EVERY_METRIC] = parse(value.strip())
                except ValueError as error:
                    raise click.BadParameter(str(error)) from None
        return found

    return callback


def _limit(text: str) -> float:
    from muster.results.csvfile import to_number

    if (number := to_number(text)) is None or not math.isfinite(number):
        raise ValueError(f'"{text}" is not a number.')
    return number


def _tolerance(text: str) -> Tolerance:
    from muster.core.measures import parse_tolerance

    return parse_tolerance(text)


def _way(text: str) -> Way:
    ways: dict[str, Way] = {"higher": "higher", "lower": "lower", "neither": "neither"}
    if text not in ways:
        raise ValueError(f'"{text}" is not higher, lower or neither.')
    return ways[text]


def _many(*names: str, form: str, parse: Any, help: str) -> Callable[[F], F]:
    return click.option(*names, metavar=form, multiple=True, callback=parse, help=help)


@click.command("compare", short_help="Check a result against a reference.")
@click.argument("result", type=PATH)
@click.argument("reference", type=PATH, required=False)
@_many(
    "--tolerance",
    form="[METRIC=]T",
    parse=_by_name(_tolerance, bare=True),
    help="5% is relative, and 0.05 absolute.  [default: 5%]",
)
@_many("--key", form="COL,...", parse=names, help="Match rows on these.  [default: inferred]")
@_many("--metrics", "--metric", form="COL,...", parse=names, help="Compare only these figures.")
@click.option(
    "--direction",
    type=click.Choice(["both", "better"]),
    default="both",
    help="With `better`, a figure that beats the reference passes.",
)
@_many(
    "--better",
    form="[METRIC=]WAY",
    parse=_by_name(_way, bare=True),
    help="higher, lower or neither, where the name does not tell. Implies --direction better.",
)
@_many("--rename", form="THEIRS=OURS", parse=_by_name(str), help="Rename a reference's column.")
@_many("--where", form="COL=VALUE", parse=_by_name(str), help="Use only these rows.")
@click.option(
    "--wide", metavar="PARAM=METRIC", help="One side has a column for each value of PARAM."
)
@click.option("--partial", is_flag=True, help="Leave out what only one side has.")
@_many("--min", "minimum", form="METRIC=N", parse=_by_name(_limit), help="A lower bound.")
@_many("--max", "maximum", form="METRIC=N", parse=_by_name(_limit), help="An upper bound.")
@click.option("--junit", type=PATH, metavar="FILE", help="Write the checks as JUnit XML.")
@click.option("--save", type=PATH, metavar="FILE", help="Save RESULT as a reference CSV.")
@json_option
def command(
    result: Path,
    reference: Path | None,
    junit: Path | None,
    save: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Check each figure of RESULT against REFERENCE. Either is a CSV file or a results folder.

    Rows may be in any order, and repeats are averaged. The exit status is 0 if every figure is
    within the tolerance, 3 if one is not, and 2 if the two cannot be compared.

    \b
    Examples:
      muster compare results/scaling paper.csv --tolerance 5%
      muster compare new.csv old.csv --key model,gpus --direction better
      muster compare results/nccl paper.csv --wide library=algbw_gb_s --where system=a
      muster compare results/scaling --save reference.csv
    """
    from muster.cli.views import compared
    from muster.core.measures import EVERY_METRIC, Expect
    from muster.results.compare.align import Matching
    from muster.results.compare.paths import compare_paths, save_reference
    from muster.results.compare.shapes import Wide
    from muster.results.harness import check_cases
    from muster.results.junit import write_junit
    from muster.results.outputs import check_output

    tolerances = given["tolerance"]
    expect = Expect(
        tolerance=tolerances.pop(EVERY_METRIC, Expect.tolerance),
        tolerances=tolerances,
        direction="better" if given["better"] else given["direction"],
        **{name: given[name] for name in ("minimum", "maximum", "better", "metrics", "partial")},
    )
    if not (reference or save or expect.checks_figures):
        raise InputError("name a reference to compare with, or give --min, --max or --save.")
    chosen = expect.metrics  # before a reference adds its own
    check_output(junit, inputs=[result, reference, save])
    check_output(save, inputs=[result])
    axis, _, metric = (given["wide"] or "").partition("=")
    wide = Wide(tuple(axis.split(",")), metric or None) if axis else None
    matching = Matching(given["key"], given["rename"], given["where"], wide)
    done, expect = compare_paths(result, reference, expect, matching)
    status = 0 if all(check.passed for check in done.checks) else 3
    if junit:
        write_junit(junit, "compare", check_cases(done.checks, "compare"))
    saved = save_reference(result, save, chosen) if save else 0
    compared.show(done, expect, status, as_json)
    if save:
        compared.show_saved(save, saved)
    sys.exit(status)
