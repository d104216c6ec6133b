"""The end of a trip in one Triton kernel. In PyTorch it is a dozen passes, which streaming repeats each step."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import first_line
from ..lora.delta import Delta
from ..numerics import relative_error
from ..quantize.fp8 import FP8, Matrix
from ..quantize.int8 import hadamard, rotated
from ..quantize.rounding import barely_moved, sample_of

# A row has to fit in one program's registers.
MOST_COLUMNS = 16_384
# The result's dtype: the lowest compute capability on which Triton compiles it, and the worst error of a right result.
TARGETS = {FP8: ((8, 9), 0.05), torch.int8: ((8, 0), 0.02)}
SOURCES = (FP8, torch.float16, torch.bfloat16, torch.float32)


def can_fuse(source: Tensor, deltas: Sequence[Delta], dtype: torch.dtype) -> bool:
    """A DoRA is more than a sum."""
    fits = source.is_cuda and source.ndim == 2 and source.shape[1] <= MOST_COLUMNS and source.dtype in SOURCES
    return fits and all(delta.magnitude is None for delta in deltas) and why_not_fused(source.device, dtype) is None


def fuse_and_round(source: Tensor, deltas: Sequence[Delta], unit: float, dtype: torch.dtype, seed: int) -> Matrix:
    """FP8, or rotated INT8."""
    from .kernels.requantize import requantize

    change, on_grid = _change(source, deltas, unit), None
    if change is not None and source.dtype == dtype == FP8:
        on_grid = barely_moved(sample_of(change), sample_of(source).float())
    result, launch = requantize(source, change, unit, dtype, on_grid, seed)
    launch.run(source.device)
    return result


@functools.cache
def why_not_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries two LoRAs on FP8 codes, once barely moving them."""
    lowest, worst_error = TARGETS[dtype]
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < lowest:
        return "it is not made for this device"
    codes, up, down = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    codes, factors = (codes * 64).to(FP8), (up[:, :16].bfloat16(), down[:16].bfloat16())
    for strength in (0.01, 4.0):
        expected = codes.float() / 2 + 2 * strength * factors[0].float() @ factors[1].float()
        expected = expected if dtype == FP8 else rotated(expected, hadamard(device, torch.float32))
        try:
            result = fuse_and_round(codes, [Delta(factors, strength)] * 2, 0.5, dtype, seed=0)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a Triton that does not fit this machine may raise anything
            return first_line(error)
        if not relative_error(result.dense(torch.float32), expected) < worst_error:
            return "it gives wrong numbers"
    return None


def _change(source: Tensor, deltas: Sequence[Delta], unit: float) -> Tensor | None:
    """The deltas' sum in fp32. Products of 16-bit numbers are exact there, so those factors can use tensor cores."""
    change = source.new_empty(source.shape, dtype=torch.float32) if deltas else None
    for index, delta in enumerate(deltas):
        assert change is not None
        up, *downs = delta.factors
        if delta.join is None and [down.dtype for down in downs] == [up.dtype] and up.dtype.itemsize == 2:
            scales = {"beta": min(index, 1), "alpha": delta.strength * delta.scale / unit}
            torch.addmm(change, up.flatten(1), downs[0].flatten(1), out_dtype=torch.float32, out=change, **scales)
        else:
            delta.add_to(change if index else change.zero_(), unit)
    return change
