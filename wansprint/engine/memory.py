"""The memory that a block takes while it runs, and how to chunk its work where that is short."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..wan.config import WanConfig
from ..weights.plan import StreamingMemory
from .block import BlockConfig

# A token holds so many tensors of the model's width at the peak of `before`, and so many of the feed-forward's width at
# the peak of `after`. The key is the size of the matmul's accumulator, and whether the block is compiled.
COPIES = {
    (2, True): (6, 1.5),
    (2, False): (6, 3.5),
    (4, True): (9, 3.0),
    (4, False): (9, 4.0),
    (None, True): (6, 2.0),
    (None, False): (6, 2.0),
}
# Our own kernels apply GELU as they quantize, so the second of those figures is at most this.
LEAN_WIDE_COPIES = 2.2
# The prompt and the guard's sample take as much as this many tokens.
SPARE_TOKENS = 8192
# Beside Q, K and V, attention holds its result and the operands of an 8-bit kernel.
ATTENTION_COPIES = 3
# Each row has the most tokens at once, and the number of groups of heads. Each costs a little more time than the last.
LEAN_CHUNKINGS = ((8192, 4), (4096, 8), (2048, 40))
SMALLEST_CHUNK = 4096
# An allocator takes more than is in use, for the gaps between tensors, and far more where a temporary is too large for
# the gap that Q, K or V has left. This was measured on cudaMallocAsync, which ComfyUI chooses.
GAPS = 1.3
WIDE_GAPS = 1.85
# This is for the prompt and the libraries' workspaces.
MARGIN = 256 << 20
# Each token takes this much for RoPE's table and a sampler's copies of the latents.
TOKEN_BYTES = 6 << 10


class Chunking(NamedTuple):
    chunk: int
    """The tokens that `before` and `after` take at once."""
    group: int
    """The heads that self-attention takes at once."""


@dataclass(frozen=True)
class BlockMemory:
    width: int
    feed_forward: int
    heads: int
    dtype: torch.dtype
    accumulator_size: int | None
    """It is None where the block is not quantized."""
    compiled: bool
    own_kernels: bool = False

    @staticmethod
    def of(config: WanConfig, block: BlockConfig, dtype: torch.dtype, compiled: bool) -> "BlockMemory":
        kernel = block.kernel
        accumulator_size = None if kernel is None else kernel.accumulator_size
        own = kernel is not None and kernel.in_triton
        return BlockMemory(config.width, config.feed_forward, config.heads, dtype, accumulator_size, compiled, own)

    @property
    def row(self) -> int:
        """The bytes of one token."""
        return self.width * self.dtype.itemsize

    def need(self, tokens: int, chunking: Chunking) -> int:
        """Returns the peak bytes for one sample, beside the block's input and weights."""
        whole = tokens * self.row
        chunk = min(tokens, chunking.chunk)
        joined = whole if chunk < tokens else 0  # the size of each result that chunks are collected in
        narrow, wide = COPIES[self.accumulator_size, self.compiled]
        wide = min(wide, LEAN_WIDE_COPIES) if self.own_kernels else wide
        before = chunk * narrow * self.row + 3 * joined
        after = chunk * (self.row + wide * self.feed_forward * self.dtype.itemsize) + whole + joined
        copies = (
            ATTENTION_COPIES if chunking.group >= self.heads else (3 + ATTENTION_COPIES) * chunking.group / self.heads
        )
        return int(max(before, (3 + copies) * whole, after)) + SPARE_TOKENS * self.row

    def reserve(self, tokens: int, chunking: Chunking) -> int:
        """Returns what the allocator takes for that peak."""
        return int(
            self.need(tokens, chunking) * (GAPS if min(tokens, chunking.chunk) <= self._narrow(tokens) else WIDE_GAPS)
        )

    def usual(self, tokens: int, chunk: int) -> Chunking:
        """Returns the chunking to ask memory for. It is 2% slower than one piece, in two thirds of its memory."""
        return Chunking(min(chunk, self._narrow(tokens)), self.heads)

    def usual_need(self, batch: int, tokens: int, chunk: int) -> int:
        """Returns the bytes to ask for, the input included. Samples run one at a time, and are then stacked."""
        x = batch * tokens * self.row
        return x + max(2 * x, x - x // batch + self.reserve(tokens, self.usual(tokens, chunk)))

    def chunkings(self, tokens: int, chunk: int) -> list[Chunking]:
        """Lists the chunkings, the fastest first and the leanest last."""
        chunk = min(chunk, tokens)
        usual = self.usual(tokens, chunk)
        lean = (Chunking(min(usual.chunk, most), max(1, self.heads // parts)) for most, parts in LEAN_CHUNKINGS)
        return list(dict.fromkeys([Chunking(chunk, self.heads), usual, *lean]))

    def fitting(self, tokens: int, chunk: int, room: float) -> list[Chunking]:
        """Lists them from the first that fits, or else only the leanest."""
        chunkings = self.chunkings(tokens, chunk)
        return chunkings[
            next((i for i, chunking in enumerate(chunkings) if self.reserve(tokens, chunking) <= room), -1) :
        ]

    def _narrow(self, tokens: int) -> int:
        """Returns the chunk whose widest temporary is as large as Q."""
        widest = self.feed_forward * max(self.accumulator_size or 0, self.dtype.itemsize)
        return max(SMALLEST_CHUNK, tokens * self.row // widest)


def sampler_need(running: int, x: int, tokens: int, streaming: StreamingMemory) -> int:
    """Returns a sampler's bytes beside the loaded weights. A block takes `running` bytes, of which its input is `x`."""
    converting = x + streaming.sources + streaming.work
    return max(running, converting) + streaming.held + MARGIN + TOKEN_BYTES * tokens
