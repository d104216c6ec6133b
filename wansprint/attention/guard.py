"""Checks each attention call against exact attention on a sample of rows, and recomputes the heads that fail."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.mask_estimation import ExactRows
from ..kernels.sdpa import LseKernel
from .backends import Attention
from .context import AttentionContext
from .measure import head_errors, sample_rows, sharp_heads

DENSE_TOLERANCE = 0.05
CHECK_MARGIN = 2.0  # So many standard errors are added, since a sample says little if the error sits in a few rows.
WASTEFUL_SHARE = 0.4  # 8-bit attention saves about half the time, and recomputing this share of heads uses that up.
CHEAP_ATTEMPT = 0.25  # A failed head is tried again in the next step if it skipped at least this share of its work.


@dataclass
class GuardStats:
    """Collects the guard's outcomes for the status text. Each head counts once per call."""

    heads: int = 0
    recomputed: int = 0
    remembered: int = 0  # These heads went straight to exact attention, because they failed in an earlier step.
    worst: float = 0.0  # The worst error is infinite if a result was not finite.
    worst_kept: float = 0.0
    short_calls: int = 0  # These calls were so short that they went straight to exact attention.
    skipped: float | None = None  # Our sparse attention saved this many heads' worth of work.

    def add(self, error: float, is_kept: bool, skipped: float) -> None:
        self.worst = max(self.worst, error)
        if is_kept:
            self.worst_kept = max(self.worst_kept, error)
            self.skipped = None if self.skipped is None else self.skipped + skipped
        else:
            self.recomputed += 1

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
    """Holds a result that the guard has yet to check."""

    out: Tensor
    exact: ExactRows  # These rows must have had no part in producing `out`.
    skipped: Callable[[], list[float]] | None = None  # This returns the share of the work that each head saved.


Attempter = Callable[[Tensor, Tensor, Tensor, int, AttentionContext], Attempt]


@dataclass(frozen=True)
class Guard:
    """Runs a backend and checks each head separately, so the result does not depend on how the heads are grouped."""

    backend: Attention
    reference: LseKernel  # This exact kernel computes the sampled rows.
    fallback: LseKernel  # This exact kernel recomputes whole heads.
    tolerance: float
    stats: GuardStats
    rounds_logits: bool = True

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Tensor:
        return self.around(self._dense_attempt, q, k, v, heads, context)

    def around(
        self, attempt: Attempter, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
    ) -> Tensor:
        """Runs and checks `attempt`. Heads that fail, or that failed in an earlier step, get exact attention."""
        known = context.known_to_fail(heads)
        self.stats.heads += heads
        self.stats.remembered += len(known)
        if len(known) < heads:
            out, exact, skipped = attempt(q, k, v, heads, context)
            sharp = sharp_heads(exact, k, heads) if self.rounds_logits else None
            layer = context.output_of(out, heads)
            errors = head_errors(out, exact, layer, context.lse, CHECK_MARGIN, sharp, context.while_waiting)
            failed = [*known, *self._record_outcomes(errors, skipped() if skipped else [0.0] * heads, context)]
            if len(failed) < heads:
                return self._recompute(failed, out, q, k, v, heads, context)
            del out
        return self.fallback(q, k, v, heads, **context.lse_argument(heads))

    def exact_rows(self, q: Tensor, k: Tensor, v: Tensor, heads: int, rows: Tensor, with_lse: bool) -> ExactRows:
        lse = {"lse": q.new_empty(heads, len(rows), dtype=torch.float32)} if with_lse else {}
        queries = q[rows]
        return ExactRows(rows, queries, self.reference(queries, k, v, heads, **lse), lse.get("lse"))

    def _dense_attempt(self, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext) -> Attempt:
        exact = self.exact_rows(q, k, v, heads, sample_rows(len(q), q.device, context), context.lse is not None)
        return Attempt(self.backend(q, k, v, heads, context), exact)

    def _record_outcomes(self, errors: list[float], skipped: list[float], context: AttentionContext) -> list[int]:
        """Records the outcome of each attempted head, and returns the heads that failed."""
        known = context.known_to_fail(len(errors))
        attempted = [head for head in range(len(errors)) if head not in known]
        for head in attempted:
            is_kept = errors[head] <= self.tolerance
            self.stats.add(errors[head], is_kept, skipped[head])
            # A failed sparse attempt has cost little, and the next step estimates a new block mask.
            context.failed.note(context.first_head + head, not is_kept and skipped[head] < CHEAP_ATTEMPT)
        return [head for head in attempted if errors[head] > self.tolerance]

    def _recompute(
        self, failed: list[int], out: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int, context: AttentionContext
    ) -> Tensor:
        """Overwrites the failed heads one at a time, since cuDNN builds a plan for each new number of heads."""
        size = q.shape[1] // heads
        for head in failed:
            part = slice(head * size, (head + 1) * size)
            lse = context.from_head(head).lse_argument(1)
            out[:, part] = self.fallback(q[:, part], k[:, part], v[:, part], 1, **lse)
        return out
