"""A whole block: `before`, self-attention, `after`, one sample at a time and in chunks of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..attention.exact import Attention, attend, preferring
from .graphs import Weights
from .signature import TOKENS, Graph

Tensors = Sequence[Tensor]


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

    def __call__(self, weights: Weights, x: Tensor, e: Tensor, freqs: Tensor, *contexts: Tensor) -> Tensor:
        """x [B, L, C], e [B, T, 6, C], freqs [B, L, D/2, 2, 2], contexts [B, S, C]. A batch of 1 is broadcast."""
        with preferring(self.kernels):
            [x] = by_sample(partial(self._sample, weights, _rows(x, e)), x, e, freqs, *contexts)
        return x

    def _sample(self, w: Weights, rows: Tensor, x: Tensor, e: Tensor, freqs: Tensor, *contexts: Tensor) -> Tensors:
        q, k, v = in_chunks(len(x), self.chunk, lambda part: self.before(w, x[part], e, rows[part], freqs[part]))
        y = self.self_attention(q, k, v, self.heads)
        del q, k, v
        return in_chunks(len(x), self.chunk, lambda part: self.after(w, x[part], y[part], e, rows[part], *contexts))


@dataclass(frozen=True)
class OpenProgram:
    """A block whose two attentions are the host's, so that its patches on them apply."""

    before: Graph
    middle: Graph
    feed: Graph
    chunk: int

    def __call__(
        self,
        w: Weights,
        x: Tensor,
        e: Tensor,
        freqs: Tensor,
        self_attention: Callable[[Tensor, Tensor, Tensor], Tensor],
        cross_attention: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Both take whole batches. `cross_attention` gets the tokens and their norm, and gives the new tokens."""
        rows = _rows(x, e)

        def before(x: Tensor, e: Tensor, freqs: Tensor) -> Tensors:
            return in_chunks(len(x), self.chunk, lambda part: self.before(w, x[part], e, rows[part], freqs[part]))

        def middle(x: Tensor, y: Tensor, e: Tensor) -> Tensors:
            return in_chunks(len(x), self.chunk, lambda part: self.middle(w, x[part], y[part], e, rows[part]))

        def feed(x: Tensor, e: Tensor) -> Tensors:
            return in_chunks(len(x), self.chunk, lambda part: self.feed(w, x[part], e, rows[part]))

        x = cross_attention(*by_sample(middle, x, self_attention(*by_sample(before, x, e, freqs)), e))
        return by_sample(feed, x, e)[0]


def rotations(angles: Tensor) -> Tensor:
    """`freqs` [..., 2, 2] for RoPE's angles [...]."""
    cos, sin = angles.float().cos(), angles.float().sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def _rows(x: Tensor, e: Tensor) -> Tensor:
    tokens = x.shape[1]
    return torch.arange(tokens, dtype=torch.int32, device=x.device) // -(-tokens // e.shape[1])


def by_sample(run: Callable[..., Tensors], *batches: Tensor) -> Tensors:
    """The first gives the batch size. Another with a batch of 1 is broadcast."""
    samples = zip(*(t.expand(len(batches[0]), *t.shape[1:]) for t in batches), strict=True)
    results = zip(*(run(*sample) for sample in samples), strict=True)
    return [parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in results]


def in_chunks(tokens: int, chunk: int, run: Callable[[slice], Tensors]) -> Tensors:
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
