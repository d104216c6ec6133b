"""One tensor's trip: to the device, to fp32, every LoRA added, rounded once."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..lora.delta import Delta, add_all
from ..quantize.fp8 import FP8, FP8_DTYPES, Matrix, quantize_rows
from ..quantize.int8 import int8_rows, rotated_rows
from ..quantize.rounding import barely_moved, round_on_grid, sample_of
from .fused import can_fuse, fuse_and_round
from .upload import upload_ahead

SCALED = (FP8, torch.int8)


@dataclass(frozen=True, eq=False)
class Trip:
    name: str
    source: Tensor
    """Only ever read."""
    dtype: torch.dtype
    """Of the result. FP8 and INT8 get one scale a row."""
    unit: float = 1.0
    """The scale of an FP8 source."""
    deltas: tuple[Delta, ...] = ()
    decode: Callable[[Tensor], Tensor] | None = None
    """Gives a new fp32 tensor from a source in a format that only the host can read."""
    patch: Callable[[Tensor], Tensor] | None = None
    """A change that is more than a sum. It gets the fp32 weight, and may overwrite it."""
    decoded_shape: tuple[int, ...] | None = None
    rotate: bool = False
    """For INT8 that is to be multiplied with INT8 activations."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.decoded_shape or tuple(self.source.shape)

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @property
    def is_untouched(self) -> bool:
        return not (self.deltas or self.patch or self.decode)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.source, *(tensor for delta in self.deltas for tensor in delta.tensors)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Trip":
        source, rest = tensors[0], iter(tensors[1:])
        return replace(self, source=source, deltas=tuple(delta.with_tensors(rest) for delta in self.deltas))


def make_trips(trips: Sequence[Trip], device: torch.device, pinned: bool = True) -> Generator[Matrix, None, None]:
    """The results in order. Later tensors are copied while earlier ones are worked on."""
    # Allocated first and together: scattered among the fp32 sums, results would pin gigabytes of gaps in a GPU's pool.
    homes = deque(_home(trip, device) for trip in trips if device.type != "cpu")
    with closing(arrivals(trips, device, pinned)) as arrived:
        for trip in arrived:
            result = finish(trip)
            yield _move_in(result, homes.popleft()) if homes else result


def arrivals(trips: Sequence[Trip], device: torch.device, pinned: bool) -> Generator[Trip, None, None]:
    """Each trip with its tensors on the device."""
    with closing(upload_ahead([trip.tensors for trip in trips], device, pinned)) as uploads:
        for trip, tensors in zip(trips, uploads, strict=True):
            yield trip.with_tensors(tensors)


def finish(trip: Trip) -> Matrix:
    """On the device where its tensors are. The result may be the source itself."""
    source = trip.source
    if trip.is_untouched:
        if source.dtype == trip.dtype == FP8:
            return Matrix(source, torch.full((len(source), 1), trip.unit, dtype=torch.float32, device=source.device))
        if trip.dtype not in SCALED and trip.unit == 1:
            return Matrix(source.to(trip.dtype))
    if (trip.dtype == FP8 or trip.rotate) and not trip.patch:
        if trip.decode:  # the result is new, so `summed` need not copy it
            trip = replace(trip, source=trip.decode(source), decode=Tensor.contiguous)
        if can_fuse(trip.source, trip.deltas, trip.dtype):
            return fuse_and_round(trip.source, trip.deltas, trip.unit, trip.dtype, trip.seed)
    weight = summed(trip)
    if trip.dtype == FP8:
        return to_fp8(trip, weight)
    weight = weight if trip.unit == 1 else weight.mul_(trip.unit)
    if trip.dtype == torch.int8:
        return rotated_rows(weight) if trip.rotate else int8_rows(weight)
    return Matrix(weight.to(trip.dtype))


def summed(trip: Trip) -> Tensor:
    """In fp32 and in multiples of `trip.unit`, which folds the dequantizing into each LoRA's product."""
    if trip.decode:
        weight = trip.decode(trip.source).contiguous()
    else:
        weight = trip.source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    add_all(trip.deltas, weight, trip.unit)
    return trip.patch(weight.mul_(trip.unit)).div_(trip.unit) if trip.patch else weight


def to_fp8(trip: Trip, weight: Tensor, one_scale: bool = False) -> Matrix:
    """`weight` is the trip's sum, and is overwritten."""
    rows = weight.reshape(1, -1) if one_scale else weight
    if trip.source.dtype in FP8_DTYPES and _barely_moved(weight, trip.source):
        codes, scale = round_on_grid(rows, trip.seed)
    else:
        codes, scale = quantize_rows(rows)
    assert scale is not None
    return Matrix(codes.reshape(weight.shape), scale * trip.unit)


def _home(trip: Trip, device: torch.device) -> Matrix:
    scale = torch.empty(trip.shape[0], 1, dtype=torch.float32, device=device) if trip.dtype in SCALED else None
    return Matrix(torch.empty(trip.shape, dtype=trip.dtype, device=device), scale)


def _move_in(result: Matrix, home: Matrix) -> Matrix:
    for tensor, place in zip(result, home, strict=True):
        if tensor is not None and place is not None:
            place.copy_(tensor)
    return home


def _barely_moved(weight: Tensor, codes: Tensor) -> bool:
    before = sample_of(codes).float()
    return bool(barely_moved(sample_of(weight) - before, before))
