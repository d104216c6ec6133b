"""Sparse attention: each head takes the order and the fewest tiles with which its exact rows stay within a budget."""

import functools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..kernels import survey
from ..kernels.block_lists import POOLS_IN_TILE, TILE, BlockLists, key_tiles, stand_in_tiles
from ..kernels.eight_bit import HEAD_SIZE
from ..kernels.survey import ExactRows
from .backends import Backend
from .context import AttentionContext, TokenLayout
from .guard import DENSE_TOLERANCE, Attempt, Guard
from .measure import LSE_WEIGHT, SAMPLE_ROWS, sample_rows, upper_bound
from .orders import orders_of
from .strays import mend_strays, stray_queries

# The share of the budget at pure noise, and the noise level from which on it is whole.
NOISY_SHARE, CALM_NOISE = 0.25, 0.75
MARGIN = 0.9
"""The share of the budget that the choice aims at, so that the guard passes it on other rows."""
CHOICE_MARGIN = 2.0
"""In standard errors."""
# A few rows need tiles further down their lists than any row of the sample did. So a list is longer by this share of
# the tiles that were chosen, and by so many more, unless those are over a sixteenth of all.
SPARE_SHARE, SPARE_TILES = 0.25, 4
# On a card, choosing costs about what attending to 4096 keys does. Lists hold int16, and one program sorts each.
FEWEST_SKIPPABLE, MOST_TILES = 6144, 8192


def budget_share(timestep: float) -> float:
    """The noisy start settles what the video shows, and every later step builds on its errors."""
    progress = min(1.0, max(0.0, 1 - timestep / 1000) / (1 - CALM_NOISE))
    return NOISY_SHARE + (1 - NOISY_SHARE) * math.sqrt(progress)


@dataclass(frozen=True)
class SparseAttention:
    backend: Backend
    """One of our 8-bit kernels."""
    guard: Guard
    rounding: float
    """That kernel's usual error."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
        tolerance, stats = self.guard.tolerance, self.guard.stats
        budget = budget_share(context.timestep) * math.sqrt(max(0, tolerance**2 - self.rounding**2))
        guard = replace(self.guard, tolerance=min(tolerance, max(math.hypot(budget, self.rounding), DENSE_TOLERANCE)))
        stats.skipped = stats.skipped or 0.0
        if not (budget and can_gain(len(q), context.layout, q.device)):
            return guard(q, k, v, heads, context)
        return guard.around(functools.partial(self.attempt, MARGIN * budget), q, k, v, heads, context)

    def attempt(self, budget: float, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Attempt:
        """Half of the exact rows choose the blocks, and the other half are left for the guard."""
        choosing, checking = sample_rows(len(q), q.device, context, 2 * SAMPLE_ROWS).view(-1, 2).T
        exact = self.guard.exact_rows(q, k, v, heads, choosing, with_lse=True)
        lists = choose_lists(q, k, v, exact, context, self.backend.block_rows, budget)
        out = self.backend.attend(
            q, k, v, heads, lists=lists, unwanted=context.known_to_fail(heads), **context.lse_argument(heads)
        )
        strays = stray_queries(q, k, lists.query_order)
        exact = mend_strays(self.guard.fallback, strays, checking, q, k, v, out, context.lse)
        return Attempt(out, exact, functools.partial(lists.skipped, strays.shape[1]))


def can_gain(tokens: int, layout: TokenLayout, device: torch.device) -> bool:
    skippable = key_tiles(tokens) - _kept_tiles(tokens, layout) - stand_in_tiles(tokens) - 1
    fewest = FEWEST_SKIPPABLE if device.type == "cuda" else TILE
    return skippable * TILE >= fewest and tokens >= 2 * SAMPLE_ROWS and key_tiles(tokens) <= MOST_TILES


def choose_lists(
    q: Tensor, k: Tensor, v: Tensor, exact: ExactRows, context: AttentionContext, rows: int, budget: float
) -> BlockLists:
    """For blocks of `rows` queries. Nothing here waits for the card."""
    tokens, heads, kept = len(q), q.shape[1] // HEAD_SIZE, _kept_tiles(len(q), context.layout)
    query_orders, key_orders = orders_of(q, k, heads, context.layout)
    layer = context.output_of(q, heads)
    mean, weights = exact.out.mean(0, dtype=torch.float32), layer.lengths.flatten()
    varying = (exact.out - mean) * weights
    missed = survey.missed_by_stand_ins(k, v, mean, weights, key_orders, exact, key_tiles(tokens) - kept)
    tiles, ranks = survey.ranked_tiles(_pooled_logits(q, k, query_orders, key_orders), tokens, rows, kept)

    blocks = torch.arange(tokens, device=q.device).floor_divide_(rows).expand_as(query_orders)
    blocks = torch.empty_like(query_orders).scatter_(2, query_orders, blocks)[..., exact.rows, None]
    lse_weight = 0 if context.lse is None else LSE_WEIGHT
    by_row = survey.squared_errors(varying, missed, tiles.take_along_dim(blocks, 2), lse_weight)
    errors = upper_bound(by_row, 2, CHOICE_MARGIN)
    allowed = budget**2 * varying.square().view(-1, heads, HEAD_SIZE).sum(2).mean(0).clamp_min(layer.negligible)

    # The most tiles that can be lost, and among orders that lose as many, the least error. One more than `kept` stays.
    used = errors[..., :-1].transpose(0, 1) / allowed[:, None, None]
    lost = _tiles_to_lose(errors.shape[2], q.device)
    gains, best = torch.where((used <= 1) & (lost > stand_in_tiles(tokens)), lost - used / 2, 0).flatten(1).max(1)
    chosen = best // len(lost), torch.arange(heads, device=q.device)
    counts = key_tiles(tokens) - gains.ceil().int()
    return BlockLists(query_orders[chosen], key_orders[chosen], tiles[chosen], ranks[chosen], counts, rows)


def _tiles_to_lose(free: int, device: torch.device) -> Tensor:
    """Gives how many of the `free` tiles are skipped, where the sample allows 1, 2, ... of them to be."""
    chosen = torch.arange(free - 1, 0, -1, device=device)
    return (chosen * -(1 + SPARE_SHARE) + (free - min(SPARE_TILES, free // 16))).floor_()


def _pooled_logits(q: Tensor, k: Tensor, query_orders: Tensor, key_orders: Tensor) -> Tensor:
    """In bf16, which is enough to rank by once the keys are centred."""
    queries, keys = survey.pools(q, k, query_orders, key_orders)
    keys -= keys[:, :, : (key_tiles(len(k)) - 1) * POOLS_IN_TILE].mean(2, keepdim=True)
    return queries.mul_(HEAD_SIZE**-0.5).bfloat16() @ keys.bfloat16().mT


def _kept_tiles(tokens: int, layout: TokenLayout) -> int:
    """The last ones, which every block attends to: those with a key that conditions the video, and at least one."""
    return max(1, key_tiles(tokens) - layout.generated(tokens) // TILE)
