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
from .eight_bit import HEAD_SIZE

Function = TypeVar("Function", bound=Callable[..., Any])

CLUSTERS = 64
# Their centres are fitted to so many tokens, in so many rounds of k-means.
FITTED_TOKENS, ROUNDS = 1024, 2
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


def _in_triton_on_a_card(reference: Function) -> Function:
    """The function of the same name in `triton.survey` gives a result, and the launches that fill it."""

    @wraps(reference)
    def on_its_device(*arguments: Any) -> Any:
        if not arguments[0].is_cuda:
            return reference(*arguments)
        from .triton import survey

        result, *launches = getattr(survey, reference.__name__)(*arguments)
        for launch in launches:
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
def squared_errors(
    k: Tensor, v: Tensor, orders: Tensor, exact: ExactRows, lists: Tensor, kept: int, lse_weight: float
) -> Tensor:
    """[orders, heads, rows, tiles - kept]: how far each exact row is missed if its list loses its last 1, 2, ... tiles.

    `lists` [orders, heads, rows, tiles] are those of each row's block. The log-sum-exp's error counts with its weight.
    """
    assert exact.lse is not None
    q, k, v, out = map(_by_head, (exact.q, k, v, exact.out))
    heads, sizes = torch.arange(len(q), device=q.device)[:, None], out.square().sum(2, keepdim=True)
    lost, errors = lists[..., kept:].flip(-1).long(), []
    for order, tiles in zip(orders[..., : lost.shape[-1] * TILE], lost, strict=True):
        logits = (q @ k[heads, order].mT * HEAD_SIZE**-0.5 - exact.lse[..., None]).unflatten(2, (-1, POOL))
        missed = (logits.exp() - logits.mean(3, keepdim=True).exp()).view(*tiles.shape, TILE).transpose(1, 2)
        values = F.pad(v[heads, order], (0, 1), value=1).unflatten(1, (-1, TILE))
        sums = (missed @ values).transpose(1, 2).take_along_dim(tiles[..., None], 2).cumsum(2)
        total = (1 - sums[..., -1]).clamp_min(SMALLEST_SUM)
        squares = (sums[..., -1:] * out[:, :, None] - sums[..., :-1]).square().sum(3) / total.square()
        squares = torch.where(total == SMALLEST_SUM, 2 * sizes, squares)
        errors.append(squares + (lse_weight * total.log()).square() * sizes)
    return torch.stack(errors)
