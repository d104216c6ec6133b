"""Rounding for FP8 weights that a LoRA has barely moved.

Such weights sit next to the codes that they came from. Rounding to nearest would pull them back and lose the LoRA, or
on a new grid distort its strength. Rounding at random on the old grid keeps it, and leaves most codes as they were.
"""

import torch
from torch import Tensor

from .fp8 import FP8, FP8_MAX, Matrix

# Above this change, relative to the weights, rounding to nearest is unbiased and has the smaller error.
SMALL_CHANGE = 0.03
# fp32 has 23 bits of mantissa and e4m3 has 3.
DROPPED_BITS = 20
SAMPLED_ROWS = 64


def sample_of(weight: Tensor) -> Tensor:
    return weight[:: len(weight) // SAMPLED_ROWS or 1]


def barely_moved(change: Tensor, before: Tensor) -> Tensor:
    """A bool on their device."""
    return change.norm() < SMALL_CHANGE * before.norm()


def round_on_grid(codes: Tensor, seed: int) -> Matrix:
    """`codes` [rows, columns] is fp32, counts in the source's scale, as does the result, and is overwritten."""
    peak = torch.linalg.vector_norm(codes, torch.inf, dim=1, keepdim=True).clamp_(min=1e-12) / FP8_MAX
    # The next power of two: it fits each row into FP8's range and maps the grid onto itself.
    stretch = peak / torch.frexp(peak).mantissa
    bits = codes.div_(stretch).view(torch.int32)
    generator = torch.Generator(codes.device).manual_seed(seed)
    noise = torch.empty_like(bits).random_(1 << DROPPED_BITS, generator=generator)
    bits.add_(noise).bitwise_and_(-(1 << DROPPED_BITS))
    return Matrix(codes.to(FP8), stretch)
