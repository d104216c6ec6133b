"""The error of attention: what it changes in the residual stream, against what the head varies there between tokens.

A constant in a head's result, or a scale that the output layer undoes, changes neither of the two.
"""

import functools
import math

import torch
from torch import Tensor

from ..kernels.survey import ExactRows
from ..util.devices import lasting
from ..util.golden import GOLDEN
from .context import AttentionContext, OutputLayer

SAMPLE_ROWS, LAST_ROWS = 128, 16
# How many different samples there are, and how far among them the next timestep moves.
SAMPLES, TIMESTEP_STRIDE = 256, 67
# The most that an error of 1 in the log-sum-exp moves a mix of two unrelated results, relative to their size.
LSE_WEIGHT = 2**0.5 / 4
EXPONENT_BITS = 0x7F800000
SHARPEST_LOGITS = 64.0
"""From this deviation on, 8 bits move a logit by about 1. A few rows then pick another key, and the rest are exact."""
UNSEEN_ROWS = 3
"""The rule of three: a sample of n rows with no wrong one still allows 3 in n to be wrong."""


def head_errors(
    out: Tensor, exact: ExactRows, layer: OutputLayer, lse: Tensor | None, margin: float, sharp: Tensor | None = None
) -> list[float]:
    """Gives each head's relative error, from its exact rows, with `margin` standard errors added for the other rows.

    It is infinite for a head with NaN or infinity in any row. Heads that are `sharp` are charged for wholly wrong rows
    that the sample may have missed.
    """
    heads, expected = len(layer.matrix), exact.out.float()
    # Zero for a finite column, and NaN for any other: one pass over the result, with no copy.
    poison = out.sum(0, dtype=torch.float32) * 0
    both = torch.cat([out[exact.rows] - expected + poison, expected - expected.mean(0)])
    wrong, varying = (_by_head(both, heads) @ layer.matrix).square_().sum(2).chunk(2, 1)
    size = varying.mean(1).clamp_min(layer.negligible)
    if lse is not None and exact.lse is not None:
        missed = lse[:heads, exact.rows] - exact.lse + lse[:heads].sum(1, keepdim=True) * 0
        wrong = wrong + varying * (LSE_WEIGHT * missed).square()
    # Both results are rounded to their dtype, constant part included. Each adds a twelfth of its step's square.
    binades = (expected.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    rounding = (_by_head(binades, heads) * layer.lengths[:, None]).square_().sum(2).mean(1)
    unseen = 1 - len(exact.rows) / len(out)
    squares = upper_bound(wrong, 1, margin * math.sqrt(unseen))
    squares.sub_(rounding, alpha=torch.finfo(out.dtype).eps ** 2 / 6).clamp_min_(0)
    if sharp is not None:  # another key's value is off by twice the variance
        squares.addcmul_(sharp, varying.mean(1), value=2 * unseen * UNSEEN_ROWS / len(exact.rows))
    squares /= size
    if squares.is_cuda:  # waiting inside the copy would block the driver for the thread that streams weights
        torch.cuda.current_stream(squares.device).synchronize()
    return [math.inf if math.isnan(square) else math.sqrt(square) for square in squares.tolist()]


def sharp_heads(exact: ExactRows, k: Tensor, heads: int) -> Tensor:
    """Tells for each head whether its logits spread so widely that rounding can change which key a row picks."""
    queries, keys = (_by_head(rows.float(), heads) for rows in (exact.q, k[exact.rows]))
    return (queries @ keys.mT).std(2, correction=0).mean(1) > SHARPEST_LOGITS * math.sqrt(keys.shape[2])


def upper_bound(squares: Tensor, dim: int, margin: float) -> Tensor:
    """Gives the mean of a sample of squared errors, plus `margin` times the standard error of that mean."""
    deviation, mean = torch.std_mean(squares, dim, correction=0)
    return torch.add(mean, deviation, alpha=margin / math.sqrt(squares.shape[dim]))


def _by_head(rows: Tensor, heads: int) -> Tensor:
    return rows.unflatten(1, (heads, -1)).transpose(0, 1)


def sample_rows(tokens: int, device: torch.device, context: AttentionContext, count: int = SAMPLE_ROWS) -> Tensor:
    """The last rows, and one from each equal stretch before them, at a place that moves with block and step."""
    samples = _samples(tokens, count, device)
    return samples[(context.block + TIMESTEP_STRIDE * round(context.timestep)) % len(samples)]


@functools.lru_cache(maxsize=32)
def _samples(tokens: int, count: int, device: torch.device) -> Tensor:
    """[SAMPLES, count]."""
    if tokens <= count:
        return lasting(torch.arange(tokens)[None], device)
    count -= LAST_ROWS
    edges = torch.arange(count + 1) * (tokens - LAST_ROWS) // count
    places = ((torch.arange(SAMPLES)[:, None] + torch.arange(count)).double() * GOLDEN).frac()
    spread = edges[:-1] + (places * edges.diff()).long()
    return lasting(torch.cat([spread, torch.arange(tokens - LAST_ROWS, tokens).expand(SAMPLES, -1)], 1), device)
