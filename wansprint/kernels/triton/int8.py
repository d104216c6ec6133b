"""The INT8 matmul for any NVIDIA card from the RTX 30 series on. The sums get their scales and bias in registers."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..tiles import MatmulTile, needs_two_dots
from .launch import Launch

BAND = tl.constexpr(16)
"""Programs go down this many tiles before the next column, so that those which run together share their loads."""


def launch(tensors: Sequence[Any], tile: MatmulTile, card: int) -> Launch:
    """Takes the tokens, the weight, the scales of both, the bias or None, and the result.

    The tile's depth divides theirs. `card` is a compute capability.
    """
    rows, (columns, depth) = len(tensors[0]), tensors[1].shape
    grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),)
    arguments = (*tensors, rows, columns, depth, tile.rows, tile.columns, tile.depth, needs_two_dots(card))
    return Launch(_multiply, grid, arguments, {"num_warps": tile.warps, "num_stages": tile.stages})


@triton.jit
def first_of_tile(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its first row and column."""
    in_band = BAND * ((columns + COLUMNS - 1) // COLUMNS)
    top, place = tile // in_band * BAND, tile % in_band
    height = tl.minimum((rows + ROWS - 1) // ROWS - top, BAND)
    return (top + place % height) * ROWS, place // height * COLUMNS


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IN_HALVES: tl.constexpr,
) -> None:
    """Computes one tile, either whole or as an upper and a lower half."""
    PART: tl.constexpr = ROWS // 2 if IN_HALVES else ROWS
    first_row, first_column = first_of_tile(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, PART), first_column + tl.arange(0, COLUMNS)
    # Past an edge the last row is read again, which spares the loop every mask.
    x += first_row.to(tl.int64) * depth
    in_upper = (tl.minimum(row, rows - 1) - first_row)[:, None] * depth + tl.arange(0, DEPTH)[None, :]
    in_lower = (tl.minimum(row + PART, rows - 1) - first_row)[:, None] * depth + tl.arange(0, DEPTH)[None, :]
    in_weight = tl.minimum(column, columns - 1)[None, :] * depth + tl.arange(0, DEPTH)[:, None]
    upper = tl.zeros([PART, COLUMNS], tl.int32)
    lower = tl.zeros([PART, COLUMNS], tl.int32)
    for start in range(0, depth, DEPTH):
        weights = tl.load(weight + start + in_weight)
        upper = tl.dot(tl.load(x + start + in_upper), weights, upper, out_dtype=tl.int32)
        if IN_HALVES:
            lower = tl.dot(tl.load(x + start + in_lower), weights, lower, out_dtype=tl.int32)
    _scale_and_store(upper, x_scales, weight_scales, bias, out, row, column, rows, columns)
    if IN_HALVES:
        _scale_and_store(lower, x_scales, weight_scales, bias, out, row + PART, column, rows, columns)


@triton.jit
def _scale_and_store(
    sums: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    y = sums.to(tl.float32) * tl.load(x_scales + row, row < rows)[:, None]
    y *= tl.load(weight_scales + column, column < columns)[None, :]
    if bias is not None:
        y += tl.load(bias + column, column < columns)[None, :].to(tl.float32)
    places = row.to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(out + places, y, (row < rows)[:, None] & (column < columns)[None, :])
