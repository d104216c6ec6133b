"""FP8 with one scale a row."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..libraries import torchao

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-12
FP8_DTYPES = (FP8, torch.float8_e5m2)


class Matrix(NamedTuple):
    """8-bit codes [rows, columns] with scales [rows, 1], or plain values with no scale. A weight's scales are fp32."""

    values: Tensor
    scale: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self if tensor is not None)

    def dense(self, dtype: torch.dtype) -> Tensor:
        values = self.values.to(dtype)
        # The scale stays fp32: in fp16 it is often subnormal.
        return values if self.scale is None else values.mul_(self.scale)


def quantize_rows(x: Tensor, bound: Tensor | None = None) -> Matrix:
    """With a `bound` that is nowhere smaller than x in magnitude, the scales are taken from that."""
    if bound is not None:
        scale = bound.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / FP8_MAX
        return Matrix((x.float() * (1 / scale)).to(FP8), scale)
    library = torchao("quantization")
    # With the default preference, torchao searches the disk for another library on every call.
    preference = torchao("quantization.quantize_.common").KernelPreference.TORCH
    # A row of zeros becomes NaN unless the input is fp32 and has a lower bound.
    quantized = library.Float8Tensor.from_hp(
        x.float(), granularity=library.PerRow(), hp_value_lb=SMALLEST_PEAK, kernel_preference=preference
    )
    return Matrix(quantized.qdata, quantized.scale)


@functools.cache
def holds_fp8(device: torch.device) -> bool:
    """Whether it can store and expand FP8, which Apple's GPUs cannot."""
    values = torch.tensor([-1.5, 448.0])
    try:
        return torch.equal(values.to(FP8).to(device).float().cpu(), values)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False


def from_bytes(dtype: torch.dtype, unit: float, codes: Tensor) -> Tensor:
    """Decodes FP8 that is held as uint8, on any device."""
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float() * unit
    return table.to(codes.device).index_select(0, codes.flatten().int()).view(codes.shape)
