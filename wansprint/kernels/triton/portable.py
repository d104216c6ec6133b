"""The kernel for any NVIDIA card from the RTX 30 series on, in plain Triton.

It loads through pointers, since tensor descriptors lose their asynchronous copies before Hopper.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import Launch
from .prepare import DEPTH, HEAD_SIZE, MASKED, TILE, VALUE_OCTAVES, Operands, in_operand_order

# With fewer rows than keys, Triton spreads a row over the warps, and the softmax goes through shared memory.
ROWS = TILE


def launch(operands: Operands, out: Tensor) -> Launch:
    grid = (triton.cdiv(len(out), ROWS.value), out.shape[1] // HEAD_SIZE.value)
    # A third stage of fp16 values would not fit in the 99 KiB of shared memory that consumer cards allow.
    options = {"num_warps": 8, "num_stages": 3 if operands.v.dtype.itemsize == 1 else 2}
    return Launch(_attend, grid, (*operands, out, len(out)), options)


@triton.jit
def _add_tile(
    q: tl.tensor,
    q_scale: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tile_scales: tl.tensor,
    tile: tl.tensor,
    state: tl.tuple,
    keys: tl.tensor | None,
) -> tuple[tl.tensor, ...]:
    """The sums are in units of 2^unit. `keys` is given for a tile that may not be full."""
    weighted, total, top, unit = state
    square = tl.arange(0, TILE)[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    start = tile.to(tl.int64) * TILE * HEAD_SIZE
    scale, v_octaves = q_scale * tl.load(tile_scales + 2 * tile), tl.load(tile_scales + 2 * tile + 1)
    scores = tl.dot(q, tl.load(k + start + square).T, out_dtype=tl.int32)
    if keys is not None:
        live = tl.arange(0, TILE)[None, :] < keys
        scores = tl.where(live, scores, MASKED)
    values = tl.load(v + start + square).T
    peak = tl.max(scores, 1).to(tl.float32) * scale
    shift = VALUE_OCTAVES - peak if values.dtype.is_fp8() else -peak
    octaves = tl.fma(scores.to(tl.float32), scale[:, None], shift[:, None])
    if keys is not None:
        octaves = tl.where(live, octaves, float("-inf"))
    p = tl.exp2(octaves)
    if values.dtype.is_fp8():
        product = tl.dot(in_operand_order(p).to(values.dtype), values)
    else:
        # GeForce cards sum twice as fast in fp16. One tile's sum fits: TILE × VALUE_MAX is under 65504.
        product = tl.dot(p.to(values.dtype), values, out_dtype=tl.float16).to(tl.float32)
    top = tl.maximum(top, peak)
    new_unit = tl.maximum(peak, top - DEPTH) + v_octaves
    ratio = tl.exp2(unit - new_unit)
    # The product starts from zero in each tile, since FP8 products drop the low bits of a long running sum.
    weighted = tl.fma(weighted, ratio[:, None], product)
    return weighted, total * ratio + tl.sum(p, 1) * tl.exp2(-v_octaves), top, new_unit


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    tile_scales: tl.tensor,
    v_mean: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
) -> None:
    """ROWS queries of one head."""
    head, tiles = tl.program_id(1), tl.cdiv(tokens, TILE)
    first, last = head * tiles, (head + 1) * tiles - 1
    rows, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, HEAD_SIZE)[None, :]
    queries = tl.load(q + (first * TILE + rows[:, None]) * HEAD_SIZE + columns)
    q_scale = tl.load(q_scales + first * TILE + rows)
    lowest = tl.full([ROWS], float("-inf"), tl.float32)
    state = tl.zeros([ROWS, HEAD_SIZE], tl.float32), tl.zeros([ROWS], tl.float32), lowest, lowest
    state = _add_tile(queries, q_scale, k, v, tile_scales, last, state, tokens - (tiles - 1) * TILE)
    for tile in range(first, last):
        state = _add_tile(queries, q_scale, k, v, tile_scales, tile, state, None)
    unit = state[3] - VALUE_OCTAVES if v.dtype.element_ty.is_fp8() else state[3]
    tl.store(log_sums + first * TILE + rows, tl.log2(state[1]) + unit)
    columns += head * HEAD_SIZE
    result = state[0] / state[1][:, None] + tl.load(v_mean + columns)
    tl.store(out + rows[:, None] * (tl.num_programs(1) * HEAD_SIZE) + columns, result, rows[:, None] < tokens)
