"""The kernel for any NVIDIA card from the RTX 30 series on, in plain Triton.

It loads through pointers, since tensor descriptors lose their asynchronous copies before Hopper. It has no
register to spare: tests/test_other_cards.py shows whether a change makes it spill.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..block_lists import BlockLists
from ..eight_bit import Variant
from ..tiles import AttentionTile
from .launch import Launch, check_triton_3_6
from .prepare import (
    DEPTH,
    HEAD_SIZE,
    MASKED,
    POOL,
    POOL_OCTAVES,
    TILE,
    Operands,
    in_operand_order,
    list_arguments,
    tiles_of_head,
)

TO_HALVES, ADD_HALVES = tl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;"), tl.constexpr("add.f16x2 $0, $1, $2;")
# Adding 1024 in fp16 rounds to nearest, and leaves the integer in the low byte.
TO_INT8 = tl.constexpr(
    "{ .reg .b32 a, b, c; cvt.rn.f16x2.f32 a, $2, $1; cvt.rn.f16x2.f32 b, $4, $3; mov.b32 c, 0x64006400; "
    "add.f16x2 a, a, c; add.f16x2 b, b, c; prmt.b32 $0, a, b, 0x6420; }"
)
UPWARDS = tl.constexpr(2.0**-22)
"""A run's peak is raised by more than its rounding, so that no probability passes the largest."""


def launch(
    operands: Operands, out: Tensor, variant: Variant, tile: AttentionTile, lists: BlockLists | None = None
) -> Launch:
    if variant.short_sums and variant.values.itemsize == 1:
        check_triton_3_6()  # 3.4 fails on that product, and prints pages of its own code
    grid = (triton.cdiv(len(out), tile.rows), out.shape[1] // HEAD_SIZE.value)
    constants = (tile.rows, tile.keys, math.log2(variant.largest_probability), variant.short_sums)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launch(_attend, grid, (*operands, out, *list_arguments(lists), len(out), *constants), options)


@triton.jit
def _add_halves(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(ADD_HALVES, "=r,r,r", [a, b], tl.int32, True, 1)


@triton.jit
def int8_and_sums(p: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """P as an operand, and its rows' sums. Both go through pairs of fp16, whose casts the assembler shares."""
    even, odd = p.reshape(p.shape[0], p.shape[1] // 2, 2).split()
    pairs = tl.reduce(tl.inline_asm_elementwise(TO_HALVES, "=r,r,r", [even, odd], tl.int32, True, 1), 1, _add_halves)
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    sums = low.to(tl.float16, bitcast=True).to(tl.float32) + high.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.inline_asm_elementwise(TO_INT8, "=r,r,r,r,r", [in_operand_order(p)], tl.int8, True, 4), sums[:, None]


@triton.jit
def _scales(tile_scales: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(tile_scales + key // TILE * 2), tl.load(tile_scales + key // TILE * 2 + 1)


@triton.jit
def _add_keys(
    fixed: tl.tuple,
    run: tl.tensor,
    next_run: tl.tensor,
    state: tl.tuple,
    live: tl.tensor | None,
    WEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    P_OCTAVES: tl.constexpr,
    SHORT_SUMS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One run of KEYS. The sums are in units of 2^unit. Each key that is `live` counts 2^WEIGHT times."""
    q, q_scale, k, v, tile_scales = fixed
    weighted, total, unit, scales = state
    k_scale, v_octaves = scales
    tile, keys, channels = run * KEYS // TILE, tl.arange(0, KEYS), tl.arange(0, HEAD_SIZE)
    scale = q_scale * k_scale
    k += run * KEYS * HEAD_SIZE
    v += tile * TILE * HEAD_SIZE + run % (TILE // KEYS) * KEYS
    scores = tl.dot(q, tl.load(k + keys[None, :] * HEAD_SIZE + channels[:, None]), out_dtype=tl.int32)
    if live is not None:
        scores = tl.where(live, scores, MASKED)
    peak = tl.max(scores, 1, keep_dims=True).to(tl.float32) * scale
    peak = tl.fma(tl.abs(peak), UPWARDS, peak)
    values: tl.constexpr = v.dtype.element_ty
    octaves = tl.fma(scores.to(tl.float32), scale, P_OCTAVES - peak)
    if live is not None:
        octaves = tl.where(live, octaves, float("-inf"))
    if WEIGHT:
        peak += WEIGHT
    p = tl.exp2(octaves)
    # Summed before it is rounded, so that what rounds to zero still counts, with the mean of V.
    if values == tl.int8:
        p, sums = int8_and_sums(p)
    else:
        sums = tl.sum(p, 1, keep_dims=True)
        p = (p if values == tl.float16 else in_operand_order(p)).to(values)
    scales = _scales(tile_scales, next_run * KEYS)
    so_far = unit + ((total.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
    new_unit = tl.maximum(peak, so_far - DEPTH) + v_octaves
    ratio = tl.exp2(unit - new_unit)
    total = total * ratio + sums * tl.exp2(-v_octaves)
    # The product starts from zero in each run: it has the run's own unit, and narrow sums cannot hold a long one.
    summed: tl.constexpr = tl.int32 if values == tl.int8 else tl.float16 if SHORT_SUMS else tl.float32
    product = tl.dot(p, tl.load(v + channels[None, :] * TILE + keys[:, None]), out_dtype=summed)
    return tl.fma(weighted, ratio, product.to(tl.float32)), total, new_unit, scales


@triton.jit
def _listed(own: tl.tensor, turn: tl.tensor, count: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """The run of that turn, where a tile has RUNS. Each tile's last comes first."""
    return tl.load(own + tl.minimum(turn // RUNS, count - 1)).to(tl.int32) * RUNS + (RUNS - 1 - turn % RUNS)


@triton.jit
def _late_zero(state: tl.tuple) -> tl.tensor:
    """A scale's sign bit. With a zero that only a loop gives, no later address is kept in a register through it."""
    return state[3][0].to(tl.int32, bitcast=True) >> 31


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_scales: tl.tensor,
    tile_scales: tl.tensor,
    v_mean: tl.tensor,
    v_spread: tl.tensor,
    log_sums: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    order: tl.tensor | None,
    lists: tl.tensor | None,
    ranks: tl.tensor | None,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    P_OCTAVES: tl.constexpr,
    SHORT_SUMS: tl.constexpr,
) -> None:
    """ROWS queries of one head."""
    head, last = tl.program_id(1), (tokens - 1) // KEYS
    first = head.to(tl.int64) * tiles_of_head(tokens, lists) * TILE
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_SIZE)[None, :]
    queries = tl.load(q + first * HEAD_SIZE + (rows * HEAD_SIZE + columns))
    tile_scales += first // TILE * 2
    fixed = queries, tl.load(q_scales + first + rows), k + first * HEAD_SIZE, v + first * HEAD_SIZE, tile_scales
    weighted, total = tl.zeros([ROWS, HEAD_SIZE], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    state = weighted, total, tl.full([ROWS, 1], float("-inf"), tl.float32), _scales(tile_scales, last * KEYS)
    live = tl.arange(0, KEYS)[None, :] < tokens - last * KEYS
    state = _add_keys(fixed, last, 0, state, live, 0, KEYS, P_OCTAVES, SHORT_SUMS)
    # This gives Q's scales the layout of the scores once. Triton would otherwise convert them in each run.
    fixed = queries, tl.where(state[1] > 0, fixed[1], 0.0), fixed[2], fixed[3], tile_scales
    if lists is None:
        # A head with a count of 1 wants only the runs of one tile.
        for run in range(0, tl.where(tl.load(counts + head) > 1, last, last % (TILE // KEYS))):
            state = _add_keys(fixed, run, run + 1, state, None, 0, KEYS, P_OCTAVES, SHORT_SUMS)
    else:
        RUNS: tl.constexpr = TILE // KEYS
        tiles, count = tl.cdiv(tokens, TILE), tl.load(counts + head)
        own = (head * tiles + tl.program_id(0) * ROWS // TILE).to(tl.int64)
        lists, ranks = lists + own * tiles, ranks + own * (tl.cdiv(tiles, POOL) * POOL)
        zero, stand_ins = _late_zero(state), (count < tiles) * (tiles_of_head(tokens, lists) - tiles) * RUNS
        for turn in range(0, stand_ins):
            pooled = (turn + zero) * (KEYS * POOL // TILE) + tl.arange(0, KEYS)[None, :] // (TILE // POOL)
            is_skipped = tl.load(ranks + pooled) >= count
            run = tiles * RUNS + turn + zero
            state = state[0], state[1], state[2], _scales(tile_scales, run * KEYS)
            state = _add_keys(fixed, run, run, state, is_skipped, POOL_OCTAVES, KEYS, P_OCTAVES, SHORT_SUMS)
        run = _listed(lists, RUNS - last % RUNS, count, RUNS)
        state = state[0], state[1], state[2], _scales(tile_scales, run * KEYS)
        for turn in range(RUNS - last % RUNS, count * RUNS):
            next_run = _listed(lists, turn + 1, count, RUNS)
            state = _add_keys(fixed, run, next_run, state, None, 0, KEYS, P_OCTAVES, SHORT_SUMS)
            run = next_run
    zero = _late_zero(state)
    rows += zero
    if lists is None:
        columns += zero + head * HEAD_SIZE
    else:  # columns that stay aligned give wide stores, for a few registers
        columns += (zero + head) * HEAD_SIZE
        rows = tl.load(order + head.to(tl.int64) * tokens + rows, rows < tokens, rows).to(tl.int32)
    tl.store(log_sums + first + rows, tl.log2(state[1]) + state[2] - P_OCTAVES)
    result = state[0] * (1 / state[1]) * tl.load(v_spread + columns) + tl.load(v_mean + columns)
    tl.store(out + rows.to(tl.int64) * (tl.num_programs(1) * HEAD_SIZE) + columns, result, rows < tokens)
