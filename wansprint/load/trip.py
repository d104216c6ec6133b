"""One tensor's trip: to the device, to fp32, every LoRA added, rounded once."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..lora.delta import Delta
from ..quantize.fp8 import FP8, FP8_DTYPES, Matrix, quantize_rows
from ..quantize.rounding import SMALL_CHANGE, round_on_grid
from .upload import upload_ahead

SAMPLED_ROWS = 64


@dataclass(frozen=True, eq=False)
class Trip:
    name: str
    source: Tensor
    """Only ever read."""
    dtype: torch.dtype
    """Of the result. FP8 gets one scale a row."""
    unit: float = 1.0
    """The scale of an FP8 source."""
    deltas: tuple[Delta, ...] = ()
    decode: Callable[[Tensor], Tensor] | None = None
    """Gives a new fp32 tensor from a source in a format that only the host can read."""
    patch: Callable[[Tensor], Tensor] | None = None
    """A change that is more than a sum. It gets the fp32 weight, and may overwrite it."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.source, *(factor for delta in self.deltas for factor in delta.factors)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Trip":
        source, rest = tensors[0], iter(tensors[1:])
        deltas = tuple(replace(delta, factors=tuple(next(rest) for _ in delta.factors)) for delta in self.deltas)
        return replace(self, source=source, deltas=deltas)


def make_trips(trips: Sequence[Trip], device: torch.device, pinned: bool = True) -> Generator[Matrix, None, None]:
    """The results in order. Later tensors are copied while earlier ones are worked on."""
    # Allocated first and together: scattered among the fp32 sums, results would pin gigabytes of gaps in a GPU's pool.
    homes = deque(_home(trip, device) for trip in trips if device.type != "cpu")
    with closing(upload_ahead([trip.tensors for trip in trips], device, pinned)) as uploads:
        for trip, tensors in zip(trips, uploads, strict=True):
            result = _finish(trip.with_tensors(tensors))
            yield _move_in(result, homes.popleft()) if homes else result


def _home(trip: Trip, device: torch.device) -> Matrix:
    shape = trip.source.shape
    scale = torch.empty(shape[0], 1, dtype=torch.float32, device=device) if trip.dtype == FP8 else None
    return Matrix(torch.empty(shape, dtype=trip.dtype, device=device), scale)


def _move_in(result: Matrix, home: Matrix) -> Matrix:
    for tensor, place in zip(result, home, strict=True):
        if tensor is not None and place is not None:
            place.copy_(tensor)
    return home


def _finish(trip: Trip) -> Matrix:
    source = trip.source
    if not (trip.deltas or trip.patch or trip.decode):
        if source.dtype == trip.dtype == FP8:
            return Matrix(source, torch.full((len(source), 1), trip.unit, dtype=torch.float32, device=source.device))
        if trip.dtype != FP8 and trip.unit == 1:
            return Matrix(source.to(trip.dtype))
    weight = _add_changes(trip)
    if trip.dtype != FP8:
        return Matrix((weight if trip.unit == 1 else weight.mul_(trip.unit)).to(trip.dtype))
    if source.dtype in FP8_DTYPES and _barely_moved(weight, source):
        return round_on_grid(weight, trip.unit, seed=zlib.crc32(trip.name.encode()))
    codes, scale = quantize_rows(weight)
    assert scale is not None
    return Matrix(codes, scale * trip.unit)


def _add_changes(trip: Trip) -> Tensor:
    """In fp32 and in multiples of `trip.unit`, which folds the dequantizing into each LoRA's product."""
    if trip.decode:
        weight = trip.decode(trip.source)
    else:
        weight = trip.source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    for delta in trip.deltas:
        delta.add_to(weight, trip.unit)
    return trip.patch(weight.mul_(trip.unit)).div_(trip.unit) if trip.patch else weight


def _barely_moved(weight: Tensor, codes: Tensor) -> bool:
    stride = len(weight) // SAMPLED_ROWS or 1
    before = codes[::stride].float()
    return bool(torch.dist(weight[::stride], before) < SMALL_CHANGE * before.norm())
