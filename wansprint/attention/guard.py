"""Checks each call of a backend on the real tensors, and computes again what it got wrong."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.sdpa import LseKernel
from ..kernels.survey import ExactRows
from ..util.devices import lasting
from ..util.golden import GOLDEN
from .backends import Attention
from .context import AttentionContext

DENSE_TOLERANCE = 0.05
SAMPLE_ROWS, LAST_ROWS = 128, 16
# How many different samples there are, and how far among them the next timestep moves.
SAMPLES, TIMESTEP_STRIDE = 256, 67
# 8-bit attention saves about half of the time, so from here on the heads that are computed twice use that up.
WASTEFUL_SHARE = 0.4
# The most that an error of 1 in the log-sum-exp moves a mix of two unrelated results, relative to their size.
LSE_WEIGHT = 2**0.5 / 4


@dataclass
class GuardStats:
    """Counts each head once for each call."""

    heads: int = 0
    recomputed: int = 0
    worst: float = 0.0
    """Infinite if a result was not finite."""
    worst_kept: float = 0.0
    short_calls: int = 0
    """Calls that went straight to exact attention."""
    skipped: float | None = None
    """Of our sparse attention: the work that it saved, in heads."""

    def add(self, errors: list[float], kept: list[int]) -> None:
        self.heads += len(errors)
        self.recomputed += len(errors) - len(kept)
        self.worst = max([self.worst, *errors])
        self.worst_kept = max([self.worst_kept, *(errors[head] for head in kept)])

    def clear(self) -> None:
        vars(self).update(vars(GuardStats()))

    @property
    def advice(self) -> list[str]:
        wasteful = self.recomputed > WASTEFUL_SHARE * self.heads
        return (
            ["With so many heads computed twice, attention in mode exact is likely to be faster."] if wasteful else []
        )

    def as_dict(self) -> dict[str, float]:
        counts = {"heads": self.heads, "recomputed": self.recomputed, "worst_kept": self.worst_kept}
        return counts if self.skipped is None else counts | {"skipped": self.skipped / max(1, self.heads)}

    def describe(self) -> str:
        worst = f"{self.worst:.3f}" if math.isfinite(self.worst) else "NaN or infinity"
        text = f"Guard: worst error {worst}. {self.recomputed / self.heads:.1%} of the heads fell back to exact"
        text += f" ({self.recomputed} of {self.heads})."
        if 0 < self.recomputed < self.heads:
            text += f" The worst error that was kept is {self.worst_kept:.3f}."
        if self.skipped is not None:
            text += f" {self.skipped / self.heads:.0%} of the work was skipped."
        return text


@dataclass(frozen=True)
class Guard:
    backend: Attention
    reference: LseKernel
    """Exact, for the sample."""
    fallback: LseKernel
    """Exact, for whole heads."""
    tolerance: float
    stats: GuardStats

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
        exact = self.exact_rows(q, k, v, heads, context, with_lse=context.lse is not None)
        return self.checked(functools.partial(self.backend, q, k, v, heads, context), exact, q, k, v, heads, context)[0]

    def exact_rows(
        self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext, with_lse: bool
    ) -> ExactRows:
        rows = sample_rows(len(q), q.device, context)
        lse = {"lse": q.new_empty(heads, len(rows), dtype=torch.float32)} if with_lse else {}
        return ExactRows(rows, queries := q[rows], self.reference(queries, k, v, heads, **lse), lse.get("lse"))

    def checked(
        self,
        attend: Callable[[], Tensor],
        exact: ExactRows,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        context: AttentionContext,
    ) -> tuple[Tensor, list[int]]:
        """The result, and the heads in it that are still `attend`'s."""
        out = attend()
        errors = _errors(out, exact, heads, context.lse)
        kept = [head for head, error in enumerate(errors) if error <= self.tolerance]
        # Where most heads fail, the others have probably passed by the luck of the sample.
        kept = kept if 2 * len(kept) >= heads else []
        self.stats.add(errors, kept)
        if not kept:
            del out
            return self.fallback(q, k, v, heads, **context.lse_argument(heads)), kept
        size = q.shape[1] // heads
        # One by one, since cuDNN builds a plan for each new number of heads.
        for head in set(range(heads)).difference(kept):
            part = slice(head * size, (head + 1) * size)
            out[:, part] = self.fallback(
                q[:, part], k[:, part], v[:, part], 1, **context.skipping(head).lse_argument(1)
            )
        return out, kept


def _errors(out: Tensor, exact: ExactRows, heads: int, lse: Tensor | None) -> list[float]:
    """Each head's relative error on the sample. Infinite for a head with NaN or infinity in any row."""
    expected = exact.out.float()
    # Zero for a finite column, and NaN for any other: one pass over the result, with no copy.
    poison = out.sum(0, dtype=torch.float32) * 0
    squares = torch.stack([out[exact.rows] - expected + poison, expected]).square_()
    squares = squares.unflatten(-1, (heads, -1))
    if lse is not None and exact.lse is not None:
        missed = lse[:heads, exact.rows] - exact.lse + lse[:heads].sum(1, keepdim=True) * 0
        squares[0].addcmul_(squares[1], (LSE_WEIGHT * missed.T[..., None]).square())
    sums = squares.sum((1, 3))
    if sums.is_cuda:  # waiting inside the copy would block the driver for the thread that streams weights
        torch.cuda.current_stream(sums.device).synchronize()
    wrong, whole = sums.tolist()
    errors = (math.sqrt(a / max(b, 1e-38)) for a, b in zip(wrong, whole, strict=True))
    return [math.inf if math.isnan(error) else error for error in errors]


def sample_rows(tokens: int, device: torch.device, context: AttentionContext) -> Tensor:
    """The last rows, and one from each equal stretch before them, at a place that moves with block and step."""
    samples = _samples(tokens, device)
    return samples[(context.block + TIMESTEP_STRIDE * round(context.timestep)) % len(samples)]


@functools.lru_cache(maxsize=16)
def _samples(tokens: int, device: torch.device) -> Tensor:
    """[SAMPLES, SAMPLE_ROWS]."""
    if tokens <= SAMPLE_ROWS:
        return lasting(torch.arange(tokens)[None], device)
    count = SAMPLE_ROWS - LAST_ROWS
    edges = torch.arange(count + 1) * (tokens - LAST_ROWS) // count
    places = ((torch.arange(SAMPLES)[:, None] + torch.arange(count)).double() * GOLDEN).frac()
    spread = edges[:-1] + (places * edges.diff()).long()
    return lasting(torch.cat([spread, torch.arange(tokens - LAST_ROWS, tokens).expand(SAMPLES, -1)], 1), device)
