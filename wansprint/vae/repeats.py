"""Takes frames through layers, and computes nothing twice where they repeat.

A layer that has seen the same frame for as long as it looks back must give the same result again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.convolution import Features
from .conv import raw_of
from .layers import Layer


class Repeat(NamedTuple):
    frame: Tensor
    times: int = 1


def repeats_in(frames: Tensor) -> list[Repeat]:
    changes = (index for index in range(1, len(frames)) if not torch.equal(frames[index], frames[index - 1]))
    return [Repeat(frames[first], last - first) for first, last in pairwise([0, *changes, len(frames)])]


def through(layers: Sequence[Layer], repeats: Iterable[Repeat], on_step: Callable[[], None]) -> Iterator[Repeat]:
    """A frame goes as far as it can before the next one starts, so that few are held at once."""
    for frame, times in repeats:
        # The next layer, its input, how often that still comes, and how often it has come.
        waiting = [(0, Features(frame), times, 0)]
        while waiting:
            index, x, times, seen = waiting.pop()
            if index == len(layers):
                yield Repeat(raw_of(x), times)
                continue
            on_step()
            layer = layers[index]
            results = layer(x)
            known = (times - 1) // layer.frames_in if len(results) == 1 and seen >= layer.looks_back else 0
            if left := times - 1 - known * layer.frames_in:
                waiting.append((index, x, left, seen + 1))
            waiting += [(index + 1, result, 1 + known, 0) for result in reversed(results)]
