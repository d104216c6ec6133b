"""Orders of the tokens that put similar ones side by side. In each, the keys that condition the video come last."""

import functools
import math

import torch
from torch import Tensor

from ..kernels import survey
from ..kernels.block_lists import TILE
from ..kernels.eight_bit import HEAD_SIZE
from ..kernels.survey import CLUSTERS
from ..util.devices import lasting
from .context import TokenLayout
from .guard import GOLDEN

ORDERS = ("as they come", "by position", "by content")
# The clusters' centres are fitted to so many tokens, in so many rounds of k-means.
FITTED_TOKENS, ROUNDS = 1024, 2


def orders_of(q: Tensor, k: Tensor, heads: int, layout: TokenLayout) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys: [ORDERS, heads, L], with the token at each place."""
    fixed, is_given, fitted = _tables(layout, len(q), q.device)
    directions, biases = _centres(q[fitted], k[fitted], heads)
    labels = torch.stack([survey.nearest_centres(*each) for each in zip((q, k), directions, biases, strict=True)])
    labels[1].masked_fill_(is_given, CLUSTERS)
    orders = torch.cat([fixed[None, :, None].expand(2, -1, heads, -1), labels.argsort(stable=True)[:, None]], 1)
    return orders[0], orders[1]


def _centres(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """For Q and for K, [2, heads, CLUSTERS, ...]: a token's nearest centre has the largest token · direction + bias.

    Two keys are near where the queries give them the same logits, and two queries where the keys do.
    """
    tokens = torch.stack([q, k]).unflatten(2, (heads, HEAD_SIZE)).transpose(1, 2)
    mean = tokens.mean(2, keepdim=True, dtype=torch.float32)
    x = torch.sub(tokens, mean, out=tokens.new_empty(tokens.shape, dtype=torch.bfloat16))
    others = torch.stack([x[1], tokens[0].bfloat16()])
    metric, centres, clusters = others.mT @ others, x[:, :, :CLUSTERS], torch.arange(CLUSTERS, device=q.device)
    for _ in range(ROUNDS):
        directions = centres @ metric
        nearest = (directions @ x.mT - (directions * centres).sum(3, keepdim=True) / 2).argmax(2, keepdim=True)
        members = (nearest == clusters[:, None]).bfloat16()
        centres = (members @ x + centres) / (members.sum(3, keepdim=True) + 1)
    # Tiles span the clusters' edges, so similar ones follow each other: along about their main direction.
    products = (centres @ metric @ centres.mT).float()
    centres = centres.take_along_dim(
        (products * products[:, :, :1]).sum(3, keepdim=True).argsort(dim=2, stable=True), 2
    )
    directions = centres @ metric
    return directions, -(directions * (centres / 2 + mean)).sum(3)


@functools.lru_cache(maxsize=16)
def _tables(layout: TokenLayout, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The two orders that all heads share [2, L], which tokens are given, and those that the centres are fitted to."""
    frames, rows, columns = layout.grid or (1, 1, tokens)
    video = layout.first + torch.arange(frames * rows * columns).view(frames, rows, columns)
    video = video[[frame for frame in range(frames) if frame not in layout.given_frames]]
    is_given = torch.ones(tokens, dtype=torch.bool).index_fill_(0, video.flatten(), False)
    # Tubes through all frames, about as high as wide, along bands of rows that turn at the edges.
    bands = video.split(max(1, round(math.sqrt(TILE / len(video)))), 1)
    tubes = torch.cat([(band.flip(2) if i % 2 else band).permute(2, 0, 1).flatten() for i, band in enumerate(bands)])
    fixed = torch.stack([torch.cat([order, is_given.nonzero()[:, 0]]) for order in (video.flatten(), tubes)])
    fitted = ((torch.arange(FITTED_TOKENS).double() * GOLDEN).frac() * tokens).long()
    return lasting(fixed, device), lasting(is_given, device), lasting(fitted, device)
