"""The kernels behind `kernels/survey.py`. A grid ends with the heads, so each stays in the cache for all orders."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import block_lists, survey
from ..survey import ExactRows
from .launch import Launch
from .prepare import HEAD_SIZE, POOL, TILE
from .quantize import INT8_MAX, to_int8

CLUSTERS, STEPS, SMALLEST_SUM = map(tl.constexpr, (survey.CLUSTERS, survey.STEPS, survey.SMALLEST_SUM))
OCTAVES_PER_NAT, LOGIT_OCTAVES = (tl.constexpr(math.log2(math.e) * x) for x in (1, HEAD_SIZE.value**-0.5))
RAISED = tl.constexpr(14)
"""Octaves. They keep a probability out of fp16's subnormals."""
INFINITY_BITS = tl.constexpr(0x7F800000)
TILES_OF_PROGRAM, TILES_AT_ONCE = tl.constexpr(8), tl.constexpr(64)


def nearest_centres(x: Tensor, directions: Tensor, biases: Tensor) -> tuple[Tensor, Launch]:
    labels = x.new_empty(len(biases), len(x), dtype=torch.uint8)
    arguments = x.contiguous(), directions.contiguous(), biases.contiguous(), labels, len(x)
    return labels, Launch(_label, (block_lists.key_tiles(len(x)), len(biases)), arguments, {"num_warps": 4})


def pools(x: Tensor, orders: Tensor) -> tuple[Tensor, Launch]:
    count, heads, _ = orders.shape
    means = x.new_empty(count, heads, survey.pool_count(len(x)), HEAD_SIZE.value, dtype=torch.float32)
    arguments = x.contiguous(), orders.contiguous(), means, len(x)
    return means, Launch(_pool, (means.shape[2], count, heads), arguments, {"num_warps": 2})


def ranked_tiles(logits: Tensor, tokens: int, rows: int, kept: int) -> tuple[tuple[Tensor, Tensor], Launch]:
    count, heads, _, width = logits.shape
    blocks, tiles = triton.cdiv(tokens, rows), block_lists.key_tiles(tokens)
    lists = logits.new_empty(count, heads, blocks, tiles, dtype=torch.int16)
    ranks = torch.empty_like(lists)
    padded = max(128, triton.next_power_of_2(tiles))
    arguments = logits.contiguous(), lists, ranks, width // 8, tiles, kept, rows // POOL.value, padded
    return (lists, ranks), Launch(_rank, (blocks, count * heads), arguments, {"num_warps": max(1, padded // 512)})


def squared_errors(
    k: Tensor, v: Tensor, orders: Tensor, exact: ExactRows, ranks: Tensor, counts: Tensor, lse_weight: float
) -> tuple[Tensor, Launch, Launch]:
    assert exact.lse is not None
    count, heads, rows, tiles = ranks.shape
    missed = k.new_empty(count, heads, tiles, rows, HEAD_SIZE.value, dtype=torch.int8)
    scales, sums = k.new_empty(2, count, heads, tiles, rows, dtype=torch.float32)
    errors = k.new_empty(count, heads, rows, STEPS.value, dtype=torch.float32)
    q, k, v, orders, lse, out = (t.contiguous() for t in (exact.q, k, v, orders, exact.lse, exact.out))
    by_tile = q, k, v, orders, lse, missed, scales, sums, len(k), rows
    by_length = missed, scales, sums, ranks.contiguous(), counts, out, errors, tiles, float(lse_weight)
    grid = (triton.cdiv(tiles - 1, TILES_OF_PROGRAM.value), count, heads)
    return (
        errors,
        Launch(_miss, grid, by_tile, {"num_warps": 8, "num_stages": 2 if k.itemsize == 2 else 1}),
        Launch(_add_up, (rows, count, heads), by_length, {"num_warps": 4, "num_stages": 2}),
    )


@triton.jit
def _rows(x: tl.tensor, tokens: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The addresses of those tokens of a head."""
    return x + (tokens[:, None].to(tl.int64) * heads + head) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def _in_16_bits(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.float16 else x.to(tl.bfloat16)


@triton.jit(do_not_specialize=["tokens"])
def _label(x: tl.tensor, directions: tl.tensor, biases: tl.tensor, labels: tl.tensor, tokens: tl.tensor) -> None:
    """One tile of one head."""
    head, rows = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    clusters = head * CLUSTERS + tl.arange(0, CLUSTERS)
    tile = tl.load(_rows(x, rows, head, tl.num_programs(1)), rows[:, None] < tokens, 0.0).to(tl.bfloat16)
    scores = tl.dot(tile, tl.load(_rows(directions, clusters, 0, 1)).T) + tl.load(biases + clusters)[None, :]
    tl.store(labels + head.to(tl.int64) * tokens + rows, tl.argmax(scores, 1), rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _pool(x: tl.tensor, orders: tl.tensor, means: tl.tensor, tokens: tl.tensor) -> None:
    """One pool of one head in one order."""
    head, heads, places = tl.program_id(2), tl.num_programs(2), tl.program_id(0) * POOL + tl.arange(0, POOL)
    own = (tl.program_id(1) * heads + head).to(tl.int64)
    rows = tl.load(orders + own * tokens + places, places < tokens, 0)
    mean = tl.sum(tl.load(_rows(x, rows, head, heads), places[:, None] < tokens, 0.0).to(tl.float32), 0) / POOL
    tl.store(means + (own * tl.num_programs(0) + tl.program_id(0)) * HEAD_SIZE + tl.arange(0, HEAD_SIZE), mean)


@triton.jit(do_not_specialize=["eighth", "tiles", "kept"])
def _rank(
    logits: tl.tensor,
    lists: tl.tensor,
    ranks: tl.tensor,
    eighth: tl.tensor,
    tiles: tl.tensor,
    kept: tl.tensor,
    POOLS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One block of one head in one order. The width comes as its eighth, which tells Triton how rows are aligned."""
    tile, pools, width = tl.arange(0, PADDED), tl.arange(0, PADDED * (TILE // POOL)), 8 * eighth
    logits += (tl.program_id(1).to(tl.int64) * width + tl.program_id(0) * POOLS) * width
    shares = tl.zeros(pools.shape, tl.float32)
    for pool in tl.static_range(POOLS):
        row = tl.load(logits + pool * width + pools, pools < width, 0.0).to(tl.float32)
        row = tl.where(pools < (tiles - 1) * (TILE // POOL), row, float("-inf"))
        row = tl.exp(row - tl.max(row))
        shares += row * (1 / tl.sum(row))
    shares = tl.sum(shares.reshape(PADDED, TILE // POOL), 1)
    # A positive float sorts as its bits do, and the tile's number takes the place of the lowest.
    keys = tl.where(shares >= 0, shares, 0.0).to(tl.int32, bitcast=True) & -PADDED
    keys = tl.where(tile < tiles, tl.where(tile < tiles - kept, keys, INFINITY_BITS) | tile, -1)
    listed = tl.sort(keys, descending=True) & (PADDED - 1)
    own = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * tiles
    tl.store(lists + own + tile, listed, tile < tiles)
    tl.store(ranks + own + listed, tile, tile < tiles)


@triton.jit(do_not_specialize=["tokens"])
def _miss(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    orders: tl.tensor,
    lse: tl.tensor,
    missed: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """For some tiles of one head in one order: what a tile's stand-ins miss of each row's result, and of its sum."""
    head, heads, rows, tiles = tl.program_id(2), tl.num_programs(2), tl.arange(0, ROWS), tl.cdiv(tokens, TILE)
    own, first = (tl.program_id(1) * heads + head).to(tl.int64), tl.program_id(0) * TILES_OF_PROGRAM
    queries = _in_16_bits(tl.load(_rows(q, rows, head, heads)))
    offset = RAISED - tl.load(lse + head * ROWS + rows)[:, None] * OCTAVES_PER_NAT
    values, total = tl.zeros([ROWS, HEAD_SIZE], tl.float32), tl.zeros([ROWS], tl.float32)
    POOLS: tl.constexpr = TILE // POOL
    for pool in range(first * POOLS, tl.minimum(first + TILES_OF_PROGRAM, tiles - 1) * POOLS):
        keys = tl.load(orders + own * tokens + pool * POOL + tl.arange(0, POOL))
        octaves = tl.dot(queries, _in_16_bits(tl.load(_rows(k, keys, head, heads))).T) * LOGIT_OCTAVES + offset
        p = tl.exp2(octaves) - tl.exp2(tl.sum(octaves, 1, keep_dims=True) / POOL)
        values = tl.dot(p.to(queries.dtype), _in_16_bits(tl.load(_rows(v, keys, head, heads))), values)
        total += tl.sum(p, 1)
        if pool % POOLS == POOLS - 1:
            target = (own * tiles + pool // POOLS) * ROWS + rows
            scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / INT8_MAX
            tl.store(_rows(missed, target, 0, 1), to_int8(values * (1 / scale)[:, None]))
            tl.store(scales + target, scale / (1 << RAISED))
            tl.store(sums + target, total / (1 << RAISED))
            values, total = tl.zeros_like(values), tl.zeros_like(total)


@triton.jit(do_not_specialize=["tiles"])
def _add_up(
    missed: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    errors: tl.tensor,
    tiles: tl.tensor,
    lse_weight: tl.tensor,
) -> None:
    """One row of one head in one order: for each length of its list, the sum over the tiles that are skipped."""
    row, rows, head, heads = tl.program_id(0), tl.num_programs(0), tl.program_id(2), tl.num_programs(2)
    own, lengths = (tl.program_id(1) * heads + head).to(tl.int64), tl.load(counts + tl.arange(0, STEPS))[:, None]
    values, masses = tl.zeros([STEPS, HEAD_SIZE], tl.float32), tl.zeros([STEPS, TILES_AT_ONCE], tl.float32)
    for first in range(0, tiles - 1, TILES_AT_ONCE):
        tile = first + tl.arange(0, TILES_AT_ONCE)
        source, live = (own * tiles + tile) * rows + row, tile < tiles - 1
        is_skipped = tl.load(ranks + (own * rows + row) * tiles + tile, live, 0)[None, :] >= lengths
        weights = tl.where(is_skipped, tl.load(scales + source, live, 0.0)[None, :], 0.0).to(tl.bfloat16)
        values = tl.dot(weights, tl.load(_rows(missed, source, 0, 1), live[:, None], 0).to(tl.bfloat16), values)
        masses += tl.where(is_skipped, tl.load(sums + source, live, 0.0)[None, :], 0.0)
    exact = tl.load(out + (row * heads + head) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)).to(tl.float32)
    mass = tl.sum(masses, 1)
    total, wrong = tl.maximum(1 - mass, SMALLEST_SUM), mass[:, None] * exact[None, :] - values
    of_lse = lse_weight * tl.log(total)
    squares = tl.sum(wrong * wrong, 1) / (total * total) + of_lse * of_lse * tl.sum(exact * exact)
    tl.store(errors + (own * rows + row) * STEPS + tl.arange(0, STEPS), squares)
