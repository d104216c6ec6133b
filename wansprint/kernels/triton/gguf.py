"""Decodes GGUF's blocks in one pass. A program takes a tile of groups, each of 16 values that share their scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gguf import BlockLayout
from .launch import Launch

GROUP = tl.constexpr(16)
GROUPS = tl.constexpr(128)


def decode_blocks(blocks: Tensor, layout: BlockLayout, in_fp16: bool) -> tuple[Tensor, Launch]:
    """Returns the flat fp32 values, and the launch that fills them."""
    values = blocks.new_empty(blocks.numel() // layout.size * layout.values, dtype=torch.float32)
    groups = len(values) // GROUP.value
    block = (layout.values, layout.size, layout.d, layout.m, *layout.low, *layout.high, layout.zero, layout.scales)
    arguments = (blocks.contiguous(), values, groups, *block, in_fp16)
    # A fused multiply-add would round otherwise than the loader does.
    return values, Launch(_decode, (triton.cdiv(groups, GROUPS.value),), arguments, {"enable_fp_fusion": False})


@triton.jit
def _field(block: tl.tensor, index: tl.tensor, START: tl.constexpr, RUN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    position = index // RUN
    byte = tl.load(block + START + position // (8 // BITS) * RUN + index % RUN).to(tl.int32)
    number = (byte >> (position % (8 // BITS) * BITS)) & (2**BITS - 1)
    if BITS == 8:
        number = (number ^ 128) - 128
    return number


@triton.jit
def _half(pointer: tl.tensor) -> tl.tensor:
    bits = tl.load(pointer).to(tl.uint16) | (tl.load(pointer + 1).to(tl.uint16) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _rounded(x: tl.tensor, IN_FP16: tl.constexpr) -> tl.tensor:
    if IN_FP16:
        x = x.to(tl.float16).to(tl.float32)
    return x


@triton.jit
def _six_bits(block: tl.tensor, index: tl.tensor, OF_MINIMUM: tl.constexpr) -> tl.tensor:
    """Reads one of Q4_K's eight scales. The last four have their high bits on top of the first four."""
    first = tl.load(block + 4 + 4 * OF_MINIMUM + index % 4).to(tl.int32)
    low = _field(block, index % 4 + 4 * OF_MINIMUM, 12, 4, 4)
    return tl.where(index < 4, first & 63, low | ((first >> 6) << 4))


@triton.jit(do_not_specialize=["groups"])
def _decode(
    blocks: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    LOW_START: tl.constexpr,
    LOW_RUN: tl.constexpr,
    LOW_BITS: tl.constexpr,
    HIGH_START: tl.constexpr,
    HIGH_RUN: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    SCALES: tl.constexpr,
    IN_FP16: tl.constexpr,
) -> None:
    # Groups past the end repeat the last one, so nothing needs a mask.
    number = tl.minimum(tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), groups - 1)[:, None]
    inside = tl.arange(0, GROUP)[None, :]
    block = blocks + number // (VALUES // GROUP) * SIZE
    group = number % (VALUES // GROUP)
    code = _field(block, group * GROUP + inside, LOW_START, LOW_RUN, LOW_BITS)
    if HIGH_BITS:
        code |= _field(block, group * GROUP + inside, HIGH_START, HIGH_RUN, HIGH_BITS) << LOW_BITS
    d = _half(block + D)
    if SCALES == "Q2_K":
        d *= _field(block, group, 0, 16, 4)
    elif SCALES == "Q3_K":
        d *= (_field(block, group, 96, 8, 4) | (_field(block, group, 104, 4, 2) << 4)) - 32
    elif SCALES == "Q4_K":
        d *= _six_bits(block, group // 2, 0)
    elif SCALES == "Q6_K":
        d *= _field(block, group, 192, 1, 8)
    x = _rounded(_rounded(d, IN_FP16) * (code - ZERO), IN_FP16)
    if M is not None:
        m = _half(block + M)
        if SCALES == "Q2_K":
            m *= -_field(block, group + 16, 0, 16, 4)
        elif SCALES == "Q4_K":
            m *= -_six_bits(block, group // 2, 1)
        x = _rounded(x + _rounded(m, IN_FP16), IN_FP16)
    tl.store(values + number * GROUP + inside, x)
