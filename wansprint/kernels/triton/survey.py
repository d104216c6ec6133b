"""The kernels behind `kernels/survey.py`. A grid ends with the heads, so each stays in the cache for all orders."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import block_lists, survey
from ..survey import ExactRows, Missed
from ..tiles import HOPPER, capability
from .launch import Launch
from .prepare import HEAD_SIZE, POOL, SMALLEST_PEAK, TILE
from .quantize import INT8_MAX, to_int8

CLUSTERS, FITTED_TOKENS, ROUNDS = map(tl.constexpr, (survey.CLUSTERS, survey.FITTED_TOKENS, survey.ROUNDS))
SMALLEST_SUM, SEEDS = tl.constexpr(survey.SMALLEST_SUM), tl.constexpr(survey.SEEDS)
OCTAVES_PER_NAT, LOGIT_OCTAVES = (tl.constexpr(math.log2(math.e) * x) for x in (1, HEAD_SIZE.value**-0.5))
RAISED = tl.constexpr(14)
"""Octaves. They keep a probability out of fp16's subnormals."""
INFINITY_BITS = tl.constexpr(0x7F800000)
FITTED_AT_ONCE = tl.constexpr(64)
# What a program of `_miss` takes, and one of `_add_up`.
MISSED_TILES, ADDED_ROWS = tl.constexpr(8), tl.constexpr(4)


def centres(q: Tensor, k: Tensor, fitted: Tensor) -> tuple[tuple[Tensor, Tensor], Launch]:
    shape = (2, q.shape[1] // HEAD_SIZE.value, CLUSTERS.value)
    found = q.new_empty(*shape, HEAD_SIZE.value, dtype=torch.bfloat16), q.new_empty(shape, dtype=torch.float32)
    return found, Launch(
        _fit, shape[:2], (q.contiguous(), k.contiguous(), fitted, *found), {"num_warps": 8, "num_stages": 1}
    )


def nearest_centres(q: Tensor, k: Tensor, directions: Tensor, biases: Tensor) -> tuple[Tensor, Launch]:
    labels = q.new_empty(*biases.shape[:2], len(q), dtype=torch.uint8)
    arguments = *(t.contiguous() for t in (q, k, directions, biases)), labels, len(q)
    return labels, Launch(_label, (block_lists.key_tiles(len(q)), 2, biases.shape[1]), arguments, {"num_warps": 8})


def pools(x: Tensor, y: Tensor, x_orders: Tensor, y_orders: Tensor) -> tuple[Tensor, Launch]:
    count, heads, _ = x_orders.shape
    means = x.new_empty(2, count, heads, survey.pool_count(len(x)), HEAD_SIZE.value, dtype=torch.float32)
    arguments = *(t.contiguous() for t in (x, y, x_orders, y_orders)), means, len(x)
    return means, Launch(_pool, (means.shape[3], 2 * count, heads), arguments, {"num_warps": 1})


def misfits(x: Tensor, order: Tensor, weights: Tensor) -> tuple[Tensor, Launch]:
    both = x.new_empty(2, *order.shape, dtype=torch.float32)
    arguments = *(t.contiguous() for t in (x, order, weights)), both, len(x)
    return both, Launch(_misfit, (triton.cdiv(len(x), POOL.value), len(order)), arguments, {"num_warps": 4})


def distances_from_seeds(x: Tensor, seeds: Tensor, weights: Tensor) -> tuple[Tensor, Launch]:
    distances = x.new_empty(len(seeds), len(x), dtype=torch.float32)
    arguments = *(t.contiguous() for t in (x, seeds, weights)), distances, len(x)
    return distances, Launch(_distance, (block_lists.key_tiles(len(x)), len(seeds)), arguments, {"num_warps": 8})


def ranked_tiles(logits: Tensor, tokens: int, rows: int, kept: int) -> tuple[tuple[Tensor, Tensor], Launch]:
    count, heads, _, width = logits.shape
    blocks, tiles = triton.cdiv(tokens, rows), block_lists.key_tiles(tokens)
    lists = logits.new_empty(count, heads, blocks, tiles, dtype=torch.int16)
    ranks = lists.new_empty(count, heads, blocks, POOL.value * block_lists.stand_in_tiles(tokens))
    padded = max(128, triton.next_power_of_2(tiles))
    warps = 1 if padded <= 256 else min(16, padded // 128)
    arguments = logits.contiguous(), lists, ranks, width // 8, tiles, kept, rows // POOL.value, padded
    return (lists, ranks), Launch(_rank, (blocks, count * heads), arguments, {"num_warps": warps})


def missed_by_stand_ins(
    k: Tensor, v: Tensor, mean: Tensor, weights: Tensor, orders: Tensor, exact: ExactRows, tiles: int
) -> tuple[Missed, Launch]:
    assert exact.lse is not None
    shape = (*orders.shape[:2], tiles, len(exact.rows))
    missed = Missed(k.new_empty(*shape, HEAD_SIZE.value, dtype=torch.int8), k.new_empty(*shape, 2, dtype=torch.float32))
    arguments = (
        *(t.contiguous() for t in (exact.q, k, v, mean, weights, orders, exact.lse)),
        *missed,
        len(k),
        *shape[2:],
    )
    options = {"num_warps": 8, "num_stages": 2 if k.itemsize == 2 else 1}
    options |= {"maxnreg": 128} if capability(k.device) == HOPPER else {}  # its shared memory holds two programs
    return missed, Launch(_miss, (triton.cdiv(tiles, MISSED_TILES.value), *shape[:2]), arguments, options)


def squared_errors(out: Tensor, missed: Missed, lists: Tensor, lse_weight: float) -> tuple[Tensor, Launch]:
    count, heads, free, rows, _ = missed.values.shape
    errors = out.new_empty(count, heads, free, rows, dtype=torch.float32)
    arguments = *missed, lists.contiguous(), out.contiguous(), errors, lists.shape[3], free, float(lse_weight), rows
    return errors.mT, Launch(_add_up, (rows // ADDED_ROWS.value, count, heads), arguments, {"num_warps": 1})


@triton.jit
def _rows(x: tl.tensor, tokens: tl.tensor, head: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The addresses of those tokens of a head."""
    return x + (tokens[:, None].to(tl.int64) * heads + head) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def _of_head(channels: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Loads a head's part of a vector [C], as one row."""
    return tl.load(channels + head * HEAD_SIZE + tl.arange(0, HEAD_SIZE))[None, :]


@triton.jit
def _squared_lengths(rows: tl.tensor) -> tl.tensor:
    return tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1)


@triton.jit
def _in_16_bits(x: tl.tensor) -> tl.tensor:
    return x if x.dtype == tl.float16 else x.to(tl.bfloat16)


@triton.jit
def _fitted(x: tl.tensor, fitted: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    tokens = tl.load(fitted + first + tl.arange(0, COUNT))
    return tl.load(_rows(x, tokens, tl.program_id(1), tl.num_programs(1))).to(tl.float32)


@triton.jit
def _fit(q: tl.tensor, k: tl.tensor, fitted: tl.tensor, directions: tl.tensor, biases: tl.tensor) -> None:
    """The queries or the keys of one head."""
    of_keys, clusters = tl.program_id(0) == 1, tl.arange(0, CLUSTERS)
    x, others = tl.where(of_keys, k, q), tl.where(of_keys, q, k)
    sums, other_sums = (
        tl.zeros([FITTED_AT_ONCE, HEAD_SIZE], tl.float32),
        tl.zeros([FITTED_AT_ONCE, HEAD_SIZE], tl.float32),
    )
    for first in range(0, FITTED_TOKENS, FITTED_AT_ONCE):
        sums += _fitted(x, fitted, first, FITTED_AT_ONCE)
        other_sums += _fitted(others, fitted, first, FITTED_AT_ONCE)
    mean = tl.sum(sums, 0, keep_dims=True) / FITTED_TOKENS
    other_mean = tl.where(of_keys, 0.0, tl.sum(other_sums, 0, keep_dims=True) / FITTED_TOKENS)
    metric = tl.zeros([HEAD_SIZE, HEAD_SIZE], tl.float32)
    for first in range(0, FITTED_TOKENS, FITTED_AT_ONCE):
        some = (_fitted(others, fitted, first, FITTED_AT_ONCE) - other_mean).to(tl.bfloat16)
        metric = tl.dot(some.T, some, metric)
    metric, found = metric.to(tl.bfloat16), _fitted(x, fitted, 0, CLUSTERS) - mean
    for _ in range(0, ROUNDS):
        toward = tl.dot(found.to(tl.bfloat16), metric).to(tl.bfloat16)
        halves, counts = tl.sum(toward * found, 1, keep_dims=True) / 2, tl.full([CLUSTERS, 1], 1.0, tl.float32)
        for first in range(0, FITTED_TOKENS, FITTED_AT_ONCE):
            some = (_fitted(x, fitted, first, FITTED_AT_ONCE) - mean).to(tl.bfloat16)
            scores = tl.dot(toward, some.T) - halves
            members = tl.where(scores == tl.max(scores, 0, keep_dims=True), 1.0, 0.0)
            found = tl.dot(members.to(tl.bfloat16), some, found)
            counts += tl.sum(members, 1, keep_dims=True)
        found /= counts
    toward = tl.dot(found.to(tl.bfloat16), metric).to(tl.bfloat16)
    products = tl.dot(toward, found.to(tl.bfloat16).T)
    along = tl.sum(products * tl.sum(tl.where(clusters[:, None] == 0, products, 0.0), 0, keep_dims=True), 1)
    along = tl.where(along == along, along, 0.0)
    is_before = (along[None, :] < along[:, None]) | (
        (along[None, :] == along[:, None]) & (clusters[None, :] < clusters[:, None])
    )
    places = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * CLUSTERS + tl.sum(is_before.to(tl.int32), 1)
    tl.store(_rows(directions, places, 0, 1), toward)
    tl.store(biases + places, -tl.sum(toward * (found / 2 + mean), 1))


@triton.jit(do_not_specialize=["tokens"])
def _label(
    q: tl.tensor, k: tl.tensor, directions: tl.tensor, biases: tl.tensor, labels: tl.tensor, tokens: tl.tensor
) -> None:
    """One tile of one head, of Q or K."""
    head, heads, rows = tl.program_id(2), tl.num_programs(2), tl.program_id(0) * TILE + tl.arange(0, TILE)
    x, own = tl.where(tl.program_id(1) == 0, q, k), tl.program_id(1) * heads + head
    clusters = own * CLUSTERS + tl.arange(0, CLUSTERS)
    tile = tl.load(_rows(x, rows, head, heads), rows[:, None] < tokens, 0.0).to(tl.bfloat16)
    scores = tl.dot(tile, tl.load(_rows(directions, clusters, 0, 1)).T) + tl.load(biases + clusters)[None, :]
    tl.store(labels + own.to(tl.int64) * tokens + rows, tl.argmax(scores, 1), rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _pool(
    x: tl.tensor, y: tl.tensor, x_orders: tl.tensor, y_orders: tl.tensor, means: tl.tensor, tokens: tl.tensor
) -> None:
    """One pool of one head in one order, of either tensor."""
    head, heads, places = tl.program_id(2), tl.num_programs(2), tl.program_id(0) * POOL + tl.arange(0, POOL)
    count = tl.num_programs(1) // 2
    x, orders = tl.where(tl.program_id(1) < count, x, y), tl.where(tl.program_id(1) < count, x_orders, y_orders)
    rows = tl.load(
        orders + (tl.program_id(1) % count * heads + head).to(tl.int64) * tokens + places, places < tokens, 0
    )
    mean = tl.sum(tl.load(_rows(x, rows, head, heads), places[:, None] < tokens, 0.0).to(tl.float32), 0) / POOL
    own = (tl.program_id(1) * heads + head).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(means + own * HEAD_SIZE + tl.arange(0, HEAD_SIZE), mean)


@triton.jit(do_not_specialize=["tokens"])
def _misfit(x: tl.tensor, order: tl.tensor, weights: tl.tensor, both: tl.tensor, tokens: tl.tensor) -> None:
    """One pool of one head."""
    head, heads, places = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * POOL + tl.arange(0, POOL)
    first, live = head.to(tl.int64) * tokens, places < tokens
    rows = tl.load(order + first + places, live, 0)
    pool = tl.load(_rows(x, rows, head, heads), live[:, None], 0.0) * _of_head(weights, head)
    mean = tl.sum(pool, 0, keep_dims=True) / tl.minimum(tokens - tl.program_id(0) * POOL, POOL)
    squares, products, of_mean = tl.sum(pool * pool, 1), tl.sum(pool * mean, 1), tl.sum(mean * mean)
    tl.store(both + first + rows, squares - 2 * products + of_mean, live)
    lengths = tl.maximum(tl.sqrt(squares * of_mean), SMALLEST_PEAK * SMALLEST_PEAK)
    tl.store(both + heads.to(tl.int64) * tokens + first + rows, -products / lengths, live)


@triton.jit(do_not_specialize=["tokens"])
def _distance(x: tl.tensor, seeds: tl.tensor, weights: tl.tensor, distances: tl.tensor, tokens: tl.tensor) -> None:
    """One tile of one head. The lengths are those of the rounded values, so that near tokens come out as near."""
    head, heads, rows = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    seeds = tl.load(_rows(x, tl.load(seeds + head * SEEDS + tl.arange(0, SEEDS)), head, heads))
    seeds = (seeds * _of_head(weights, head)).to(tl.bfloat16)
    tile = (tl.load(_rows(x, rows, head, heads), rows[:, None] < tokens, 0.0) * _of_head(weights, head)).to(tl.bfloat16)
    nearest = tl.min(_squared_lengths(seeds)[None, :] - 2 * tl.dot(tile, seeds.T), 1)
    tl.store(distances + head.to(tl.int64) * tokens + rows, _squared_lengths(tile) + nearest, rows < tokens)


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
    own = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(lists + own * tiles + tile, listed, tile < tiles)
    length = tl.cdiv(tiles, POOL) * POOL
    tl.store(ranks + own * length + tl.where(tile < tiles, listed, tile), tile * (tile < tiles), tile < length)


@triton.jit(do_not_specialize=["tokens", "free"])
def _miss(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mean: tl.tensor,
    weights: tl.tensor,
    orders: tl.tensor,
    lse: tl.tensor,
    missed: tl.tensor,
    scales_and_sums: tl.tensor,
    tokens: tl.tensor,
    free: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Some tiles of one head in one order."""
    head, heads = tl.program_id(2), tl.num_programs(2)
    rows, first = tl.arange(0, ROWS), tl.program_id(0) * MISSED_TILES
    own = (tl.program_id(1) * heads + head).to(tl.int64)
    queries = _in_16_bits(tl.load(_rows(q, rows, head, heads)))
    offset = RAISED - tl.load(lse + head * ROWS + rows)[:, None] * OCTAVES_PER_NAT
    values, total = tl.zeros([ROWS, HEAD_SIZE], tl.float32), tl.zeros([ROWS], tl.float32)
    POOLS: tl.constexpr = TILE // POOL
    for pool in range(first * POOLS, tl.minimum(first + MISSED_TILES, free) * POOLS):
        keys = tl.load(orders + own * tokens + pool * POOL + tl.arange(0, POOL))
        octaves = tl.dot(queries, _in_16_bits(tl.load(_rows(k, keys, head, heads))).T) * LOGIT_OCTAVES + offset
        p = (tl.exp2(octaves) - tl.exp2(tl.sum(octaves, 1, keep_dims=True) / POOL)).to(queries.dtype)
        values = tl.dot(p, _in_16_bits(tl.load(_rows(v, keys, head, heads))), values)
        total += tl.sum(p.to(tl.float32), 1)  # as rounded, so that the mean of V cancels
        if pool % POOLS == POOLS - 1:
            values = (values - total[:, None] * _of_head(mean, head)) * _of_head(weights, head)
            target = (own * free + pool // POOLS) * ROWS + rows
            scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-30) / INT8_MAX
            tl.store(_rows(missed, target, 0, 1), to_int8(values * (1 / scale)[:, None]))
            tl.store(scales_and_sums + 2 * target[:, None] + tl.arange(0, 2), tl.join(scale, total) / (1 << RAISED))
            values, total = tl.zeros_like(values), tl.zeros_like(total)


@triton.jit(do_not_specialize=["tiles", "free"])
def _add_up(
    missed: tl.tensor,
    scales_and_sums: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    errors: tl.tensor,
    tiles: tl.tensor,
    free: tl.tensor,
    LSE_WEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Some rows of one head in one order. Each walks its list from the end."""
    head, heads, rows = tl.program_id(2), tl.num_programs(2), tl.program_id(0) * ADDED_ROWS + tl.arange(0, ADDED_ROWS)
    own = (tl.program_id(1) * heads + head).to(tl.int64)
    exact = tl.load(_rows(out, rows, head, heads)).to(tl.float32)
    size, ends = tl.sum(exact * exact, 1), lists + (own * ROWS + rows + 1) * tiles - 1
    wrong, total = tl.zeros([ADDED_ROWS, HEAD_SIZE], tl.float32), tl.full([ADDED_ROWS], 1.0, tl.float32)
    for lost in tl.range(0, free, num_stages=4):
        source = (own * free + tl.load(ends - lost)) * ROWS + rows
        scale, mass = tl.load(scales_and_sums + 2 * source), tl.load(scales_and_sums + 2 * source + 1)
        wrong += mass[:, None] * exact - scale[:, None] * tl.load(_rows(missed, source, 0, 1)).to(tl.float32)
        total -= mass
        squares = tl.where(total <= SMALLEST_SUM, 2 * size, tl.sum(wrong * wrong, 1) / (total * total))
        if LSE_WEIGHT > 0:
            of_lse = LSE_WEIGHT * tl.log(tl.maximum(total, SMALLEST_SUM))
            squares += of_lse * of_lse * size
        tl.store(errors + (own * free + lost) * ROWS + rows, squares)
