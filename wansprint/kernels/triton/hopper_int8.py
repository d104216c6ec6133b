"""The INT8 matmul for H100 and H200, in Gluon. Plain Triton waits there after each integer product.

One program stays on each multiprocessor. One warp loads into a ring, also while two warp groups write their results.
"""

from collections.abc import Sequence
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .gluon import SHARED, barriers, start_load, sync_warps
from .int8 import first_of_tile
from .launch import Launch

ROWS, COLUMNS, DEPTH, STAGES = map(gl.constexpr, (128, 256, 128, 4))
GROUP_ROWS = gl.constexpr(64)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
STORED = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


def launch(tensors: Sequence[Any], programs: int) -> Launch:
    """The tensors are as for the portable kernel."""
    x, weight, *rest = tensors
    descriptors = (
        TensorDescriptor.from_tensor(t, [rows.value, DEPTH.value], SHARED.value)
        for t, rows in ((x, ROWS), (weight, COLUMNS))
    )
    arguments = (*descriptors, *rest, len(x), *weight.shape)
    return Launch(_multiply, (programs,), arguments, {"num_warps": 4, "maxnreg": 168})


@gluon.jit(do_not_specialize=["rows"])
def _multiply(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    depth: gl.tensor,
) -> None:
    xs = gl.allocate_shared_memory(gl.int8, [STAGES, ROWS, DEPTH], SHARED)
    weights = gl.allocate_shared_memory(gl.int8, [STAGES, COLUMNS, DEPTH], SHARED)
    ring, sizes = (xs, weights, barriers(STAGES, 1), barriers(STAGES, 2)), (rows, columns, gl.cdiv(depth, DEPTH))
    common = ring, sizes, x_scales, weight_scales, bias, out
    hopper.fence_async_shared()
    gl.warp_specialize(
        [(_group, (0, common)), (_group, (1, common)), (_loader, (x, weight, ring, sizes))],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _loader(x: tma.tensor_descriptor, weight: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple) -> None:
    xs, weights, filled, emptied = ring
    rows, columns, steps = sizes
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, ROWS) * gl.cdiv(columns, COLUMNS), gl.num_programs(0)):
        row, column = first_of_tile(tile, rows, columns, ROWS, COLUMNS)
        for step in range(steps):
            stage = turn % STAGES
            mbarrier.wait(emptied.index(stage), (turn // STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), (ROWS + COLUMNS) * DEPTH)
            start_load(x, [row, step * DEPTH], filled.index(stage), xs.index(stage))
            start_load(weight, [column, step * DEPTH], filled.index(stage), weights.index(stage))
            turn += 1


@gluon.jit
def _group(group: gl.constexpr, common: gl.tuple) -> None:
    ring, sizes, x_scales, weight_scales, bias, out = common
    xs, weights, filled, emptied = ring
    rows, columns, steps = sizes
    turn = 0
    for tile in range(gl.program_id(0), gl.cdiv(rows, ROWS) * gl.cdiv(columns, COLUMNS), gl.num_programs(0)):
        first_row, first_column = first_of_tile(tile, rows, columns, ROWS, COLUMNS)
        first_row += group * GROUP_ROWS
        sums = hopper.warpgroup_mma_init(gl.zeros([GROUP_ROWS, COLUMNS], gl.int32, SUMS))
        for step in range(steps):
            stage = turn % STAGES
            mbarrier.wait(filled.index(stage), turn // STAGES & 1)
            own = xs.index(stage).slice(group * GROUP_ROWS, GROUP_ROWS)
            sums = hopper.warpgroup_mma(own, weights.index(stage).permute((1, 0)), sums, is_async=True)
            hopper.warpgroup_mma_wait(1, deps=[sums])
            sync_warps()  # one thread arrives for all four warps
            mbarrier.arrive(emptied.index((turn + STAGES - 1) % STAGES), pred=step > 0)
            turn += 1
        y = hopper.warpgroup_mma_wait(deps=[sums]).to(gl.float32)
        sync_warps()
        mbarrier.arrive(emptied.index((turn - 1) % STAGES))

        row = first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, SUMS))
        column = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS))
        y *= gl.load(x_scales + row, row < rows)[:, None]
        y *= gl.load(weight_scales + column, column < columns)[None, :]
        if bias is not None:
            y += gl.load(bias + column, column < columns)[None, :].to(gl.float32)
        rows_here = (first_row + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, STORED)))[:, None]
        columns_here = (first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, STORED)))[None, :]
        result = gl.convert_layout(y.to(out.dtype.element_ty), STORED)
        places = rows_here.to(gl.int64) * columns + columns_here
        gl.store(out + places, result, (rows_here < rows) & (columns_here < columns))
