"""The layouts of GGUF's quantized blocks, as data for the kernel that decodes them.

Each value is `(d * scale) * (code - zero)`, with a minimum added or `m * scale of the minimum` subtracted. `d` and `m`
are fp16 numbers for the whole block. The K types also have small integer scales for each 16 or 32 values.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Field(NamedTuple):
    """Integers of `bits` bits from the byte `start` on. `run` of them fill one position in as many bytes."""

    start: int = 0
    run: int = 1
    bits: int = 0


class BlockLayout(NamedTuple):
    values: int
    size: int
    d: int
    """The byte at which `d` starts."""
    m: int | None
    low: Field
    """The codes' low bits. Eight bits are signed."""
    high: Field = Field()
    zero: int = 0
    scales: str = ""
    """The type whose way of packing the integer scales it has."""


LAYOUTS = {
    "Q8_0": BlockLayout(32, 34, 0, None, Field(2, 1, 8)),
    "Q4_0": BlockLayout(32, 18, 0, None, Field(2, 16, 4), zero=8),
    "Q4_1": BlockLayout(32, 20, 0, 2, Field(4, 16, 4)),
    "Q5_0": BlockLayout(32, 22, 0, None, Field(6, 16, 4), Field(2, 1, 1), 16),
    "Q5_1": BlockLayout(32, 24, 0, 2, Field(8, 16, 4), Field(4, 1, 1)),
    "Q2_K": BlockLayout(256, 84, 80, 82, Field(16, 32, 2), scales="Q2_K"),
    "Q3_K": BlockLayout(256, 110, 108, None, Field(32, 32, 2), Field(0, 32, 1), 4, "Q3_K"),
    "Q4_K": BlockLayout(256, 144, 0, 2, Field(16, 32, 4), scales="Q4_K"),
    "Q5_K": BlockLayout(256, 176, 0, 2, Field(48, 32, 4), Field(16, 32, 1), scales="Q4_K"),
    "Q6_K": BlockLayout(256, 210, 208, None, Field(0, 64, 4), Field(128, 32, 2), 32, "Q6_K"),
}


def decode(blocks: Tensor, layout: BlockLayout, in_fp16: bool) -> Tensor:
    """Decodes bytes on a card to flat fp32 values. With `in_fp16`, each step is rounded as ComfyUI-GGUF rounds it."""
    from .triton.gguf import decode_blocks

    values, launch = decode_blocks(blocks, layout, in_fp16)
    launch.run(blocks.device)
    return values


def random_blocks(layout: BlockLayout, count: int) -> Tensor:
    """Makes [count, bytes] of valid blocks, the same in each call."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (count, layout.size), generator=generator, dtype=torch.uint8)
    for start in (layout.d, layout.m):
        if start is not None:
            blocks[:, start : start + 2] = (torch.randn(count, 1, generator=generator) / 1000).half().view(torch.uint8)
    return blocks
