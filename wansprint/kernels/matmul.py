"""The matmul of 8-bit activations and weights, and the table of kernels that can compute it.

For a compiler the steps around it are in fp32, since they are fused. Run eagerly, each is a pass over memory, so there
they stay in the model's dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..util.tracing import for_compiler
from . import int8, kitchen, tiles
from .quantize import (
    FP8,
    GELU_FACTORS,
    INT8_MAX,
    NVFP4,
    SMALLEST_PEAK,
    QuantizedWeight,
    quantize_rows,
    rotated,
    rotated_weight,
)

INT_MM_ROWS = 17
# Short of each format's largest value, by what two roundings in bf16 may add.
EAGER_MAX = {FP8: 440, torch.int8: 126}
SMALLEST_HALF = 2.0**-24
LOWEST_GELU = -0.171
FORMAT_NAMES = {torch.int8: "int8", FP8: "fp8", NVFP4: "nvfp4"}


class Tokens(NamedTuple):
    """A layer's input [tokens, K], as its kernel takes it."""

    values: Tensor
    scale: Tensor | None = None
    needs_gelu: bool = False
    """The kernel is to apply that first."""
    unrounded: Tensor | None = None
    """The input as it came, where a block is watched."""


@dataclass(frozen=True)
class MatmulKernel:
    """It has either `multiply`, or `quantize` and `scaled_multiply`."""

    name: str
    """Part of a package's key."""
    dtype: torch.dtype
    text: str
    multiply: Callable[[Tensor, Tensor, torch.dtype], tuple[Tensor, int]] | None = None
    """From 8-bit values [M, K] and [N, K] and the dtype that is wanted: the sums [M, N] ÷ root², and that root."""
    quantize: Callable[[Tensor, QuantizedWeight, torch.dtype, bool], Tokens] | None = None
    """From the input, the weight, the model's dtype, and whether GELU comes first."""
    scaled_multiply: Callable[[Tokens, QuantizedWeight, Tensor | None, torch.dtype], Tensor] | None = None
    """It applies the scales and the bias itself, and takes what `linear` takes."""
    native: bool = True
    """Otherwise it expands its operands first, which saves memory and no time."""
    least_rows: int = 1
    stock_format: bool = False
    """As in ComfyUI's files, FP8 must have one scale for all rows, and INT8 that has no centre factors of 1."""
    in_triton: bool = False

    @property
    def format(self) -> str:
        return FORMAT_NAMES[self.dtype]

    @property
    def alignment(self) -> int:
        """Of both sides of a weight."""
        return 16 if self.dtype == FP8 else 128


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


def _own(name: str, text: str, tile: str, native: bool = True) -> MatmulKernel:
    def quantize(x: Tensor, weight: QuantizedWeight, dtype: torch.dtype, after_gelu: bool) -> Tokens:
        return Tokens(*torch.ops.wansprint.int8_tokens(x.to(dtype), weight.factors, after_gelu, weight.centre))

    def multiply(x: Tokens, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return torch.ops.wansprint.int8_linear(x.values, x.scale, weight.qdata, weight.scale, bias, str(dtype), tile)

    return MatmulKernel(name, torch.int8, text, None, quantize, multiply, native, in_triton=native)


def _in_tiles(tile: tiles.MatmulTile) -> MatmulKernel:
    return _own(f"triton_{tile}", f"WanSprint's kernel in tiles of {tile}", str(tile))


def _prepared(x: Tensor, weight: QuantizedWeight, after_gelu: bool) -> Tensor:
    """Applies GELU, the weight's centre and INT8's factors. Run eagerly, the last two take one pass."""
    x = gelu(x) if after_gelu else x
    if weight.factors is None:
        return x if weight.centre is None else x - weight.centre.to(x.dtype)
    factors = weight.factors.to(x.dtype)
    return x * factors if weight.centre is None else torch.addcmul(-weight.centre.to(x.dtype) * factors, x, factors)


def _convrot_tokens(x: Tensor, weight: QuantizedWeight, dtype: torch.dtype, after_gelu: bool) -> Tokens:
    """Without a centre the factors are 1, and GELU is left to the kernel."""
    if weight.centre is None:
        return Tokens(x.to(dtype), None, after_gelu)
    return Tokens(_prepared(x, weight, after_gelu).to(dtype))


def _convrot(x: Tokens, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    return torch.ops.wansprint.convrot_linear(x.values, weight.qdata, weight.scale, bias, x.needs_gelu)


def _fp8_tokens(x: Tensor, weight: QuantizedWeight, dtype: torch.dtype, after_gelu: bool) -> Tokens:
    return _as_tokens(kitchen.fp8_tokens(_prepared(x, weight, after_gelu).to(dtype)))


def _as_tokens(rows: QuantizedWeight) -> Tokens:
    return Tokens(rows.qdata, rows.scale)


def _by_tensor(x: Tokens, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    assert x.scale is not None and weight.scale is not None
    scales, bias = (x.scale, weight.scale[0, 0]), None if bias is None else bias.to(dtype)
    return torch._scaled_mm(x.values, weight.qdata.t(), *scales, bias, out_dtype=dtype, use_fast_accum=True)


def _nvfp4_tokens(x: Tensor, _: QuantizedWeight, dtype: torch.dtype, after_gelu: bool) -> Tokens:
    x = (gelu(x) if after_gelu else x).to(dtype)
    return Tokens(x, kitchen.tensor_scale(x, kitchen.NVFP4_MAX))


def _nvfp4(x: Tokens, weight: QuantizedWeight, bias: Tensor | None, _: torch.dtype) -> Tensor:
    return torch.ops.wansprint.nvfp4_linear(x.values, x.scale, weight.qdata, weight.scale, bias)


HOPPER_INT8 = _own("hopper_int8", "WanSprint's Hopper kernel", int8.HOPPER)
TRITON_INT8 = [_in_tiles(tile) for tile in tiles.MATMUL_TILES]
TRITON_INT8_ON_HOPPER = _in_tiles(tiles.HOPPER_MATMUL_TILE)
INT8_REFERENCE = _own("int8_reference", "WanSprint's code in PyTorch", "", native=False)
KITCHEN_INT8 = MatmulKernel(
    "kitchen_int8", torch.int8, "comfy-kitchen's kernel", None, _convrot_tokens, _convrot, stock_format=True
)
INT_MM = MatmulKernel("int_mm", torch.int8, "torch's INT8 kernel", _int_mm, least_rows=INT_MM_ROWS)
SCALED_MM = MatmulKernel("scaled_mm", FP8, "torch's FP8 kernel", _scaled_mm)
FP8_IN_FP32 = MatmulKernel("fp8_in_fp32", FP8, "a matmul in fp32", _in_fp32, native=False)
KITCHEN_FP8 = MatmulKernel(
    "kitchen_fp8", FP8, "comfy-kitchen's kernels", None, _fp8_tokens, _by_tensor, stock_format=True
)
INT8_EXPANDED = MatmulKernel("int8_expanded", torch.int8, "a matmul in the model's dtype", _expanded, native=False)
KITCHEN_NVFP4 = MatmulKernel("kitchen_nvfp4", NVFP4, "comfy-kitchen's kernels", None, _nvfp4_tokens, _nvfp4)
"""Only for layers that a file holds in that format."""

_ON_CPU = [INT8_REFERENCE, FP8_IN_FP32]
_ON_ANY_GPU = [INT_MM, KITCHEN_INT8, SCALED_MM, KITCHEN_FP8, INT8_EXPANDED]
_ON_HOPPER = [HOPPER_INT8, TRITON_INT8_ON_HOPPER]
MATMUL_KERNELS = {kernel.name: kernel for kernel in (*_ON_HOPPER, *TRITON_INT8, *_ON_ANY_GPU, *_ON_CPU, KITCHEN_NVFP4)}


def kernels_for(device: torch.device) -> list[MatmulKernel]:
    """The more accurate first. A CPU imitates both formats. No GPU imitates FP8, which is asked for to gain time."""
    if device.type == "cpu":
        return _ON_CPU
    card = tiles.capability(device)
    own = _ON_HOPPER if card == tiles.HOPPER else TRITON_INT8 if card >= tiles.AMPERE else []
    return [*own, *_ON_ANY_GPU]


def own_layers() -> list[object]:
    """Our operators that multiply. The first argument of each is its tokens."""
    return [getattr(torch.ops.wansprint, f"{name}_linear") for name in ("int8", "convrot", "nvfp4")]


def dequantized(weight: QuantizedWeight, step: int = 1) -> Tensor:
    """Gives every `step`-th row of a weight in any of our formats, in fp32."""
    if weight.qdata.dtype == NVFP4:
        return kitchen.from_nvfp4(weight)[::step]
    scale = None if weight.scale is None else weight.scale[::step]
    rows = QuantizedWeight(weight.qdata[::step], scale).dense(torch.float32)
    return rows if weight.factors is None else rotated_weight(rows).mul_(weight.factors)


def gelu(x: Tensor) -> Tensor:
    if not for_compiler():
        return F.gelu(x, approximate="tanh")
    x = x.float()  # a GPU has an instruction for exp, and none for exact tanh
    return x * torch.sigmoid(x * (GELU_FACTORS[0] + GELU_FACTORS[1] * x * x))


def quantize_tokens(
    kernel: MatmulKernel,
    x: Tensor,
    weight: QuantizedWeight,
    dtype: torch.dtype,
    rotation: Tensor | None,
    after_gelu: bool = False,
) -> Tokens:
    """x [tokens, K], or its GELU, for that weight. `dtype` is the model's. INT8 needs the `rotation`."""
    if kernel.quantize:
        return kernel.quantize(x, weight, dtype, after_gelu)
    if kernel.dtype == FP8 and for_compiler():
        # The scale comes from a bound on GELU, which spares computing it once more only to find each row's largest.
        bound = x.clamp_min(LOWEST_GELU) if after_gelu else None
        return _as_tokens(quantize_rows(_prepared(x.float(), weight, after_gelu), bound))
    x, factor = _prepared(x, weight, after_gelu), 1.0
    if kernel.dtype == torch.int8:
        assert rotation is not None
        x, factor = rotated(x, rotation)
    if for_compiler():
        scale = x.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / INT8_MAX
        x = x.float() * (1 / scale)
    else:
        smallest = SMALLEST_HALF if x.dtype == torch.float16 else SMALLEST_PEAK
        scale = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True) / EAGER_MAX[kernel.dtype] + smallest
        x = x / scale
    return Tokens(x.to(FP8), scale) if kernel.dtype == FP8 else Tokens(x.round().to(torch.int8), scale * factor)


def linear(kernel: MatmulKernel, x: Tokens, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T + bias`, in `dtype`. For a compiler it may be in fp32."""
    if weight.offset is not None:
        bias = weight.offset if bias is None else weight.offset + bias
    if kernel.scaled_multiply:
        return kernel.scaled_multiply(x, weight, bias, dtype)
    assert kernel.multiply is not None and x.scale is not None and weight.scale is not None
    y, root = kernel.multiply(x.values, weight.qdata, dtype)
    columns, rows = (scale if root == 1 else scale * root for scale in (weight.scale.t(), x.scale))
    if for_compiler():
        return y * rows * columns if bias is None else torch.addcmul(bias, y * rows, columns)
    work = y.dtype if y.is_floating_point() else torch.bfloat16 if dtype.itemsize == 2 else dtype
    # The columns first: until a token's own scale is applied, its sums are of the size of the weights.
    y, rows = y * columns.to(work), rows.to(work)
    return (y * rows if bias is None else torch.addcmul(bias.to(work), y, rows)).to(dtype)
