"""The memory that a block takes while it runs, and how to split its work where that is short."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..wan.block import BlockConfig
from ..wan.config import WanConfig

# What a token holds at the peak of `before`, in tensors of the model's width, and at that of `after`, in tensors of the
# feed-forward's. By the bytes of a quantized matmul's sums, and whether compiled.
COPIES = {
    (2, True): (6, 1.5),
    (2, False): (6, 3.5),
    (4, True): (9, 3.0),
    (4, False): (9, 4.0),
    (None, True): (6, 2.0),
    (None, False): (6, 2.0),
}
# The second of those for uncompiled blocks on our own kernels, which apply GELU as they quantize.
LEAN_WIDE_COPIES = 2.2
# For a prompt, and for the guard's sample, in tokens.
SPARE_TOKENS = 8192
# Beside Q, K and V: the result, and the operands of an 8-bit kernel.
ATTENTION_COPIES = 3
# The most tokens at once, and into how many groups the heads go. Each costs a little more time than the one before.
LEAN_SPLITS = ((8192, 4), (4096, 8), (2048, 40))
SMALLEST_CHUNK = 4096
# An allocator takes more than is in use, for the gaps between tensors. Far more where a temporary is too large for
# the gap that Q, K or V has left. Measured on cudaMallocAsync, which ComfyUI chooses.
GAPS, WIDE_GAPS = 1.3, 1.85


class Split(NamedTuple):
    chunk: int
    """Tokens at once, in the two halves."""
    group: int
    """Heads at once, in self-attention."""


@dataclass(frozen=True)
class BlockMemory:
    width: int
    feed_forward: int
    heads: int
    dtype: torch.dtype
    sums_size: int | None
    """None where the block is not quantized."""
    compiled: bool
    own_kernels: bool = False

    @staticmethod
    def of(config: WanConfig, block: BlockConfig, dtype: torch.dtype, compiled: bool) -> "BlockMemory":
        kernel = block.kernel
        sums_size = None if kernel is None else 4 if kernel.multiply and kernel.dtype == torch.int8 else 2
        own = kernel is not None and kernel.in_triton
        return BlockMemory(config.width, config.feed_forward, config.heads, dtype, sums_size, compiled, own)

    @property
    def row(self) -> int:
        """The bytes of one token."""
        return self.width * self.dtype.itemsize

    def need(self, tokens: int, split: Split) -> int:
        """The peak for one sample, beside the block's input and weights."""
        whole, chunk = tokens * self.row, min(tokens, split.chunk)
        (narrow, wide), chunked = COPIES[self.sums_size, self.compiled], chunk < tokens
        wide = min(wide, LEAN_WIDE_COPIES) if self.own_kernels else wide
        before = chunk * narrow * self.row + 3 * whole * chunked
        after = chunk * (self.row + wide * self.feed_forward * self.dtype.itemsize) + whole * (1 + chunked)
        copies = ATTENTION_COPIES if split.group >= self.heads else (3 + ATTENTION_COPIES) * split.group / self.heads
        return int(max(before, (3 + copies) * whole, after)) + SPARE_TOKENS * self.row

    def reserve(self, tokens: int, split: Split) -> int:
        """What the allocator takes for that."""
        return int(self.need(tokens, split) * (GAPS if min(tokens, split.chunk) <= self._narrow(tokens) else WIDE_GAPS))

    def usual(self, tokens: int, chunk: int) -> Split:
        """The split to ask room for: 2% slower than one piece, in two thirds of its memory."""
        return Split(min(chunk, self._narrow(tokens)), self.heads)

    def splits(self, tokens: int, chunk: int) -> list[Split]:
        """The fastest first, and the leanest last."""
        chunk = min(chunk, tokens)
        usual = self.usual(tokens, chunk)
        lean = (Split(min(usual.chunk, most), max(1, self.heads // parts)) for most, parts in LEAN_SPLITS)
        return list(dict.fromkeys([Split(chunk, self.heads), usual, *lean]))

    def fitting(self, tokens: int, chunk: int, room: float) -> list[Split]:
        """From the first that fits, or else only the leanest."""
        splits = self.splits(tokens, chunk)
        return splits[next((i for i, split in enumerate(splits) if self.reserve(tokens, split) <= room), -1) :]

    def _narrow(self, tokens: int) -> int:
        """The chunk whose widest temporary is as large as Q."""
        widest = self.feed_forward * max(self.sums_size or 0, self.dtype.itemsize)
        return max(SMALLEST_CHUNK, tokens * self.row // widest)
