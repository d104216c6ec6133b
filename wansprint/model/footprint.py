"""The memory that a block takes while it runs, and how to split its work where that is short."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# What a token holds at the feed-forward's peak, in tensors of that width, by the codes' dtype and whether compiled.
FEED_FORWARD_COPIES = {(None, True): 2.0, (torch.float8_e4m3fn, True): 1.5, (torch.int8, True): 3.0}
EAGER_COPIES = 4.0
# And in tensors of the model's width.
NARROW_COPIES = 2.5
# Beside Q, K and V: the result, and the operands of an 8-bit kernel.
ATTENTION_COPIES = 3
# Tokens at once, and the share of the heads at once. Each costs a little more time than the one before.
SPLITS = ((16_384, 1), (8192, 4), (4096, 8), (1024, 40))


class Split(NamedTuple):
    chunk: int
    """Tokens at once, in the two halves."""
    group: int
    """Heads at once, in self-attention."""


@dataclass(frozen=True)
class Footprint:
    width: int
    feed_forward: int
    heads: int
    dtype: torch.dtype
    codes: torch.dtype | None
    compiled: bool

    @property
    def row(self) -> int:
        """The bytes of one token."""
        return self.width * self.dtype.itemsize

    def need(self, tokens: int, split: Split) -> int:
        """The peak for one sample, beside the block's input and weights."""
        whole, chunk = tokens * self.row, min(tokens, split.chunk)
        wide = FEED_FORWARD_COPIES.get((self.codes, self.compiled), EAGER_COPIES)
        working = chunk * (NARROW_COPIES * self.row + wide * self.feed_forward * self.dtype.itemsize)
        # In chunks, `before` holds all of Q, K and V. In one piece, `after` holds attention's result.
        halves = working + (3 if chunk < tokens else 1) * whole
        copies = ATTENTION_COPIES if split.group >= self.heads else (3 + ATTENTION_COPIES) * split.group / self.heads
        return int(max(halves, (3 + copies) * whole))

    def splits(self, chunk: int) -> list[Split]:
        """The fastest first, and the leanest last."""
        leaner = (Split(min(chunk, most), max(1, self.heads // parts)) for most, parts in SPLITS)
        return [Split(chunk, self.heads), *leaner]

    def split_for(self, tokens: int, chunk: int, room: float) -> Split:
        """The leanest if none fits."""
        splits = self.splits(chunk)
        return next((split for split in splits if self.need(tokens, split) <= room), splits[-1])
