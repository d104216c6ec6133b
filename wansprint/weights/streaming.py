"""Which weights stay on the device, and how the rest are streamed: the next block's are copied while one runs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

import torch

from ..kernels.quantize import QuantizedWeight
from ..util.golden import GOLDEN
from .convert import WeightSpec, convert
from .upload import Transfer

BLOCK_PREFIX = re.compile(r".*?blocks?\.(\d+)(?=\.)")

Wanted = tuple[str, torch.dtype]
"""A tensor's name, and the dtype that it is converted to."""
SpecOf = Callable[[str, torch.dtype], WeightSpec]


class Residency(Enum):
    NOTHING = "it is copied and converted for each matmul"
    PACKED = "the file's own format, which is converted for each matmul"
    READY = "the converted weight"


class ResidencyOption(NamedTuple):
    residency: Residency
    size: int


def group_of(layer: str) -> str:
    """Layers that are streamed together: a block, or another of the model's parts."""
    return found[0] if (found := BLOCK_PREFIX.match(layer)) else layer.partition(".")[0]


def keeping_rank(layer: str) -> float:
    """The lowest are kept first. Kept blocks are spread among the streamed, whose copies then have longer to arrive."""
    return int(found[1]) * GOLDEN % 1 if (found := BLOCK_PREFIX.match(layer)) else -1


def plan_residency(layers: Sequence[Sequence[ResidencyOption]], room: float) -> list[Residency]:
    """Each layer's options are in order of speed, the fastest last, and so of size.

    Every layer gets its smallest before any gets a larger one: decoding is cheaper than a copy from RAM.
    """
    chosen = [ResidencyOption(Residency.NOTHING, 0)] * len(layers)
    for rank in range(max(map(len, layers), default=0)):
        for i, options in enumerate(layers):
            if rank < len(options) and (more := options[rank].size - chosen[i].size) <= room:
                chosen[i], room = options[rank], room - more
    return [option.residency for option in chosen]


@dataclass(frozen=True)
class _Prefetch:
    group: str
    specs: list[WeightSpec]
    transfer: Transfer


class Prefetcher:
    """It expects the blocks in the model's order, and learns where they are called in another."""

    def __init__(self, absent: Iterable[Wanted], device: torch.device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._groups: dict[str, list[Wanted]] = {}
        for wanted in absent:
            self._groups.setdefault(group_of(wanted[0]), []).append(wanted)
        self._following = dict(pairwise(self._groups))
        self._last: str | None = None
        self._arrived: dict[Wanted, WeightSpec] = {}
        self._coming: _Prefetch | None = None

    def take(self, wanted: Sequence[Wanted], spec_of: SpecOf, keep: bool = False) -> list[QuantizedWeight]:
        """Absent weights of one block, ready for the current stream. With `keep`, they will be asked for again."""
        group = group_of(wanted[0][0])
        if wanted[0] not in self._arrived:
            self._advance(group, spec_of)
        specs = [self._arrived[each] for each in wanted]
        # A block that takes them one by one may ask for one twice.
        if len(wanted) == len(self._groups[group]) and not keep:
            self._arrived = {}
        return [convert(spec) for spec in specs]

    def still_needs(self, most: int) -> int:
        """Of the `most` bytes that streaming takes, those that it does not hold yet."""
        specs = [*self._arrived.values(), *(self._coming.specs if self._coming else ())]
        return max(0, most - sum(tensor.nbytes for spec in specs for tensor in spec.tensors))

    def release(self) -> None:
        """Frees its memory on the card."""
        if self._coming:
            self._coming.transfer.discard()
        self._last, self._arrived, self._coming = None, {}, None

    def _advance(self, group: str, spec_of: SpecOf) -> None:
        if self._last is not None and self._last != group:
            self._following[self._last] = group
        if self._coming is None or self._coming.group != group:
            self.release()
            self._coming = self._send(group, spec_of)
        prefetch, self._coming, self._last = self._coming, None, group
        arrived = map(WeightSpec.with_tensors, prefetch.specs, prefetch.transfer.open())
        self._arrived = dict(zip(self._groups[group], arrived, strict=True))
        if group in self._following:
            self._coming = self._send(self._following[group], spec_of)

    def _send(self, group: str, spec_of: SpecOf) -> _Prefetch:
        specs = [spec_of(*wanted) for wanted in self._groups[group]]
        return _Prefetch(group, specs, Transfer([spec.tensors for spec in specs], self._device, self._pinned))
