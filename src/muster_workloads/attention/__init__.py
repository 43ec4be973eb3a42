"""Context-parallel attention: one long sequence, split across ranks.

    context = ContextParallel(group, method="burst")
    q, k, v = (context.shard(whole, dim=2) for whole in (queries, keys, values))
    out = context.attention(q, k, v, Mask(window=4096))

`python -m muster_workloads.attention` times it.
"""

from muster_workloads.startup import importing_torch

with importing_torch():
    from muster_workloads.attention.masks import Mask
    from muster_workloads.attention.parallel import LAYOUTS, METHODS, ContextParallel
    from muster_workloads.attention.recompute import checkpoint

__all__ = ["LAYOUTS", "METHODS", "ContextParallel", "Mask", "checkpoint"]
