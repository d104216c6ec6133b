"""What a LoRA adds to one weight."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import torch
from torch import Tensor

Factors = tuple[Tensor, ...]
"""`up @ down` for two, the tensor itself for one."""


class Join(Enum):
    KRONECKER = "LoKr"
    HADAMARD = "LoHa"


@dataclass(frozen=True, eq=False)
class Delta:
    """`strength * scale * factors`, or with `join` that product of `factors` and `others`."""

    factors: Factors
    scale: float = 1.0
    others: Factors = ()
    join: Join | None = None
    magnitude: Tensor | None = None
    """DoRA: the length of each row [rows, 1], or each column [1, columns], after the sum."""
    strength: float = 1.0
    reshape: tuple[int, ...] | None = None
    """A control LoRA gives the patch embedding more input channels, which start as zeros: its new shape."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = shape_of(self.factors)
        if self.join is not Join.KRONECKER:
            return shape
        rows, columns, *kernel = shape_of(self.others)
        return (shape[0] * rows, shape[1] * columns, *kernel)

    @property
    def tensors(self) -> Factors:
        return (*self.factors, *self.others, *(() if self.magnitude is None else (self.magnitude,)))

    def with_tensors(self, tensors: Iterator[Tensor]) -> "Delta":
        """Takes as many as `self.tensors` has."""
        factors, others = (tuple(next(tensors) for _ in group) for group in (self.factors, self.others))
        magnitude = None if self.magnitude is None else next(tensors)
        return replace(self, factors=factors, others=others, magnitude=magnitude)

    def fits(self, shape: Iterable[int]) -> bool:
        """Files drop axes of size 1, and flatten a convolution's kernel into its input axis."""
        wanted, new = tuple(shape), self.reshape
        if new and new != wanted:
            if len(wanted) != 5 or (new[:1], new[2:]) != (wanted[:1], wanted[2:]) or new[1] < wanted[1]:
                return False
            wanted = new
        rows, *rest = wanted
        squeezed = [n for n in wanted if n != 1]
        return [n for n in self.shape if n != 1] == squeezed or self.shape == (rows, math.prod(rest))

    def add_to(self, weight: Tensor, source_scale: float = 1.0, base: Tensor | None = None) -> None:
        """In place on a contiguous fp32 `weight` that counts in multiples of `source_scale`.

        A DoRA's change depends on the weight that it was trained on. That is `base`, else `weight`.
        """
        if self.magnitude is not None:
            base = weight if base is None else base
            weight.add_(self._rescaled(base, self.magnitude, source_scale).sub_(base), alpha=self.strength)
        elif self.join is None and len(self.factors) == 2:
            up, down = (factor.float().flatten(1) for factor in self.factors)
            weight.view(len(up), -1).addmm_(up, down, alpha=self.strength * self.scale / source_scale)
        else:
            weight.add_(self._dense().reshape(weight.shape), alpha=self.strength * self.scale / source_scale)

    def _dense(self) -> Tensor:
        first = _product(self.factors)
        if self.join is None:
            return first
        second = _product(self.others).flatten(1)
        return torch.kron(first.contiguous(), second.contiguous()) if self.join is Join.KRONECKER else first * second

    def _rescaled(self, base: Tensor, magnitude: Tensor, source_scale: float) -> Tensor:
        moved = base.add(self._dense().reshape(base.shape), alpha=self.scale / source_scale).view(*base.shape[:2], -1)
        lengths = torch.linalg.vector_norm(moved, dim=(1, 2) if len(magnitude) > 1 else (0, 2), keepdim=True)
        return moved.div_(lengths.clamp_(min=1e-12)).mul_(magnitude.float()[..., None] / source_scale).view(base.shape)


def shape_of(factors: Factors) -> tuple[int, ...]:
    return tuple(factors[0].shape) if len(factors) == 1 else (len(factors[0]), *factors[1].shape[1:])


def _product(factors: Factors) -> Tensor:
    return factors[0].float() if len(factors) == 1 else factors[0].float().flatten(1) @ factors[1].float().flatten(1)


def add_all(deltas: Sequence[Delta], weight: Tensor, source_scale: float) -> Tensor:
    """In place, unless one widens it. Each DoRA sees the weight as it was before any, so no order matters."""
    base = weight.clone() if any(delta.magnitude is not None for delta in deltas[1:]) else None
    for delta in sorted(deltas, key=lambda delta: widened(weight.shape, [delta])):
        weight, base = padded(weight, delta), None if base is None else padded(base, delta)
        delta.add_to(weight, source_scale, base)
    return weight


def widened(shape: Sequence[int], deltas: Iterable[Delta]) -> tuple[int, ...]:
    return max([tuple(shape), *(delta.reshape for delta in deltas if delta.reshape)])


def padded(weight: Tensor, delta: Delta) -> Tensor:
    if (shape := widened(weight.shape, [delta])) == weight.shape:
        return weight
    return torch.cat([weight, weight.new_zeros(len(weight), shape[1] - weight.shape[1], *shape[2:])], 1)


def in_fixed_order(deltas: list[Delta]) -> list[Delta]:
    """Sorted by content: float addition does not commute to the last bit, and FP8 turns that bit into 1%."""
    return sorted(deltas, key=_content) if len(deltas) > 1 else deltas


def _content(delta: Delta) -> tuple[float, list[list[float]]]:
    flat = (tensor.flatten() for tensor in delta.tensors)
    return delta.strength * delta.scale, [values[:: len(values) // 64 + 1].float().tolist() for values in flat]
