"""Steps of the golden ratio, which fill a range evenly and follow no tile, frame or axis."""

import torch
from torch import Tensor

GOLDEN = (5**0.5 - 1) / 2


def spread_places(count: int, total: int) -> Tensor:
    """`count` indices below `total`."""
    return torch.arange(count, dtype=torch.float64).mul(GOLDEN).frac().mul(total).long()
