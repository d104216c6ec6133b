"""The matmul of 8-bit activations and weights, and the table of kernels that can compute it.

For a compiler the steps around it are in fp32, since they are fused. Run eagerly, each is a pass over memory, so there
they stay in the model's dtype.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util.errors import WanSprintError
from ..util.libraries import torchao
from ..util.quality import relative_error
from ..util.tracing import for_compiler
from .quantize import (
    FP8,
    GROUP,
    INT8_MAX,
    SMALLEST_PEAK,
    QuantizedWeight,
    quantize_rows,
    rotated,
    rotated_rows,
    token_rotation,
)
from .select import fastest, selector

INT_MM_ROWS = 17
# Short of each format's largest value, by what two roundings in bf16 may add.
EAGER_MAX = {FP8: 440, torch.int8: 126}
SMALLEST_HALF = 2.0**-24
# Above this a kernel is broken, not merely lossy.
WORST_ERROR = 0.1
TIMED_SIZE = 4096


@dataclass(frozen=True)
class MatmulKernel:
    """It has either `multiply` or `scaled_multiply`."""

    name: str
    """Part of a package's key."""
    dtype: torch.dtype
    text: str
    multiply: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, int]] | None = None
    """From 8-bit values [M, K] and [N, K] and the dtype that is wanted: the sums [M, N] ÷ root², and that root."""
    scaled_multiply: Callable[[QuantizedWeight, QuantizedWeight, Tensor | None, torch.dtype], Tensor] | None = None
    """For a kernel that applies the scales and the bias itself. It takes what `linear` takes."""
    native: bool = True
    """Otherwise it expands its operands first, which saves memory and no time."""
    least_rows: int = 1

    @property
    def format(self) -> str:
        return "fp8" if self.dtype == FP8 else "int8"

    @property
    def alignment(self) -> int:
        """Of both sides of a weight."""
        return 16 if self.dtype == FP8 else GROUP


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
    """INT8's values are exact in every float dtype."""
    return (x.to(dtype) / 128) @ (weight.to(dtype) / 128).t(), 128


SCALED_MM = MatmulKernel("scaled_mm", FP8, "torch's FP8 kernel", _scaled_mm)
FP8_IN_FP32 = MatmulKernel("fp8_in_fp32", FP8, "a matmul in fp32", _in_fp32, native=False)
INT_MM = MatmulKernel("int_mm", torch.int8, "torch's INT8 kernel", _int_mm, least_rows=INT_MM_ROWS)
INT8_EXPANDED = MatmulKernel("int8_expanded", torch.int8, "a matmul in the model's dtype", _expanded, native=False)
MATMUL_KERNELS = {kernel.name: kernel for kernel in (SCALED_MM, FP8_IN_FP32, INT_MM, INT8_EXPANDED)}


def quantize_tokens(
    kernel: MatmulKernel, x: Tensor, rotation: Tensor | None, bound: Tensor | None = None
) -> QuantizedWeight:
    """x [tokens, K]. INT8 needs the `rotation`. For FP8, a compiler takes the scales from `bound` if there is one."""
    if kernel.dtype == torch.int8:
        assert rotation is not None
        x = rotated(x, rotation)
    if not for_compiler():
        smallest = SMALLEST_HALF if x.dtype == torch.float16 else SMALLEST_PEAK
        scale = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True) / EAGER_MAX[kernel.dtype] + smallest
        x = x / scale
    elif kernel.dtype == FP8:
        return quantize_rows(x, bound)
    else:
        scale = x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / INT8_MAX
        x = x.float() * (1 / scale)
    return QuantizedWeight((x if kernel.dtype == FP8 else x.round()).to(kernel.dtype), scale)


def linear(
    kernel: MatmulKernel, x: QuantizedWeight, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`x @ weight.T + bias`, in `dtype`. For a compiler it may be in fp32."""
    if kernel.scaled_multiply:
        return kernel.scaled_multiply(x, weight, bias, dtype)
    assert kernel.multiply is not None and x.scale is not None and weight.scale is not None
    y, root = kernel.multiply(x.qdata, weight.qdata, dtype)
    columns, rows = (scale if root == 1 else scale * root for scale in (weight.scale.t(), x.scale))
    if for_compiler():
        return y * rows * columns if bias is None else torch.addcmul(bias, y * rows, columns)
    work = y.dtype if y.is_floating_point() else torch.bfloat16 if dtype.itemsize == 2 else dtype
    # The columns first: until a token's own scale is applied, its sums are of the size of the weights.
    y, rows = y * columns.to(work), rows.to(work)
    return (y * rows if bias is None else torch.addcmul(bias.to(work), y, rows)).to(dtype)


def kernels_for(device: torch.device) -> list[MatmulKernel]:
    """A CPU imitates both formats. No GPU imitates FP8, since `fp8` is asked for to gain time."""
    if device.type == "cpu":
        return [kernel for kernel in MATMUL_KERNELS.values() if not kernel.native]
    return [kernel for kernel in MATMUL_KERNELS.values() if kernel.native or kernel is INT8_EXPANDED]


def why_not(kernel: MatmulKernel, device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs a small matmul, with an odd number of tokens."""
    try:
        torchao("quantization")
    except WanSprintError as error:
        return str(error)

    def error_of_kernel() -> float:
        x, weight = torch.randn(2, 128, 256, generator=torch.Generator().manual_seed(0))
        x, bias = x[:49], 8 * x[-1, :128]
        y = linear(kernel, *_operands(kernel, x.to(device, dtype), weight.to(device)), bias.to(device, dtype), dtype)
        return relative_error(y.cpu(), x @ weight.t() + bias)

    result = selector.probe((kernel, device, dtype), device, error_of_kernel, WORST_ERROR)
    if result.failure is None:
        return None
    if result.ran:
        return f"{kernel.text} gives wrong numbers on {device}"
    needs = ", which takes an RTX 40 card or newer" * (kernel.dtype == FP8)
    return f"{device} cannot multiply in {kernel.format.upper()}{needs} ({result.failure})"


def fastest_matmul(kernels: Sequence[MatmulKernel], device: torch.device, dtype: torch.dtype) -> MatmulKernel:
    """Of kernels that passed their probe. Scaling that a kernel leaves to the next one is fused, and is not timed."""
    if device.type != "cuda" or len(kernels) == 1:
        return kernels[0]

    def run_of(kernel: MatmulKernel) -> Callable[[], object]:
        generator = torch.Generator(device).manual_seed(0)
        both = torch.randn(2, TIMED_SIZE, TIMED_SIZE, generator=generator, device=device, dtype=dtype)
        x, weight = _operands(kernel, *both)
        if kernel.multiply:
            return partial(kernel.multiply, x.qdata, weight.qdata, dtype)
        return partial(linear, kernel, x, weight, None, dtype)

    by_name = {kernel.name: kernel for kernel in kernels}
    task = ("matmul", dtype, TIMED_SIZE)
    seconds = selector.timings(task, list(by_name), device, lambda: {k.name: run_of(k) for k in kernels})
    return by_name[fastest(seconds)]


def _operands(kernel: MatmulKernel, x: Tensor, weight: Tensor) -> tuple[QuantizedWeight, QuantizedWeight]:
    tokens = quantize_tokens(kernel, x, token_rotation(x.device, x.dtype))
    return tokens, quantize_rows(weight) if kernel.dtype == FP8 else rotated_rows(weight)
