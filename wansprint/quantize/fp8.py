"""FP8 with one scale a row, and the product of two such matrices."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import first_line
from ..numerics import relative_error

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-12
FP8_DTYPES = (FP8, torch.float8_e5m2)
# The FP8 kernels need both sides of a weight to be multiples of this.
ALIGNMENT = 16


class Matrix(NamedTuple):
    """8-bit codes [rows, columns] with fp32 scales [rows, 1], or plain values with no scale."""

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
    from torchao.quantization import Float8Tensor, PerRow  # takes seconds to import
    from torchao.quantization.quantize_.common import KernelPreference

    # A row of zeros becomes NaN unless the input is fp32 and has a lower bound.
    # With the default preference, torchao searches the disk for another library on every call.
    quantized = Float8Tensor.from_hp(
        x.float(), granularity=PerRow(), hp_value_lb=SMALLEST_PEAK, kernel_preference=KernelPreference.TORCH
    )
    return Matrix(quantized.qdata, quantized.scale)


def linear(x: Matrix, weight: Matrix, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`. Both are FP8, with an fp32 result, or both are plain."""
    if x.scale is None or weight.scale is None:
        return F.linear(x.values, weight.values, None if bias is None else bias.to(x.values.dtype))
    y = _product_of_codes(x.values, weight.values) * x.scale
    return y * weight.scale.t() if bias is None else torch.addcmul(bias, y, weight.scale.t())


def _product_of_codes(x: Tensor, weight: Tensor) -> Tensor:
    """Unit scales, since Windows builds lack the row-wise kernel. bf16 out, since the sums overflow fp16."""
    if not x.is_cuda:
        return x.float() @ weight.float().t()
    one = torch.ones((), dtype=torch.float32, device=x.device)
    return torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


@functools.cache
def why_no_fp8(device: torch.device) -> str | None:
    """Runs a small FP8 product on the device. None if it gave the right numbers."""
    x, weight = torch.randn(2, 48, 64, generator=torch.Generator().manual_seed(0))
    try:
        y = linear(quantize_rows(x.to(device)), quantize_rows(weight.to(device)), None).cpu()
    except ImportError as error:
        return f"torchao cannot be imported ({first_line(error)}). Install the pack's requirements.txt"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:
        return f"{device} cannot multiply in FP8, which takes an RTX 40 card or newer ({first_line(error)})"
    return None if relative_error(y, x @ weight.t()) < 0.1 else f"the FP8 product on {device} gives wrong numbers"
