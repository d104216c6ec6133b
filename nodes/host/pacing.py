"""Splits a block's work to fit the memory that is free, and into pieces between which a cancel is seen."""

import logging

import comfy.model_management

from ...wansprint.attention.choice import heads_within
from ...wansprint.attention.probe import Site
from ...wansprint.model.footprint import Footprint, Split
from ...wansprint.units import size_text
from .notes import Role
from .runtime import Runtime

# A cancel may have to wait for two pieces.
LONGEST_PIECE = 0.75


def split_for(runtime: Runtime, footprint: Footprint, site: Site, chunk: int, batch: int, tokens: int) -> Split:
    """Decided once for a sampling, at the first block, when all that the model holds is on the card."""
    key = (footprint, batch, tokens)
    if key not in runtime.splits:
        room = comfy.model_management.get_free_memory(runtime.device) - comfy.model_management.extra_reserved_memory()
        room -= (batch - 1) * tokens * footprint.row + (0 if runtime.conveyor.is_idle else runtime.streaming)
        split = footprint.split_for(tokens, chunk, room)
        _report(runtime, footprint, split, chunk, tokens, room)
        runtime.splits[key] = split._replace(group=heads_within(LONGEST_PIECE, site, tokens, split.group))
    return runtime.splits[key]


def _report(runtime: Runtime, footprint: Footprint, split: Split, chunk: int, tokens: int, room: float) -> None:
    if split.group < footprint.heads or split.chunk < min(chunk, tokens):
        text = (
            f"To fit the free memory, blocks run {min(split.chunk, tokens):,} tokens and {split.group} heads at a time."
        )
        runtime.notes.say(Role.QUANTIZE, text)
    if (short := footprint.need(tokens, split) - room) > 0:
        text = f"Even so, memory is {size_text(int(short))} short. This may fail, or crawl in Windows' shared memory. "
        runtime.notes.say(Role.QUANTIZE, text + "Close other programs, or choose a smaller size.", logging.WARNING)
