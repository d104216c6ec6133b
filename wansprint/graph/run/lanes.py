"""The streams behind a schedule's lanes. They are made on first use, and kept until `release`."""

import functools
import weakref

import torch

from ..green import Partition, free_stream_memory
from .schedule import CALLER, LaneId


class Lanes:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.runs: weakref.WeakSet[object] = weakref.WeakSet()
        """Those that go on, or that an exception's traceback keeps alive along with their tensors."""
        self.plain: dict[int, torch.cuda.Stream] = {}
        self.partitions: dict[tuple[int, ...], Partition] = {}

    def stream(self, lane: LaneId) -> torch.cuda.Stream:
        if lane == CALLER:
            return torch.cuda.current_stream(self.device)
        if lane.counts:
            return self.partition(lane.counts).streams[lane.number]
        if lane.number not in self.plain:
            self.plain[lane.number] = torch.cuda.Stream(self.device)
        return self.plain[lane.number]

    def partition(self, counts: tuple[int, ...]) -> Partition:
        if counts not in self.partitions:
            self.partitions[counts] = Partition(self.device, counts)
        return self.partitions[counts]

    def release(self) -> None:
        """Left to the next call while a run lives: cudaMallocAsync frees a tensor on the stream that made it."""
        if self.runs:
            return
        if self.plain:
            free_stream_memory(self.device)
            self.plain.clear()
        while self.partitions:
            self.partitions.popitem()[1].close()


@functools.cache
def lanes_on(device: torch.device) -> Lanes:
    return Lanes(device)
