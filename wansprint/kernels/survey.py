"""What the choice of blocks measures on Q, K and V: Triton kernels on a card, and their references elsewhere.

An order is [orders, heads, L] and holds the token at each place. Tiles, pools and blocks are runs of places.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .block_lists import POOL, POOLS_IN_TILE, TILE, key_tiles
from .eight_bit import HEAD_SIZE, SMALLEST_PEAK

Function = TypeVar("Function", bound=Callable[..., Any])

CLUSTERS = 64
# Their centres are fitted to so many tokens, in so many rounds of k-means.
FITTED_TOKENS, ROUNDS = 1024, 2
SEEDS = 16
"""Tokens whose like are looked for."""
POOL_MULTIPLE = 24
"""Pools come in whole tiles and blocks, and in rows that a matmul finds aligned."""
SMALLEST_SUM = 1 / 32
"""Of a row's probabilities with the stand-ins. Below it, too little is left to measure: the row counts as unrelated."""


class ExactRows(NamedTuple):
    """Exact attention for a sample of the queries."""

    rows: Tensor
    q: Tensor
    """[rows, C]"""
    out: Tensor
    lse: Tensor | None
    """[heads, rows]"""


class Missed(NamedTuple):
    """What a tile's stand-ins miss of each exact row: of its result, and of the sum of its probabilities."""

    values: Tensor
    """[orders, heads, tiles, rows, HEAD_SIZE], in units of a scale. A card keeps them in INT8."""
    scales_and_sums: Tensor
    """[orders, heads, tiles, rows, 2]"""


def _in_triton_on_a_card(reference: Function) -> Function:
    """The function of the same name in `triton.survey` gives a result, and the launch that fills it."""

    @wraps(reference)
    def on_its_device(*arguments: Any) -> Any:
        if not arguments[0].is_cuda:
            return reference(*arguments)
        from .triton import survey

        result, launch = getattr(survey, reference.__name__)(*arguments)
        launch.run(arguments[0].device)
        return result

    return cast(Function, on_its_device)


def pool_count(tokens: int) -> int:
    return POOL_MULTIPLE * -(-tokens // (POOL * POOL_MULTIPLE))


def _by_head(x: Tensor) -> Tensor:
    return x.float().unflatten(1, (-1, HEAD_SIZE)).transpose(0, 1)


@_in_triton_on_a_card
def centres(q: Tensor, k: Tensor, fitted: Tensor) -> tuple[Tensor, Tensor]:
    """For `nearest_centres`, [2, heads, CLUSTERS, ...]: of Q and of K, by k-means on the `fitted` tokens.

    Two keys are near where the queries give them the same logits, and two queries where the keys do. Tiles span the
    clusters' edges, so similar clusters follow each other: they are sorted along about their main direction.
    """
    tokens = torch.stack([_by_head(q[fitted]), _by_head(k[fitted])])
    mean = tokens.mean(2, keepdim=True)
    x = tokens - mean
    others = torch.stack([x[1], tokens[0]])
    metric, found = others.mT @ others, x[:, :, :CLUSTERS]
    for _ in range(ROUNDS):
        directions = found @ metric
        nearest = (x @ directions.mT - (directions * found).sum(3)[:, :, None] / 2).argmax(3)
        members = F.one_hot(nearest, CLUSTERS).float().mT
        found = (members @ x + found) / (members.sum(3, keepdim=True) + 1)
    products = found @ metric @ found.mT
    found = found.take_along_dim((products @ products[..., :1]).argsort(dim=2, stable=True), 2)
    directions = (found @ metric).bfloat16()
    return directions, -(directions * (found / 2 + mean)).sum(3)


@_in_triton_on_a_card
def nearest_centres(q: Tensor, k: Tensor, directions: Tensor, biases: Tensor) -> Tensor:
    """uint8 [2, heads, L]: for each query and each key, the cluster with the largest token · direction + bias."""
    return (torch.stack([_by_head(q), _by_head(k)]) @ directions.float().mT + biases[:, :, None]).argmax(3).byte()


@_in_triton_on_a_card
def pools(x: Tensor, y: Tensor, x_orders: Tensor, y_orders: Tensor) -> Tensor:
    """The means of two tensors [L, C], in fp32: [2, orders, heads, pool_count, HEAD_SIZE]. Past the end are zeros."""
    heads = torch.arange(x_orders.shape[1], device=x.device)[:, None]
    ordered = torch.stack([_by_head(x)[heads, x_orders], _by_head(y)[heads, y_orders]])
    return F.pad(ordered, (0, 0, 0, pool_count(len(x)) * POOL - len(x))).unflatten(3, (-1, POOL)).mean(4)


@_in_triton_on_a_card
def misfits(x: Tensor, order: Tensor, weights: Tensor) -> Tensor:
    """Gives [2, heads, L]: each token's squared distance from its pool's mean, and minus their cosine.

    `order` is one for each head. The channels count times `weights` [C].
    """
    ordered = _by_head(x * weights).take_along_dim(order[..., None], 1)
    means = torch.cat([pool.mean(1, keepdim=True).expand_as(pool) for pool in ordered.split(POOL, 1)], 1)
    both = torch.stack([(ordered - means).square().sum(2), -F.cosine_similarity(ordered, means, 2, SMALLEST_PEAK)])
    return both.take_along_dim(order.argsort()[None], 2)


@_in_triton_on_a_card
def distances_from_seeds(x: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
    """Gives [heads, L]: each token's squared distance from the nearest of its head's `seeds` [heads, SEEDS]."""
    x = _by_head(x * weights)
    return torch.cdist(x, x.take_along_dim(seeds[..., None], 1)).amin(2).square()


@_in_triton_on_a_card
def ranked_tiles(logits: Tensor, tokens: int, rows: int, kept: int) -> tuple[Tensor, Tensor]:
    """From the pools' logits [orders, heads, pools, pools], `BlockLists.tiles` and `.ranks` for blocks of `rows`.

    The last `kept` tiles come first, and then the others by their share of the block's softmax.
    """
    tiles, blocks, pooled = key_tiles(tokens), -(-tokens // rows), rows // POOL
    shares = logits[..., : blocks * pooled, : (tiles - 1) * POOLS_IN_TILE].float().softmax(-1).nan_to_num(0)
    shares = shares.unflatten(-1, (-1, POOLS_IN_TILE)).unflatten(2, (-1, pooled)).sum((3, 5))
    shares = F.pad(shares[..., : tiles - kept], (0, kept), value=math.inf)
    lists = shares.argsort(stable=True).flip(-1)
    return lists.short(), F.pad(lists.argsort().short(), (0, -tiles % POOL))


@_in_triton_on_a_card
def missed_by_stand_ins(
    k: Tensor, v: Tensor, mean: Tensor, weights: Tensor, orders: Tensor, exact: ExactRows, tiles: int
) -> Missed:
    """For each of the first `tiles`, which are whole. V counts less its `mean` [C], and times the `weights` [C]."""
    assert exact.lse is not None
    (q, k, v), heads = (
        map(_by_head, (exact.q, k, (v - mean) * weights)),
        torch.arange(orders.shape[1], device=k.device)[:, None],
    )
    orders = orders[..., : tiles * TILE]
    logits = (q @ k[heads, orders].mT * HEAD_SIZE**-0.5 - exact.lse[..., None]).unflatten(3, (-1, POOL))
    missed = (logits.exp() - logits.mean(4, keepdim=True).exp()).flatten(3).unflatten(3, (-1, TILE)).transpose(2, 3)
    sums = missed.sum(4, keepdim=True)
    return Missed(missed @ v[heads, orders].unflatten(2, (-1, TILE)), F.pad(sums, (1, 0), value=1))


@_in_triton_on_a_card
def squared_errors(out: Tensor, missed: Missed, lists: Tensor, lse_weight: float) -> Tensor:
    """[orders, heads, rows, tiles of `missed`]: each exact row's error if its list loses its last 1, 2, ... tiles.

    `out` is centred and weighted as V was. `lists` [orders, heads, rows, tiles] are those of each row's block. The
    log-sum-exp's error counts with its weight.
    """
    out, lost = _by_head(out)[:, :, None], lists.flip(3)[..., : missed.values.shape[2], None].long()
    values, masses = (
        each.transpose(2, 3).take_along_dim(lost, 3).cumsum(3)
        for each in (missed.values * missed.scales_and_sums[..., :1], missed.scales_and_sums[..., 1:])
    )
    total, sizes = (1 - masses[..., 0]).clamp_min(SMALLEST_SUM), out.square().sum(3)
    squares = torch.where(total == SMALLEST_SUM, 2 * sizes, (masses * out - values).square().sum(4) / total.square())
    return squares + (lse_weight * total.log()).square() * sizes
