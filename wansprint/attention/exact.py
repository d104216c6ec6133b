"""Exact attention, on SDPA's kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Q, K and V [L, C] and the number of heads -> [L, C]"""

KERNELS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}
SCORES_AT_ONCE = 1 << 28


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """q [L, C], k and v [S, C] -> [L, C]"""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(0, 1)[None] for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


def attend_in_pieces(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """For a GPU on which none of KERNELS works. There SDPA holds every score, 85 GB for the 14B model at 480p."""
    rows = max(1, SCORES_AT_ONCE // (heads * len(k)))
    return (
        attend(q, k, v, heads) if len(q) <= rows else torch.cat([attend(part, k, v, heads) for part in q.split(rows)])
    )


def preferring(kernels: Sequence[str]) -> AbstractContextManager[object]:
    """Inside, `attend` takes the first of these that accepts its shapes. With none, torch chooses."""
    if not kernels:
        return nullcontext()
    return sdpa_kernel([*(KERNELS[name] for name in kernels), SDPBackend.MATH], set_priority=True)


def on_kernels(kernels: Sequence[str], attention: Attention | None = None) -> Attention:
    """`attention`, by default the exact one, preferring these."""
    attention = attention or (attend if kernels else attend_in_pieces)

    def attend_on_kernels(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        with preferring(kernels):
            return attention(q, k, v, heads)

    return attend_on_kernels
