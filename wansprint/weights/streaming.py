"""Streams the weights that are not on the device: the next block's are copied while one runs."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from ..quant.spec import WeightSpec
from ..util.golden import GOLDEN
from .upload import Transfer

BLOCK_PREFIX = re.compile(r".*?blocks?\.(\d+)(?=\.)")

SpecOf = Callable[[str], WeightSpec]


def group_of(name: str) -> str:
    """Names the layers that are streamed together with this one: its block, or another of the model's parts."""
    found = BLOCK_PREFIX.match(name)
    return found[0] if found else name.partition(".")[0]


def keeping_rank(name: str) -> float:
    """Ranks a layer, the lowest to be kept first. Kept blocks are spread out, so that copies have longer to arrive."""
    found = BLOCK_PREFIX.match(name)
    return int(found[1]) * GOLDEN % 1 if found else -1


@dataclass(frozen=True)
class _Prefetch:
    group: str
    specs: list[WeightSpec]
    transfer: Transfer


class Prefetcher:
    """Copies one group ahead. It expects the groups in the order of `absent`, and learns any other order."""

    def __init__(self, absent: Iterable[str], device: torch.device, pinned: bool) -> None:
        self._device = device
        self._pinned = pinned
        self._groups: dict[str, list[str]] = {}
        for name in absent:
            self._groups.setdefault(group_of(name), []).append(name)
        self._following = dict(pairwise(self._groups))
        self._last: str | None = None
        self._arrived: dict[str, WeightSpec] = {}
        self._coming: _Prefetch | None = None

    def take(self, names: Sequence[str], spec_of: SpecOf, keep: bool = False) -> list[WeightSpec]:
        """Returns specs of one group with their tensors on the device. With `keep`, they will be asked for again.

        Call `send_next` after it.
        """
        group = group_of(names[0])
        if names[0] not in self._arrived:
            self._advance(group, spec_of)
        specs = [self._arrived[name] for name in names]
        # A block that takes them one by one may ask for one twice.
        if len(names) == len(self._groups[group]) and not keep:
            self._arrived = {}
        return specs

    def send_next(self, spec_of: SpecOf) -> None:
        if self._coming is None and self._last in self._following:
            self._coming = self._send(self._following[self._last], spec_of)

    def arriving(self, is_due: Callable[[], bool]) -> list[str]:
        """Names the next group's weights, if the last one is done with and they arrive before `is_due()` holds."""
        if self._arrived or self._coming is None or not self._coming.transfer.arrives_before(is_due):
            return []
        return self._groups[self._coming.group]

    def held_bytes(self) -> int:
        specs = [*self._arrived.values(), *(self._coming.specs if self._coming else ())]
        return sum(tensor.nbytes for spec in specs for tensor in spec.tensors)

    def release(self) -> None:
        """Frees its memory on the card."""
        if self._coming:
            self._coming.transfer.discard()
        self._last = None
        self._arrived = {}
        self._coming = None

    def _advance(self, group: str, spec_of: SpecOf) -> None:
        if self._last is not None and self._last != group:
            self._following[self._last] = group
        if self._coming is None or self._coming.group != group:
            self.release()
            self._coming = self._send(group, spec_of)
        prefetch = self._coming
        self._coming = None
        self._last = group
        arrived = map(WeightSpec.with_tensors, prefetch.specs, prefetch.transfer.open())
        self._arrived = dict(zip(self._groups[group], arrived, strict=True))

    def _send(self, group: str, spec_of: SpecOf) -> _Prefetch:
        specs = [spec_of(name) for name in self._groups[group]]
        return _Prefetch(group, specs, Transfer([spec.tensors for spec in specs], self._device, self._pinned))
