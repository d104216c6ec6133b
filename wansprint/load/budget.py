"""Which weights stay on the device, when there is not room for all."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

BLOCK = re.compile(r".*?blocks?\.(\d+)(?=\.)")
GOLDEN = (5**0.5 - 1) / 2


class Hold(Enum):
    NOTHING = "the whole trip is made for each product"
    PACKED = "the source's codes, from which the rest of the trip is made for each product"
    READY = "the trip's result"


class Option(NamedTuple):
    hold: Hold
    size: int


def group_of(layer: str) -> str:
    """Layers that are streamed together: a block, or another of the model's parts."""
    return found[0] if (found := BLOCK.match(layer)) else layer.partition(".")[0]


def keeping_rank(layer: str) -> float:
    """The lowest are kept first. Kept blocks are spread among the streamed, whose copies then have longer to arrive."""
    return int(found[1]) * GOLDEN % 1 if (found := BLOCK.match(layer)) else -1


def plan_holds(layers: Sequence[Sequence[Option]], room: float) -> list[Hold]:
    """Each layer's options are in order of speed, the fastest last, and so of size.

    Every layer gets its smallest before any gets a larger one: decoding is cheaper than a copy from RAM.
    """
    chosen = [Option(Hold.NOTHING, 0)] * len(layers)
    for rank in range(max(map(len, layers), default=0)):
        for i, options in enumerate(layers):
            if rank < len(options) and (more := options[rank].size - chosen[i].size) <= room:
                chosen[i], room = options[rank], room - more
    return [option.hold for option in chosen]
