"""Splits a block's work to fit the memory that is free, and into pieces between which a cancel is seen."""

import logging
from collections.abc import Callable

import comfy.model_management as manager
import torch
from torch import Tensor

from ...wansprint.attention.choice import heads_within
from ...wansprint.attention.probe import Site
from ...wansprint.model.footprint import Footprint, Split
from ...wansprint.units import size_text
from .notes import Role
from .runtime import Runtime

# A cancel may have to wait for two pieces.
LONGEST_PIECE = 0.75
ADVICE = "Close other programs that use the card, or choose a smaller size."


def run_split(
    runtime: Runtime, footprint: Footprint, site: Site, chunk: int, x: Tensor, run: Callable[[Split], Tensor]
) -> Tensor:
    """The split is chosen at a sampling's first block. If memory runs out all the same, the next leaner one follows."""
    batch, tokens, _ = x.shape
    if (key := (footprint, batch, tokens)) not in runtime.splits:
        runtime.splits[key] = _fitting(runtime, footprint, site, chunk, batch, tokens)
    splits = runtime.splits[key]
    while True:
        try:
            return run(splits[0])
        except torch.OutOfMemoryError:
            if len(splits) == 1:
                runtime.notes.say(Role.QUANTIZE, f"Out of memory, also in the smallest pieces. {ADVICE}", logging.ERROR)
                raise
        del splits[0]
        manager.soft_empty_cache()
        runtime.notes.say(Role.QUANTIZE, f"Memory ran out, so {_describe(splits[0])}.", logging.WARNING)


def _fitting(runtime: Runtime, footprint: Footprint, site: Site, chunk: int, batch: int, tokens: int) -> list[Split]:
    room = manager.get_free_memory(runtime.device) - manager.extra_reserved_memory()
    room -= (batch - 1) * tokens * footprint.row + (0 if runtime.conveyor.is_idle else runtime.streaming)
    splits = footprint.fitting(tokens, chunk, room)
    if splits[0].group < footprint.heads or splits[0].chunk < min(chunk, tokens):
        runtime.notes.say(Role.QUANTIZE, f"To fit the free memory, {_describe(splits[0])}.")
    if (short := footprint.need(tokens, splits[0]) - room) > 0:
        text = f"Even so, memory is {size_text(int(short))} short. This may fail, or crawl in Windows' shared memory."
        runtime.notes.say(Role.QUANTIZE, f"{text} {ADVICE}", logging.WARNING)
    return [split._replace(group=heads_within(LONGEST_PIECE, site, tokens, split.group)) for split in splits]


def _describe(split: Split) -> str:
    return f"blocks run up to {split.chunk:,} tokens and {split.group} head{'s' * (split.group > 1)} at a time"
