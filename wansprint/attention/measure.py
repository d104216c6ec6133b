"""Measures a head's error: its change to the residual stream, over the head's variation there between tokens.

Neither a constant in the head's output nor a scale that the output projection undoes affects this ratio.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.mask_estimation import ExactRows
from ..util.devices import Awaited, to_default_stream
from ..util.golden import GOLDEN
from .context import AttentionContext, OutputLayer

SAMPLE_ROWS = 128
LAST_ROWS = 16
SAMPLES = 256  # This many different sets of rows are precomputed.
TIMESTEP_STRIDE = 67  # The next timestep moves this far among those sets.
# An error of 1 in the log-sum-exp moves a mix of two unrelated results by at most this share of their size.
LSE_WEIGHT = 2**0.5 / 4
EXPONENT_BITS = 0x7F800000
SHARPEST_LOGITS = 64.0  # From this standard deviation on, INT8 moves a logit by about 1, so a few rows pick other keys.
UNSEEN_ROWS = 3  # By the rule of three, a sample of n rows with no wrong one still allows 3 in n to be wrong.


def head_errors(
    out: Tensor,
    exact: ExactRows,
    layer: OutputLayer,
    lse: Tensor | None,
    margin: float,
    sharp: Tensor | None = None,
    while_waiting: Callable[[Awaited], object] = lambda _: None,
) -> list[float]:
    """Estimates each head's relative error from the exact rows, plus `margin` standard errors for the other rows.

    The error is infinite if any row of the head is not finite. Heads marked in `sharp` [heads] are also charged for
    entirely wrong rows that the sample may have missed.
    """
    heads = len(layer.matrix)
    expected = exact.out.float()
    # This is 0 for a finite column and NaN for any other. It takes one pass over the result and no copy.
    nan_flags = out.sum(0, dtype=torch.float32) * 0
    both = torch.cat([out[exact.rows] - expected + nan_flags, expected - expected.mean(0)])
    error, signal = (_by_head(both, heads) @ layer.matrix).square_().sum(2).chunk(2, 1)
    variance = signal.mean(1).clamp_min(layer.negligible)
    if lse is not None and exact.lse is not None:
        lse_error = lse[:heads, exact.rows] - exact.lse + lse[:heads].sum(1, keepdim=True) * 0
        error = error + signal * (LSE_WEIGHT * lse_error).square()
    # Both results are rounded to their dtype, constant part included, and each rounding adds a variance of ulp² / 12.
    powers_of_two = (expected.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    rounding = (_by_head(powers_of_two, heads) * layer.channel_norms[:, None]).square_().sum(2).mean(1)
    unseen = 1 - len(exact.rows) / len(out)
    squares = upper_bound(error, 1, margin * math.sqrt(unseen))
    squares.sub_(rounding, alpha=torch.finfo(out.dtype).eps ** 2 / 6).clamp_min_(0)
    if sharp is not None:  # A row that picks another key's value is off by twice the variance.
        squares.addcmul_(sharp, signal.mean(1), value=2 * unseen * UNSEEN_ROWS / len(exact.rows))
    squares /= variance
    awaited = Awaited(squares)
    while_waiting(awaited)
    return [math.inf if math.isnan(square) else math.sqrt(square) for square in awaited.result().tolist()]


def sharp_heads(exact: ExactRows, k: Tensor, heads: int) -> Tensor:
    """Returns a mask [heads] of those whose logits vary so widely that rounding can change which key a row picks."""
    queries, keys = (_by_head(rows.float(), heads) for rows in (exact.q, k[exact.rows]))
    return (queries @ keys.mT).std(2, correction=0).mean(1) > SHARPEST_LOGITS * math.sqrt(keys.shape[2])


def upper_bound(squares: Tensor, dim: int, margin: float) -> Tensor:
    """Returns the mean of a sample of squared errors, plus `margin` times the standard error of that mean."""
    deviation, mean = torch.std_mean(squares, dim, correction=0)
    return torch.add(mean, deviation, alpha=margin / math.sqrt(squares.shape[dim]))


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1)).transpose(0, 1)


def sample_rows(tokens: int, device: torch.device, context: AttentionContext, count: int = SAMPLE_ROWS) -> Tensor:
    """Returns the last rows and a stratified sample of the others, which moves with the block and the timestep."""
    samples = _samples(tokens, count, device)
    return samples[(context.block + TIMESTEP_STRIDE * round(context.timestep)) % len(samples)]


@functools.lru_cache(maxsize=32)
def _samples(tokens: int, count: int, device: torch.device) -> Tensor:
    """Precomputes all sets of row indices, as [SAMPLES, count]."""
    if tokens <= count:
        return to_default_stream(torch.arange(tokens)[None], device)
    count -= LAST_ROWS
    edges = torch.arange(count + 1) * (tokens - LAST_ROWS) // count
    places = ((torch.arange(SAMPLES)[:, None] + torch.arange(count)).double() * GOLDEN).frac()
    spread = edges[:-1] + (places * edges.diff()).long()
    return to_default_stream(
        torch.cat([spread, torch.arange(tokens - LAST_ROWS, tokens).expand(SAMPLES, -1)], 1), device
    )
