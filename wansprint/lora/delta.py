"""Changes to a weight that only add to it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Delta:
    """`scale * up @ down` for two factors, `scale * diff` for one."""

    factors: tuple[Tensor, ...]
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.factors) == 1:
            return tuple(self.factors[0].shape)
        up, down = self.factors
        return (up.shape[0], *down.shape[1:])

    def fits(self, shape: Iterable[int]) -> bool:
        """Files drop axes of size 1, and flatten a convolution's kernel into its input axis."""
        rows, *rest = wanted = tuple(shape)
        squeezed = [n for n in wanted if n != 1]
        return [n for n in self.shape if n != 1] == squeezed or self.shape == (rows, math.prod(rest))

    def add_to(self, weight: Tensor, unit: float = 1.0) -> None:
        """In place on a contiguous fp32 `weight` that counts in multiples of `unit`."""
        if len(self.factors) == 1:
            weight.add_(self.factors[0].float().reshape(weight.shape), alpha=self.scale / unit)
            return
        up, down = (factor.float().flatten(1) for factor in self.factors)
        weight.view(len(up), -1).addmm_(up, down, alpha=self.scale / unit)


def in_fixed_order(deltas: list[Delta]) -> list[Delta]:
    """Sorted by content: float addition does not commute to the last bit, and FP8 turns that bit into 1%."""
    return sorted(deltas, key=_content) if len(deltas) > 1 else deltas


def _content(delta: Delta) -> tuple[float, list[list[float]]]:
    flat = (factor.flatten() for factor in delta.factors)
    return delta.scale, [values[:: len(values) // 64 + 1].float().tolist() for values in flat]
