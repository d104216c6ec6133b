"""What self-attention is told."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.sdpa import AttentionKernel


class AttentionSpec(NamedTuple):
    """Where attention is to run. A backend is probed and timed once for each."""

    device: torch.device
    dtype: torch.dtype
    head_size: int


@dataclass(frozen=True)
class AttentionContext:
    """Which call this is. It depends on nothing that ran before, so a seed gives the same video."""

    grid: tuple[int, int, int] | None = None
    """The video's tokens as frames, rows and columns. Some variants add others, such as a reference image's."""
    timestep: float = 0.0
    """The sampler's step, from 1000 for pure noise down to 0. The largest, where frames have their own."""
    block: int = 0
    """VACE's blocks count on after the model's own."""
    first_head: int = 0
    """The place of Q's first head among the model's, where heads are split into groups or over ranks."""

    def skipping(self, heads: int) -> "AttentionContext":
        return replace(self, first_head=self.first_head + heads)


Attention = Callable[[Tensor, Tensor, Tensor, int, AttentionContext], Tensor]
"""Q, K and V [L, C], the number of heads, and the context -> [L, C]"""


def ignoring_context(kernel: AttentionKernel) -> Attention:
    return lambda q, k, v, heads, _: kernel(q, k, v, heads)
