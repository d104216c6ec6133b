"""Finds the text encoder that Speed up this workflow wires through an Optimize node."""

import re
from collections.abc import Sequence

from .prompt import ANY_TYPE
from .wiring import Output, Wiring, graph_of, lowest_bit

# An encoder that passes one of these is left alone. They must have the loader's own, or have sped it up already.
KEEPS_LOADERS = re.compile(r"SelectCLIPDevice|CLIPMerge|WanSprintOptimize")


class Encoders:
    """Hands out each of a workflow's Wan text encoders once. A set of them is a bit mask."""

    def __init__(self, wiring: Wiring) -> None:
        loaders = [node for node, entry in wiring.prompt.items() if entry["inputs"].get("type") == "wan"]
        self._loaders = [node for node in loaders if wiring.types[node] == ["CLIP"]]
        bits = {node: 1 << index for index, node in enumerate(self._loaders)}
        self._upstream = wiring.from_ancestors(bits)
        prompted = wiring.from_ancestors(bits, ("CLIP", "CONDITIONING", *ANY_TYPE))
        self._of_samplers = wiring.from_descendants(prompted, ("MODEL", *ANY_TYPE))
        self._free: dict[str, int] = {}
        """Holds the encoders that are still to be had, by their graph."""
        passed = wiring.from_ancestors(bits, ("CLIP", *ANY_TYPE))
        kept = 0
        for node in filter(lambda node: KEEPS_LOADERS.match(wiring.kind(node)), wiring.prompt):
            kept |= passed[node]
        for node, bit in bits.items():
            self._free[graph_of(node)] = self._free.get(graph_of(node), 0) | (bit & ~kept)

    def take(self, models: Sequence[str]) -> Output | None:
        """Returns the encoder for the samplers after these nodes. It is in their graph, and feeds none of them."""
        graph = graph_of(models[0])
        found = self._of_samplers[models[0]] & self._free.get(graph, 0)
        for node in models:
            found &= ~self._upstream[node]
        if not found:
            return None
        index = lowest_bit(found)
        self._free[graph] &= ~(1 << index)
        return self._loaders[index], 0
