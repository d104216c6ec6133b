"""Orders of the tokens that put similar ones side by side. In each, the keys that condition the video come last."""

import functools
import math

import torch
from torch import Tensor

from ..kernels import survey
from ..kernels.block_lists import TILE
from ..kernels.survey import CLUSTERS, FITTED_TOKENS
from ..util.devices import lasting
from ..util.golden import spread_places
from .context import TokenLayout


def orders_of(q: Tensor, k: Tensor, heads: int, layout: TokenLayout) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys: the token at each place [3, heads, L], as they come, by position, by content."""
    fixed, is_given, fitted = _tables(layout, len(q), q.device)
    labels = survey.nearest_centres(q, k, *survey.centres(q, k, fitted))
    labels[1].masked_fill_(is_given, CLUSTERS)
    orders = torch.cat([fixed[None, :, None].expand(2, -1, heads, -1), labels.argsort(stable=True)[:, None]], 1)
    return orders[0], orders[1]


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
    fitted = spread_places(FITTED_TOKENS, tokens)
    return lasting(fixed, device), lasting(is_given, device), lasting(fitted, device)
