"""The product of 8-bit activations and weights, and the table of kernels that can compute it.

For a compiler the steps around it are in fp32, since they are fused. Run eagerly, each is a pass over memory, so there
they stay in the model's dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..model.parts import for_compiler
from .fp8 import FP8, SMALLEST_PEAK, Matrix, quantize_rows
from .int8 import GROUP, INT8_MAX, rotated

INT_MM_ROWS = 17
# Short of each format's largest code, by what two roundings in bf16 may add.
EAGER_MAX = {FP8: 440, torch.int8: 126}
SMALLEST_HALF = 2.0**-24


@dataclass(frozen=True)
class Kernel:
    name: str
    """Part of a package's key."""
    codes: torch.dtype
    text: str
    multiply: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, int]]
    """From codes [M, K] and [N, K] and the dtype that is wanted: the sums [M, N] ÷ root², and that root."""
    native: bool = True
    """Otherwise it expands the codes first, which saves memory and no time."""
    least_rows: int = 1

    @property
    def format(self) -> str:
        return "fp8" if self.codes == FP8 else "int8"

    @property
    def alignment(self) -> int:
        """Of both sides of a weight."""
        return 16 if self.codes == FP8 else GROUP


def _scaled_mm(x: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """No row scales, since Windows builds lack that kernel. The sums would overflow fp16, unless they are scaled."""
    root, dtype = (256, dtype) if dtype == torch.float16 and not for_compiler() else (1, torch.bfloat16)
    scale = torch.full((), 1 / root, dtype=torch.float32, device=x.device)
    return torch._scaled_mm(x, weight.t(), scale, scale, out_dtype=dtype, use_fast_accum=True), root


def _int_mm(x: Tensor, weight: Tensor, _: torch.dtype) -> tuple[Tensor, int]:
    if not torch.compiler.is_compiling() and len(x) < INT_MM_ROWS:
        return torch._int_mm(F.pad(x, (0, 0, 0, INT_MM_ROWS)), weight.t())[: len(x)], 1
    return torch._int_mm(x, weight.t()), 1


def _in_fp32(x: Tensor, weight: Tensor, _: torch.dtype) -> tuple[Tensor, int]:
    return x.float() @ weight.float().t(), 1


def _expanded(x: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """INT8's codes are exact in every float dtype."""
    return (x.to(dtype) / 128) @ (weight.to(dtype) / 128).t(), 128


SCALED_MM = Kernel("scaled_mm", FP8, "torch's FP8 kernel", _scaled_mm)
FP8_IN_FP32 = Kernel("fp8_in_fp32", FP8, "a product in fp32", _in_fp32, native=False)
INT_MM = Kernel("int_mm", torch.int8, "torch's INT8 kernel", _int_mm, least_rows=INT_MM_ROWS)
INT8_EXPANDED = Kernel("int8_expanded", torch.int8, "a product in the model's dtype", _expanded, native=False)
KERNELS = {kernel.name: kernel for kernel in (SCALED_MM, FP8_IN_FP32, INT_MM, INT8_EXPANDED)}


def quantize_tokens(kernel: Kernel, x: Tensor, rotation: Tensor | None, bound: Tensor | None = None) -> Matrix:
    """x [tokens, K]. INT8 needs the `rotation`. For FP8, a compiler takes the scales from `bound` if there is one."""
    if kernel.codes == torch.int8:
        assert rotation is not None
        x = rotated(x, rotation)
    if not for_compiler():
        smallest = SMALLEST_HALF if x.dtype == torch.float16 else SMALLEST_PEAK
        scale = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True) / EAGER_MAX[kernel.codes] + smallest
        x = x / scale
    elif kernel.codes == FP8:
        return quantize_rows(x, bound)
    else:
        scale = x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / INT8_MAX
        x = x.float() * (1 / scale)
    return Matrix((x if kernel.codes == FP8 else x.round()).to(kernel.codes), scale)


def linear(kernel: Kernel, x: Matrix, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T + bias`, in `dtype`. For a compiler it is in fp32."""
    assert x.scale is not None and weight.scale is not None
    y, root = kernel.multiply(x.values, weight.values, dtype)
    columns, rows = (scale if root == 1 else scale * root for scale in (weight.scale.t(), x.scale))
    if for_compiler():
        return y * rows * columns if bias is None else torch.addcmul(bias, y * rows, columns)
    work = y.dtype if y.is_floating_point() else torch.bfloat16 if dtype.itemsize == 2 else dtype
    # The columns first: until a token's own scale is applied, its sums are of the size of the weights.
    y, rows = y * columns.to(work), rows.to(work)
    return (y * rows if bias is None else torch.addcmul(bias.to(work), y, rows)).to(dtype)
