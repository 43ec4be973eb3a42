"""Which way is better for a metric, where its name leaves no doubt.

A name counts only as a whole. One known word proves nothing: `accuracy_drop`, `free_memory` and
`errors_per_s` all mean the opposite of it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.core.errors import InputError
from muster.core.manifest import Manifest
from muster.core.measures import EVERY_METRIC, Expect, Way
from muster.results.cells import field_name

# Words that say where or how a figure was taken, and never turn it round.
_QUALIFIER = (
    r"train|training|eval|val|valid|validation|test|dev|final|best|last|mean|avg|average|median"
    r"|peak|max|min|total|p\d+|top_?\d+|inplace|fwd|bwd|forward|backward|optimizer|step|iter"
    r"|iteration|epoch|batch|elapsed|wall|lm|model|gpu|cpu|all_?reduce|all_?gather|all_?to_?all"
    r"|reduce_?scatter|reduce|broadcast|send_?recv|gather|scatter"
)
_WORK = "tokens?|toks?|samples?|sequences|examples|images|imgs?|frames|steps|iters?|it|iterations"
_COUNTED = rf"(?:{_WORK})_(?:per_)?(?:s|sec|second)"
_EACH = "_(?:per_)?(?:gpu|device|rank)"
_SECONDS = "ns|us|ms|s|sec|seconds"


def _whole(*choices: str) -> re.Pattern[str]:
    return re.compile(rf"(?:(?:{_QUALIFIER})_)*(?:{'|'.join(choices)})(?:_(?:{_QUALIFIER}))*")


_RATE_IN_ALL = _whole(_COUNTED)
_RATE_PER_RANK = _whole(rf"(?:{_COUNTED}|[tgp]?flops?(?:_s)?){_EACH}", "mfu|hfu|tgs|busbw_gb_s")
_RATE = _whole(
    rf"(?:{_COUNTED}|throughput|tput|tps|tgs|[tgp]?flops?(?:_s)?)(?:{_EACH})?",
    r"(?:(?:alg|bus)_?)?(?:bw|bandwidth)(?:_(?:[gm]b_s|[gm]bps))?|[gm]b_s|[gm]bps|mfu|hfu|speedup",
)
_TIME = _whole(
    rf"(?:time|runtime|latency|duration)(?:_per_(?:step|iter|iteration))?(?:_(?:{_SECONDS}))?",
    r"ms|us|seconds|(?:ms|us|sec|seconds)_per_(?:step|iter|iteration|token|sample)",
)
_GOOD = _whole(r"acc|accuracy|f1|bleu|rouge_?[12l]?|auc|auroc|recall|reward|efficiency|goodput")
_BAD = _whole(
    r"loss|ppl|perplexity|error|wrong|wer|cer|mse|rmse|mae|(?:skipped|nan)_iterations",
    r"(?:mem|memory)(?:_(?:used|allocated|reserved))?(?:_(?:[gm]i?b|bytes))?",
)
_NEITHER = _whole(
    r"steps?|epochs?|iterations?|lr|learning_rate|loss_scale|grad_norm|size_bytes|seq|seq_len",
    r"(?:consumed|num)_(?:samples|tokens)|(?:global_|micro_)?batch(?:_size)?",
)
_QUALITY = re.compile(r"(?:^|_)(?:loss|mem|memory|wrong|error|ppl|perplexity|acc|accuracy)(?:_|$)")


def by_name(metric: str) -> Way | None:
    plain = field_name(metric)
    if _RATE.fullmatch(plain) or _GOOD.fullmatch(plain):
        return "higher"
    if _TIME.fullmatch(plain) or _BAD.fullmatch(plain):
        return "lower"
    return "neither" if _NEITHER.fullmatch(plain) else None


def told(manifest: Manifest) -> dict[str, Way]:
    """The `better` of each metric that the experiment defines."""
    metrics = (metric for run in manifest.runs for metric in run.metrics)
    return {metric.name: metric.better for metric in metrics if metric.better}


def expected(expect: Expect, column: str) -> Way | None:
    """For one of a reference's columns. None if the user has yet to say."""
    if column in expect.better:
        return expect.better[column]
    known, overall = by_name(column.removeprefix("metric.")), expect.better.get(EVERY_METRIC)
    # `better: higher` is written for a score, and must not pass a higher loss beside it.
    return "neither" if known and overall and known != overall else known or overall


def unknown(metrics: Sequence[str], where: str = "") -> InputError:
    first = metrics[0]
    return InputError(
        f"the name does not tell whether higher or lower is better for {', '.join(metrics)}. Say "
        f"so with --better {first}=higher, or in `expect` with `better: {{{first}: higher}}`. The "
        "choices are higher, lower and neither. Or name only the figures that count in `metrics`.",
        where,
    )


def is_speed(metric: str) -> bool:
    """Of a metric that has a direction: whether the ratio of two is a speed-up."""
    plain = field_name(metric)
    return not (_QUALITY.search(plain) or _GOOD.fullmatch(plain) or _BAD.fullmatch(plain))


def is_rate_per_rank(metric: str) -> bool:
    return bool(_RATE_PER_RANK.fullmatch(field_name(metric)))


def is_rate_in_all(metric: str) -> bool:
    return not is_rate_per_rank(metric) and bool(_RATE_IN_ALL.fullmatch(field_name(metric)))
