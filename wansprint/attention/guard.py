"""Checks each call of a backend on the real tensors, and computes again what it got wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.sdpa import LseKernel
from ..kernels.survey import ExactRows
from .backends import Attention
from .context import AttentionContext
from .measure import head_errors, sample_rows, sharp_heads

DENSE_TOLERANCE = 0.05
CHECK_MARGIN = 2.0
"""In standard errors. Where a head's error sits in a few rows, the sample says little, and this asks for more."""
# 8-bit attention saves about half of the time, so from here on the heads that fall back use that up.
WASTEFUL_SHARE = 0.4
CHEAP_ATTEMPT = 0.25
"""The share of a head's work that has to be skipped for its failure to be forgotten."""


@dataclass
class GuardStats:
    """Counts each head once for each call."""

    heads: int = 0
    recomputed: int = 0
    remembered: int = 0
    """Heads that were exact at once, since they had failed in an earlier step."""
    worst: float = 0.0
    """Infinite if a result was not finite."""
    worst_kept: float = 0.0
    short_calls: int = 0
    """Calls that went straight to exact attention."""
    skipped: float | None = None
    """Of our sparse attention: the work that it saved, in heads."""

    def add(self, error: float, is_kept: bool, skipped: float) -> None:
        self.worst = max(self.worst, error)
        if is_kept:
            self.worst_kept = max(self.worst_kept, error)
            self.skipped = None if self.skipped is None else self.skipped + skipped
        else:
            self.recomputed += 1

    def clear(self) -> None:
        vars(self).update(vars(GuardStats()))

    @property
    def exact(self) -> int:
        return self.recomputed + self.remembered

    @property
    def advice(self) -> list[str]:
        if self.exact <= WASTEFUL_SHARE * self.heads:
            return []
        return ["With so many heads falling back, attention in mode exact is likely to be faster."]

    def as_dict(self) -> dict[str, float]:
        counts = {name: getattr(self, name) for name in ("heads", "recomputed", "remembered", "worst_kept")}
        return counts if self.skipped is None else counts | {"skipped": self.skipped / max(1, self.heads)}

    def describe(self) -> str:
        worst = f"{self.worst:.3f}" if math.isfinite(self.worst) else "NaN or infinity"
        text = f"Guard: worst error {worst}. {self.exact / self.heads:.1%} of the heads fell back to exact"
        text += f" ({self.exact} of {self.heads})."
        if self.remembered:
            text += f" {self.recomputed} were computed twice, and the others were known from an earlier step."
        if 0 < self.exact < self.heads:
            text += f" The worst error that was kept is {self.worst_kept:.3f}."
        if self.skipped is not None:
            text += f" {self.skipped / self.heads:.0%} of the work was skipped."
        return text


class Attempt(NamedTuple):
    """A result that is yet to be checked."""

    out: Tensor
    exact: ExactRows
    """Rows that had no part in making it."""
    skipped: Callable[[], list[float]] | None = None
    """Gives each head's share of the work that was saved."""


Attempter = Callable[[Tensor, Tensor, Tensor, int, AttentionContext], Attempt]


@dataclass(frozen=True)
class Guard:
    """It judges each head alone, so the result does not depend on which heads come in one call."""

    backend: Attention
    reference: LseKernel
    """Exact, for the sample."""
    fallback: LseKernel
    """Exact, for whole heads."""
    tolerance: float
    stats: GuardStats
    rounds_logits: bool = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
        return self.around(self._dense_attempt, q, k, v, heads, context)

    def around(
        self, attempt: Attempter, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
    ) -> Tensor:
        """Checks the attempt. The heads that fail, or that have failed in an earlier step, get exact attention."""
        known = context.known_to_fail(heads)
        self.stats.heads += heads
        self.stats.remembered += len(known)
        if len(known) < heads:
            out, exact, skipped = attempt(q, k, v, heads, context)
            context.before_waiting()
            sharp = sharp_heads(exact, k, heads) if self.rounds_logits else None
            errors = head_errors(out, exact, context.output_of(out, heads), context.lse, CHECK_MARGIN, sharp)
            failed = [*known, *self._failing(errors, skipped() if skipped else [0.0] * heads, context)]
            if len(failed) < heads:
                return self._with_exact(failed, out, q, k, v, heads, context)
            del out
        return self.fallback(q, k, v, heads, **context.lse_argument(heads))

    def exact_rows(self, q: Tensor, k: Tensor, v: Tensor, heads: int, rows: Tensor, with_lse: bool) -> ExactRows:
        lse = {"lse": q.new_empty(heads, len(rows), dtype=torch.float32)} if with_lse else {}
        queries = q[rows]
        return ExactRows(rows, queries, self.reference(queries, k, v, heads, **lse), lse.get("lse"))

    def _dense_attempt(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Attempt:
        exact = self.exact_rows(q, k, v, heads, sample_rows(len(q), q.device, context), context.lse is not None)
        return Attempt(self.backend(q, k, v, heads, context), exact)

    def _failing(self, errors: list[float], skipped: list[float], context: AttentionContext) -> list[int]:
        """Notes the outcome of each head that was attempted, and gives those that failed."""
        known = context.known_to_fail(len(errors))
        attempted = [head for head in range(len(errors)) if head not in known]
        for head in attempted:
            is_kept = errors[head] <= self.tolerance
            self.stats.add(errors[head], is_kept, skipped[head])
            # A sparse attempt that fails has cost little, and the next step chooses its blocks anew.
            context.failed.note(context.first_head + head, not is_kept and skipped[head] < CHEAP_ATTEMPT)
        return [head for head in attempted if errors[head] > self.tolerance]

    def _with_exact(
        self, failed: list[int], out: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
    ) -> Tensor:
        """Overwrites those heads one by one, since cuDNN builds a plan for each new number of heads."""
        size = q.shape[1] // heads
        for head in failed:
            part, lse = slice(head * size, (head + 1) * size), context.skipping(head).lse_argument(1)
            out[:, part] = self.fallback(q[:, part], k[:, part], v[:, part], 1, **lse)
        return out
