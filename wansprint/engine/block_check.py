"""Measures what rounding to 8 bits costs a block's layers, on some of the video's own tokens.

The block runs on those tokens, uncompiled. Each weight has kept a few of its rows unrounded, and their product with
the unrounded input is the reference for those channels of the layer's result.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.context import SMALLEST_VARIANCE, AttentionContext
from ..attention.measure import sample_rows
from ..kernels.sdpa import attend
from ..quant.format import checked_rows
from ..util.devices import Awaited
from .block import BlockConfig, Weights, after, before, feed, middle

TOKENS = 256
LEAST_VARIATION = 0.5
"""An error is relative to how the tokens differ, and to this share of their mean: some layers' results hardly vary."""


class OutOfLine(Exception):
    """A block's 8-bit error is too large, so its result is dropped."""


def block_error(
    config: BlockConfig,
    weights: Weights,
    context: AttentionContext,
    rows: Tensor,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    *contexts: Tensor,
) -> Awaited:
    """Starts the measurement on the batch's first sample, whose result is the worst layer's error.

    The tokens attend only to each other. Without `contexts`, cross-attention is left out.
    """
    results = []
    references = []

    def watch(layer: str, unrounded: Tensor, result: Tensor) -> None:
        rows = weights[f"{layer}.sample"]
        bias = checked_rows(weights[f"{layer}.bias"])
        results.append(checked_rows(result.T).T)
        references.append(F.linear(unrounded.float(), rows.float(), bias.float()))

    config = replace(config, watch=watch)
    tokens = sample_rows(x.shape[1], x.device, context, TOKENS)
    x = x[0, tokens]
    e = e[0]
    rows = rows[tokens]
    q, k, v = before(config, weights, x, e, rows, freqs[0, tokens])
    attended = attend(q, k, v, config.heads)
    if contexts:
        after(config, weights, x, attended, e, rows, *(each[0, tokens % each.shape[1]] for each in contexts))
    else:
        feed(config, weights, middle(config, weights, x, attended, e, rows)[0], e, rows)

    expected = torch.stack(references)
    variance, mean = torch.var_mean(expected, 1, correction=0)
    variance = torch.addcmul(variance, mean, mean, value=LEAST_VARIATION**2).clamp_min(SMALLEST_VARIANCE)
    squares = (torch.stack(results) - expected).square().mean(1) / variance
    return Awaited(squares.median(1).values.amax().sqrt().nan_to_num(math.inf, math.inf))
