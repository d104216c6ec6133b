"""The INT8 matmul for any NVIDIA card from the RTX 30 series on. The sums get their scales and bias in registers."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from ..tiles import MatmulTile
from .launch import Launch

BAND = tl.constexpr(16)
"""Programs go down this many tiles before the next column, so that those which run together share their loads."""


def launch(tensors: Sequence[Any], tile: MatmulTile) -> Launch:
    """The tokens, the weight, the scales of both, the bias or None, and the result. The tile's depth divides theirs."""
    rows, (columns, depth) = len(tensors[0]), tensors[1].shape
    grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns),)
    arguments = (*tensors, rows, columns, depth, tile.rows, tile.columns, tile.depth)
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
) -> None:
    first_row, first_column = first_of_tile(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    # Past an edge the last row is read again, which spares the loop every mask.
    x += first_row.to(tl.int64) * depth
    in_x = (tl.minimum(row, rows - 1) - first_row)[:, None] * depth + tl.arange(0, DEPTH)[None, :]
    in_weight = tl.minimum(column, columns - 1)[None, :] * depth + tl.arange(0, DEPTH)[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, depth, DEPTH):
        sums = tl.dot(tl.load(x + start + in_x), tl.load(weight + start + in_weight), sums, out_dtype=tl.int32)
    y = sums.to(tl.float32) * tl.load(x_scales + row, row < rows)[:, None]
    y *= tl.load(weight_scales + column, column < columns)[None, :]
    if bias is not None:
        y += tl.load(bias + column, column < columns)[None, :].to(tl.float32)
    places = row.to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(out + places, y, (row < rows)[:, None] & (column < columns)[None, :])
