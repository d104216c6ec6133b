"""A whole block: `before`, self-attention, `after`, one sample at a time and in chunks of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention.exact import Attention, attend, preferring
from .graphs import Weights
from .signature import TOKENS, Graph


def chunk_tokens(device: torch.device, compiled: bool) -> int:
    """Eager code, and any code on a CPU, holds its intermediates in fp32, so it takes fewer tokens at once."""
    if device.type == "cpu":
        return 2048
    return TOKENS.most if compiled else 8192


@dataclass(frozen=True)
class BlockProgram:
    before: Graph
    after: Graph
    heads: int
    chunk: int
    kernels: tuple[str, ...] = ()
    """SDPA's kernels, the preferred one first."""
    self_attention: Attention = attend

    def __call__(self, weights: Weights, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor) -> Tensor:
        """x [B, L, C], e [B, T, 6, C], freqs [B, L, D/2, 2, 2], context [B, S, C]. A batch of 1 is broadcast."""
        batch, tokens = x.shape[:2]
        tokens_per_row = -(-tokens // e.shape[1])
        rows = torch.arange(tokens, dtype=torch.int32, device=x.device) // tokens_per_row
        samples = zip(*(t.expand(batch, *t.shape[1:]) for t in (x, e, freqs, context)), strict=True)
        with preferring(self.kernels):
            results = [self._sample(weights, rows, *sample) for sample in samples]
        return results[0][None] if batch == 1 else torch.stack(results)

    def _sample(self, weights: Weights, rows: Tensor, x: Tensor, e: Tensor, freqs: Tensor, context: Tensor) -> Tensor:
        q, k, v = in_chunks(len(x), self.chunk, lambda part: self.before(weights, x[part], e, rows[part], freqs[part]))
        y = self.self_attention(q, k, v, self.heads)
        del q, k, v
        [x] = in_chunks(len(x), self.chunk, lambda part: self.after(weights, x[part], y[part], e, rows[part], context))
        return x


def in_chunks(tokens: int, chunk: int, run: Callable[[slice], Sequence[Tensor]]) -> Sequence[Tensor]:
    """`run` gives tensors [tokens in its slice, any width]. Only one chunk's are held beside the whole results."""
    if tokens <= chunk:
        return run(slice(None))
    wholes: list[Tensor] = []
    for start in range(0, tokens, chunk):
        part = slice(start, start + chunk)
        pieces = run(part)
        wholes = wholes or [piece.new_empty(tokens, piece.shape[1]) for piece in pieces]
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[part] = piece
        del pieces, piece
    return wholes
