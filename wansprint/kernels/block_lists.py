"""Which keys each block of queries attends to exactly, and the pooled keys that stand in for the others."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128
"""Keys that share a scale, and that are attended to or skipped together."""
POOL = 64
"""Tokens whose mean stands in for them."""
POOLS_IN_TILE = TILE // POOL


def key_tiles(tokens: int) -> int:
    return -(-tokens // TILE)


def stand_in_tiles(tokens: int) -> int:
    """The tiles that the pooled keys fill."""
    return -(-key_tiles(tokens) // POOL)


class BlockLists(NamedTuple):
    """Tiles and blocks are counted in each head's own order of the tokens."""

    query_order: Tensor
    """[heads, L]: the token at each place."""
    key_order: Tensor
    tiles: Tensor
    """int16 [heads, blocks, key tiles], the most wanted first. Each starts with the last tile, which may be short."""
    ranks: Tensor
    """Each tile's place in its list. Zeros follow, up to the POOL tiles that each tile of stand-ins is for."""
    counts: Tensor
    """int32 [heads]: how many tiles of each list are attended to."""
    rows: int
    """Queries in a block."""

    def skipped(self, exact_rows: int = 0) -> list[float]:
        """Gives each head's share of the dense work. The stand-ins count as work, and so do rows that are redone."""
        tiles, stand_ins = self.tiles.shape[-1], self.ranks.shape[-1] // POOL
        redone = exact_rows / self.query_order.shape[1]
        return [max(0, (tiles - count - stand_ins) / tiles - redone) for count in self.counts.tolist()]

    def octaves(self, head: int) -> Tensor:
        """[blocks, tiles and then stand-in tiles]: what each key's logit gains. Minus infinity leaves it out."""
        is_exact = self.ranks[head] < self.counts[head]
        pooled = torch.where(is_exact, -math.inf, math.log2(POOL)).repeat_interleave(POOLS_IN_TILE, 1)
        exact = torch.where(is_exact[:, : self.tiles.shape[-1]], 0, -math.inf).repeat_interleave(TILE, 1)
        exact[:, self.key_order.shape[1] :] = -math.inf
        return torch.cat([exact, pooled], 1)
