"""Checks each call of a backend on the real tensors, and computes again what it got wrong."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .constants import lasting
from .exact import Attention

SAMPLE_ROWS, LAST_ROWS = 128, 16


@dataclass
class Tally:
    """Counts each head once for each call."""

    heads: int = 0
    recomputed: int = 0
    worst: float = 0.0
    """Infinite if a result was not finite."""
    worst_kept: float = 0.0
    short_calls: int = 0
    """Calls that went straight to exact attention."""

    def add(self, errors: list[float], kept: list[int]) -> None:
        self.heads += len(errors)
        self.recomputed += len(errors) - len(kept)
        self.worst = max([self.worst, *errors])
        self.worst_kept = max([self.worst_kept, *(errors[head] for head in kept)])

    def clear(self) -> None:
        vars(self).update(vars(Tally()))

    def describe(self) -> str:
        worst = f"{self.worst:.3f}" if math.isfinite(self.worst) else "NaN or infinity"
        text = f"Guard: worst error {worst}. {self.recomputed / self.heads:.1%} of the heads fell back to exact"
        text += f" ({self.recomputed} of {self.heads})."
        if 0 < self.recomputed < self.heads:
            text += f" The worst error that was kept is {self.worst_kept:.3f}."
        return text


@dataclass(frozen=True)
class Guard:
    backend: Attention
    reference: Attention
    """Exact, for the sample."""
    fallback: Attention
    """Exact, for whole heads."""
    tolerance: float
    tally: Tally

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        out = self.backend(q, k, v, heads)
        errors = self._errors(q, k, v, out, heads)
        kept = [head for head, error in enumerate(errors) if error <= self.tolerance]
        # Where most heads fail, the others have probably passed by the luck of the sample.
        kept = kept if 2 * len(kept) >= heads else []
        self.tally.add(errors, kept)
        if not kept:
            del out
            return self.fallback(q, k, v, heads)
        size = q.shape[1] // heads
        # One by one, since cuDNN builds a plan for each new number of heads.
        for head in set(range(heads)).difference(kept):
            part = slice(head * size, (head + 1) * size)
            out[:, part] = self.fallback(q[:, part], k[:, part], v[:, part], 1)
        return out

    def _errors(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, heads: int) -> list[float]:
        """Each head's relative error on the sample. Infinite for a head with NaN or infinity in any row."""
        rows = sample_rows(len(q), q.device)
        expected = self.reference(q[rows], k, v, heads).float()
        # Zero for a finite column, and NaN for any other: one pass over the result, with no copy.
        poison = out.sum(0, dtype=torch.float32) * 0
        squares = torch.stack([out[rows] - expected + poison, expected]).square_()
        sums = squares.unflatten(-1, (heads, -1)).sum((1, 3))
        if sums.is_cuda:  # waiting inside the copy would block the driver for the thread that streams weights
            torch.cuda.current_stream(sums.device).synchronize()
        wrong, whole = sums.tolist()
        errors = (math.sqrt(a / max(b, 1e-38)) for a, b in zip(wrong, whole, strict=True))
        return [math.inf if math.isnan(error) else error for error in errors]


@functools.lru_cache(maxsize=16)
def sample_rows(tokens: int, device: torch.device) -> Tensor:
    """The last rows, and one from each equal stretch before them, at a place that follows no tile or frame."""
    if tokens <= SAMPLE_ROWS:
        return lasting(torch.arange(tokens), device)
    count, golden = SAMPLE_ROWS - LAST_ROWS, (5**0.5 - 1) / 2
    edges = [i * (tokens - LAST_ROWS) // count for i in range(count + 1)]
    spread = [edges[i] + int(i * golden % 1 * (edges[i + 1] - edges[i])) for i in range(count)]
    return lasting(torch.tensor([*spread, *range(tokens - LAST_ROWS, tokens)]), device)
