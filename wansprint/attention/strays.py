"""Finds the queries that sparse attention serves badly, and gives them exact attention.

Tiles are ranked for the mean of a pool of queries. The tokens of a small moving thing are unlike their pools, so their
keys are skipped, and they are too few for a sample to meet.
"""

import math

import torch
from torch import Tensor

from ..kernels import survey
from ..kernels.block_lists import TILE
from ..kernels.eight_bit import balance
from ..kernels.sdpa import LseKernel
from ..kernels.survey import ExactRows

TOKENS_PER_STRAY = 256
"""One query in so many, in whole tiles, is taken for its own misfit, and as many again for their likeness."""
FEWEST_TOKENS_PER_STRAY = 32
"""For a video so short that only a CPU skips anything in it."""


def stray_queries(q: Tensor, k: Tensor, order: Tensor) -> Tensor:
    """Gives each head's tokens [heads, count] that fit their pool in `order` worst, and those most like the very worst.

    The second half finds the rest of a thing whose tokens fill enough of some pools to seem at home there.
    """
    count = min(TILE * -(-len(q) // (TILE * TOKENS_PER_STRAY)), max(survey.SEEDS, len(q) // FEWEST_TOKENS_PER_STRAY))
    weights = balance(q, k)
    misfits = survey.misfits(q, order, weights)
    deviation, mean = torch.std_mean(misfits, 2, keepdim=True)
    worst = ((misfits - mean) / deviation).amax(0).topk(count).indices
    distances = survey.distances_from_seeds(q, worst[:, : survey.SEEDS], weights).scatter_(1, worst, math.inf)
    return torch.cat([worst, distances.topk(count, largest=False, sorted=False).indices], 1)


def mend_strays(
    attend: LseKernel, strays: Tensor, sample: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None
) -> ExactRows:
    """Overwrites the strays' rows of the result and of the log-sum-exp. Gives the sample's, from the same pass."""
    heads, count = strays.shape
    rows = torch.cat([strays, sample.expand(heads, -1)], 1).T
    every_head = torch.arange(heads, device=q.device)
    queries = q.unflatten(1, (heads, -1))[rows, every_head].flatten(1)
    sums = None if lse is None else lse.new_empty(heads, len(rows))
    exact = attend(queries, k, v, heads, lse=sums)
    out.unflatten(1, (heads, -1))[rows[:count], every_head] = exact[:count].unflatten(1, (heads, -1))
    if lse is not None and sums is not None:
        lse.scatter_(1, strays, sums[:, :count])
    return ExactRows(sample, queries[count:], exact[count:], None if sums is None else sums[:, count:])
