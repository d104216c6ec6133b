"""The memory that a block takes while it runs, and how to split its work where that is short."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..quantize.fp8 import FP8

# What a token holds at the peak of `before`, in tensors of the model's width, and at that of `after`, in tensors of the
# feed-forward's. By the codes' dtype, and whether compiled.
COPIES = {
    (FP8, True): (6, 1.5),
    (FP8, False): (6, 3.5),
    (torch.int8, True): (9, 3.0),
    (torch.int8, False): (9, 4.0),
    (None, True): (6, 2.0),
    (None, False): (6, 2.0),
}
# For a prompt, and for the guard's sample, in tokens.
SPARE_TOKENS = 8192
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
        (narrow, wide), chunked = COPIES[self.codes, self.compiled], chunk < tokens
        before = chunk * narrow * self.row + 3 * whole * chunked
        after = chunk * (self.row + wide * self.feed_forward * self.dtype.itemsize) + whole * (1 + chunked)
        copies = ATTENTION_COPIES if split.group >= self.heads else (3 + ATTENTION_COPIES) * split.group / self.heads
        return int(max(before, (3 + copies) * whole, after)) + SPARE_TOKENS * self.row

    def splits(self, chunk: int) -> list[Split]:
        """The fastest first, and the leanest last."""
        leaner = (Split(min(chunk, most), max(1, self.heads // parts)) for most, parts in SPLITS)
        return [Split(chunk, self.heads), *leaner]

    def split_for(self, tokens: int, chunk: int, room: float) -> Split:
        """The leanest if none fits."""
        splits = self.splits(chunk)
        return next((split for split in splits if self.need(tokens, split) <= room), splits[-1])
