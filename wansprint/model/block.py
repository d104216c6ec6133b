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
Pause = Callable[[], None]


def no_pause() -> None:
    pass


def chunk_tokens(device: torch.device, compiled: bool) -> int:
    """The most at once. Eager code, and any code on a CPU, holds more intermediates."""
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
    group: int | None = None
    """The most heads at once."""
    pause: Pause = no_pause
    """Called between pieces of work."""

    def __call__(
        self, weights: Weights, x: Tensor, e: Tensor, freqs: Tensor, *contexts: Tensor, rows: Tensor | None = None
    ) -> Tensor:
        """x [B, L, C], e [B, T, 6, C], freqs [B, L, D/2, 2, 2], contexts [B, S, C]. A batch of 1 is broadcast.

        `rows` [L] says which of the T timesteps each token has. By default each has an equal run of the tokens.
        """
        with preferring(self.kernels):
            [x] = by_sample(
                partial(self._sample, weights, _rows(x, e) if rows is None else rows), x, e, freqs, *contexts
            )
        return x

    def _sample(self, w: Weights, rows: Tensor, x: Tensor, e: Tensor, freqs: Tensor, *contexts: Tensor) -> Tensors:
        chunks = partial(in_chunks, len(x), self.chunk, pause=self.pause)
        q, k, v = chunks(lambda part: self.before(w, x[part], e, rows[part], freqs[part]))
        y = in_groups(self.self_attention, self.group, self.pause, q, k, v, self.heads, out=q)
        del q, k, v
        return chunks(lambda part: self.after(w, x[part], y[part], e, rows[part], *contexts))


@dataclass(frozen=True)
class OpenProgram:
    """A block whose two attentions are the host's, so that its patches on them apply."""

    before: Graph
    middle: Graph
    feed: Graph
    chunk: int
    pause: Pause = no_pause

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
        rows, chunks = _rows(x, e), partial(in_chunks, x.shape[1], self.chunk, pause=self.pause)

        def before(x: Tensor, e: Tensor, freqs: Tensor) -> Tensors:
            return chunks(lambda part: self.before(w, x[part], e, rows[part], freqs[part]))

        def middle(x: Tensor, y: Tensor, e: Tensor) -> Tensors:
            return chunks(lambda part: self.middle(w, x[part], y[part], e, rows[part]))

        def feed(x: Tensor, e: Tensor) -> Tensors:
            return chunks(lambda part: self.feed(w, x[part], e, rows[part]))

        x = cross_attention(*by_sample(middle, x, self_attention(*by_sample(before, x, e, freqs)), e))
        return by_sample(feed, x, e)[0]


def rotations(angles: Tensor) -> Tensor:
    """`freqs` [..., 2, 2] for RoPE's angles [...]."""
    return rotations_of(angles.float().cos(), angles.float().sin())


def rotations_of(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def _rows(x: Tensor, e: Tensor) -> Tensor:
    tokens = x.shape[1]
    return torch.arange(tokens, dtype=torch.int32, device=x.device) // -(-tokens // e.shape[1])


def by_sample(run: Callable[..., Tensors], *batches: Tensor) -> Tensors:
    """The first gives the batch size. Another with a batch of 1 is broadcast."""
    samples = zip(*(t.expand(len(batches[0]), *t.shape[1:]) for t in batches), strict=True)
    results = zip(*(run(*sample) for sample in samples), strict=True)
    return [parts[0][None] if len(parts) == 1 else torch.stack(parts) for parts in results]


def in_chunks(tokens: int, chunk: int, run: Callable[[slice], Tensors], pause: Pause = no_pause) -> Tensors:
    """`run` gives tensors [tokens in its slice, any width]. Only one chunk's are held beside the whole results."""
    if tokens <= chunk:
        return run(slice(None))
    wholes: list[Tensor] = []
    chunk = -(-tokens // -(-tokens // chunk))  # as many, but of one size
    for start in range(0, tokens, chunk):
        pause()
        part = slice(start, start + chunk)
        pieces = run(part)
        wholes = wholes or [piece.new_empty(tokens, piece.shape[1]) for piece in pieces]
        for whole, piece in zip(wholes, pieces, strict=True):
            whole[part] = piece
        del pieces, piece
    return wholes


def in_groups(
    attention: Attention,
    group: int | None,
    pause: Pause,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    out: Tensor | None = None,
) -> Tensor:
    """Self-attention on `group` heads at a time. With fewer than all, the result goes to `out`, which may be Q."""
    if group is None or group >= heads:
        return attention(q, k, v, heads)
    size, out = q.shape[1] // heads, torch.empty_like(q) if out is None else out
    for first in range(0, heads, group):
        pause()
        part = slice(first * size, (first + group) * size)
        some_q, some_k, some_v = (t[:, part].contiguous() for t in (q, k, v))
        out[:, part] = attention(some_q, some_k, some_v, min(group, heads - first))
        del some_q, some_k, some_v
    return out
