"""Streams the weights that do not fit: while one block runs, the next one's sources are copied to the card."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from ..quantize.fp8 import Matrix
from .budget import group_of
from .trip import Trip, finish
from .upload import Parcel

Wanted = tuple[str, torch.dtype]
"""A tensor's name, and the dtype that its trip is to give."""
TripOf = Callable[[str, torch.dtype], Trip]


@dataclass(frozen=True)
class _Shipment:
    group: str
    trips: list[Trip]
    parcel: Parcel


class Conveyor:
    """It expects the blocks in the model's order, and learns where they are called in another."""

    def __init__(self, absent: Iterable[Wanted], device: torch.device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._groups: dict[str, list[Wanted]] = {}
        for wanted in absent:
            self._groups.setdefault(group_of(wanted[0]), []).append(wanted)
        self._following = dict(pairwise(self._groups))
        self._last: str | None = None
        self._arrived: dict[Wanted, Trip] = {}
        self._coming: _Shipment | None = None

    @property
    def is_idle(self) -> bool:
        return not self._groups

    def take(self, wanted: Sequence[Wanted], trip_of: TripOf) -> list[Matrix]:
        """Absent weights of one block, ready for the current stream."""
        group = group_of(wanted[0][0])
        if wanted[0] not in self._arrived:
            self._advance(group, trip_of)
        trips = [self._arrived[each] for each in wanted]
        if len(wanted) == len(self._groups[group]):  # a block that takes them one by one may ask for one twice
            self._arrived = {}
        return [finish(trip) for trip in trips]

    def release(self) -> None:
        """Frees its memory on the card."""
        if self._coming:
            self._coming.parcel.discard()
        self._last, self._arrived, self._coming = None, {}, None

    def _advance(self, group: str, trip_of: TripOf) -> None:
        if self._last is not None and self._last != group:
            self._following[self._last] = group
        if self._coming is None or self._coming.group != group:
            self.release()
            self._coming = self._send(group, trip_of)
        shipment, self._coming, self._last = self._coming, None, group
        arrived = map(Trip.with_tensors, shipment.trips, shipment.parcel.open())
        self._arrived = dict(zip(self._groups[group], arrived, strict=True))
        if group in self._following:
            self._coming = self._send(self._following[group], trip_of)

    def _send(self, group: str, trip_of: TripOf) -> _Shipment:
        trips = [trip_of(*wanted) for wanted in self._groups[group]]
        return _Shipment(group, trips, Parcel([trip.tensors for trip in trips], self._device, self._pinned))
