"""A kernel's call as data, so that it can also be compiled for a card that is not there."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    options: dict[str, Any]
    """Triton's own, such as num_warps."""

    def run(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            self.kernel[self.grid](*self.arguments, **self.options)
