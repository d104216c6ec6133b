"""How a video is cut into strips, and what each cut costs in memory and in arithmetic.

Attention needs whole frames, and is at the latents' size. So the layers of that size form one pass, which is never
cut, and all others a second. There, each layer computes only the rows that the following ones need.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from .conv import Conv, Strip
from .layers import Attention, Layer, begin_all

STRIP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
# Frames that exist beside the kept ones: inputs, results and those that wait. PyTorch's convolution also joins three.
WORK_FRAMES, JOINED_FRAMES = 6, 4
# The allocator's gaps. cudaMallocAsync's weigh more among the smaller frames of strips.
WHOLE_GAPS, STRIP_GAPS = 1.2, 1.8
MARGIN = 160 << 20
# More than this of what the first pass gives waits in RAM.
MOST_BETWEEN = 256 << 20
# Other models are unloaded for a cut that adds no more arithmetic than this.
USUAL_WORK = 1.2


class Video(NamedTuple):
    frames: int
    height: int
    width: int
    channels: int


class CutCost(NamedTuple):
    memory: int
    work: int
    """Only to compare it with another cut's."""


@dataclass(frozen=True)
class Pass:
    layers: Sequence[Layer]
    result: Video
    is_whole: bool

    @property
    def convs(self) -> list[Conv]:
        return [conv for layer in self.layers for conv in layer.convs]

    def strips(self, count: int) -> list[Strip]:
        height, count = self.result.height, 1 if self.is_whole else min(count, self.result.height)
        edges = (height * index // count for index in range(count + 1))
        return [Strip(start, stop, height, self.result.width) for start, stop in pairwise(edges)]

    def frames(self, count: int) -> int:
        """Of all strips together."""
        return self.result.frames * len(self.strips(count))

    def close(self) -> None:
        """Frees the frames that its layers have kept."""
        for conv in self.convs:
            conv.forget()

    def cost(self, count: int, joins_frames: bool) -> CutCost:
        """Its memory is in values. A strip in the middle has the most halo, and stands for all."""
        strips, convs = self.strips(count), self.convs
        begin_all(self.layers, strips[len(strips) // 2])
        kept = sum(conv.looks_back * conv.source.pixels * conv.channels for conv in convs)
        frame = max(max(conv.source.pixels * conv.channels, conv.strip.pixels * conv.outputs) for conv in convs)
        work = len(strips) * sum(conv.strip.pixels * conv.weights for conv in convs)
        return CutCost(kept + (WORK_FRAMES + JOINED_FRAMES * joins_frames) * frame, work)


def passes_of(layers: Sequence[Layer], video: Video) -> tuple[Pass, Pass]:
    zooming = [index for index, layer in enumerate(layers) if layer.zoom != 1]
    is_decoder = layers[zooming[0]].zoom > 1
    cut = zooming[0] if is_decoder else zooming[-1] + 1
    # Time is resampled right before the decoder's pixels, and right after the encoder's.
    cut += (layers[cut].frames_in > 1) - (is_decoder and layers[cut - 1].frames_out > 1)
    between = _result_of(layers[:cut], video)
    first, second = (
        Pass(some, result, any(isinstance(layer, Attention) for layer in some))
        for some, result in ((layers[:cut], between), (layers[cut:], _result_of(layers[cut:], between)))
    )
    return first, second


def _result_of(layers: Sequence[Layer], video: Video) -> Video:
    frames, height, width, channels = video
    for layer in layers:
        frames = 1 + (frames - 1) * layer.frames_out // layer.frames_in
        height, width = int(height * layer.zoom), int(width * layer.zoom)
        channels = layer.convs[-1].outputs if layer.convs else int(channels / layer.zoom**2)
    return Video(frames, height, width, channels)


@dataclass(frozen=True)
class Cuts:
    costs: dict[int, CutCost]
    """By the number of strips, with the memory in bytes."""
    waits_in_ram: bool

    @staticmethod
    def of(passes: tuple[Pass, Pass], itemsize: int, joins_frames: bool) -> "Cuts":
        between = math.prod(passes[0].result) * itemsize
        weights = sum(conv.weights * conv.scale**2 for each in passes for conv in each.convs) * itemsize
        fixed, costs = weights + between * (between <= MOST_BETWEEN) + MARGIN, {}
        for count in STRIP_COUNTS:
            values, works = zip(*(each.cost(count, joins_frames) for each in passes), strict=True)
            gaps = WHOLE_GAPS if count == 1 else STRIP_GAPS
            costs[count] = CutCost(fixed + int(gaps * max(values) * itemsize), sum(works))
        return Cuts(costs, between > MOST_BETWEEN)

    @property
    def usual_memory(self) -> int:
        """What the host should make room for. The weights are part of it, and leave the card again."""
        least = min(cost.work for cost in self.costs.values())
        return min(cost.memory for cost in self.costs.values() if cost.work <= USUAL_WORK * least)

    def fitting(self, free: float) -> list[int]:
        """The numbers of strips to try, the fastest first."""
        least = min(cost.memory for cost in self.costs.values())
        return [count for count, cost in self.costs.items() if cost.memory <= max(free, least)]
