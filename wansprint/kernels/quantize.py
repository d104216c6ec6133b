"""FP8 and INT8, each with one scale a row.

One large channel would take up INT8's whole range, and leave the others a few levels. So each run of GROUP channels is
multiplied by a Hadamard matrix, in the weights and in the activations alike, which leaves their matmul as it is.
The matrix is that of ComfyUI's ConvRot files, whose weights are thus ready as they are.

The rounding noise then grows with the length of a token times that of a weight's row. So before the rotation each
column of a weight is divided by a factor, and that channel of the tokens is multiplied by it.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..util.devices import lasting
from ..util.libraries import torchao
from ..util.quality import relative_error
from .select import selector

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-12
FP8_DTYPES = (FP8, torch.float8_e5m2)
NVFP4 = torch.uint8
"""What holds that format. A row of 16 n weights takes 9 n bytes, with the scales of its blocks."""

GROUP, SHORT_GROUP = 256, 64
INT8_MAX = 127
# GELU is x × sigmoid(x × (a + b x²)), since 1 + tanh(u) = 2 sigmoid(2u).
GELU_FACTORS = 1.5957691216057308, 0.07135481627260025

# Above this change, relative to the weights, rounding to nearest is unbiased and has the smaller error.
SMALL_CHANGE = 0.03
# For INT8 that already lies on a row's usual grid. On this wider one its values fall anywhere between two steps, so
# that rounding to nearest does not pull them back, and a small LoRA keeps its strength.
OFF_GRID_MAX = 116.5
# fp32 has 23 bits of mantissa and e4m3 has 3.
DROPPED_BITS = 20
SAMPLED_ROWS = 64
ROWS_FOR_FACTORS, SMALLEST_FACTOR = 512, 1 / 16


class QuantizedWeight(NamedTuple):
    """8-bit values [rows, columns] with scales [rows, 1], or plain values with no scale. A weight's scales are fp32.

    In a rotated weight the factors of its columns follow them, in the same tensor.
    """

    qdata: Tensor
    scale: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self if tensor is not None)

    @property
    def without_factors(self) -> "QuantizedWeight":
        return QuantizedWeight(self.qdata, None if self.scale is None else self.scale[: self.qdata.shape[0]])

    @property
    def factors(self) -> Tensor:
        assert self.scale is not None
        return self.scale[self.qdata.shape[0] :, 0]

    def dense(self, dtype: torch.dtype) -> Tensor:
        values = self.qdata.to(dtype)
        # The scale stays fp32: in fp16 it is often subnormal.
        return values if self.scale is None else values.mul_(self.scale)


def stored_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    return (shape[0], shape[1] * 9 // 16) if dtype == NVFP4 else tuple(shape)


def scale_count(shape: Sequence[int], is_rotated: bool) -> int:
    return shape[0] + shape[1] * is_rotated


def quantize_rows(x: Tensor, bound: Tensor | None = None) -> QuantizedWeight:
    """With a `bound` that is nowhere smaller than x in magnitude, the scales are taken from that."""
    if bound is not None:
        scale = bound.abs().amax(-1, keepdim=True).float().clamp_min(SMALLEST_PEAK) / FP8_MAX
        return QuantizedWeight((x.float() * (1 / scale)).to(FP8), scale)
    library = torchao("quantization")
    # With the default preference, torchao searches the disk for another library on every call.
    preference = torchao("quantization.quantize_.common").KernelPreference.TORCH
    # A row of zeros becomes NaN unless the input is fp32 and has a lower bound.
    quantized = library.Float8Tensor.from_hp(
        x.float(), granularity=library.PerRow(), hp_value_lb=SMALLEST_PEAK, kernel_preference=preference
    )
    return QuantizedWeight(quantized.qdata, quantized.scale)


def holds_fp8(device: torch.device) -> bool:
    """Whether it can store and expand FP8, which Apple's GPUs cannot."""

    def error() -> float:
        values = torch.tensor([-1.5, 448.0])
        return relative_error(values.to(FP8).to(device).float().cpu(), values)

    return selector.probe((holds_fp8, device), device, error, 1e-6).failure is None


def from_bytes(dtype: torch.dtype, source_scale: float, qdata: Tensor) -> Tensor:
    """Decodes FP8 that is held as uint8, on any device."""
    table = torch.arange(256, dtype=torch.uint8).view(dtype).float() * source_scale
    return table.to(qdata.device).index_select(0, qdata.flatten().int()).view(qdata.shape)


def int8_rows(weight: Tensor) -> QuantizedWeight:
    library = torchao("quantization")
    quantized = library.Int8Tensor.from_hp(weight.float(), library.PerRow())
    return QuantizedWeight(quantized.qdata, quantized.scale.reshape(-1, 1))


def group_size(columns: int) -> int:
    return SHORT_GROUP if columns % GROUP else GROUP


@functools.cache
def token_rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The Hadamard matrix ÷ GROUP, so that no value grows and fp16 cannot overflow. Its corner is SHORT_GROUP's.

    It is symmetric, and regular: all its rows have one sum, so a constant vector does not land on one channel.
    """
    matrix = four = 1 - 2 * torch.eye(4).flip(0)
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, four)
    return lasting((matrix / GROUP).to(dtype), device)


def rotated(x: Tensor, rotation: Tensor) -> tuple[Tensor, float]:
    """And the factor that makes it orthogonal. With that, rotating twice gives x back."""
    size = group_size(x.shape[-1])
    return (x.to(rotation.dtype).unflatten(-1, (-1, size)) @ rotation[:size, :size]).flatten(-2), GROUP / size**0.5


def rotated_weight(weight: Tensor) -> Tensor:
    """In fp32."""
    values, factor = rotated(weight, token_rotation(weight.device, torch.float32))
    return values.mul_(factor)


def rotated_rows(weight: Tensor, largest: float = INT8_MAX) -> QuantizedWeight:
    """Each row's peak becomes `largest`."""
    values = rotated_weight(weight)
    scale = torch.linalg.vector_norm(values, torch.inf, -1, keepdim=True).clamp_min_(SMALLEST_PEAK) / largest
    return QuantizedWeight(values.div_(scale).round_().to(torch.int8), scale)


def column_factors(rows: Tensor) -> Tensor:
    """From some of a weight's rows. The root of a column's length is best where nothing is known of the tokens."""
    lengths = torch.linalg.vector_norm(rows, dim=0).clamp_min_(SMALLEST_PEAK)
    return (lengths / lengths.max()).sqrt_().clamp_min_(SMALLEST_FACTOR)


def with_factors(weight: QuantizedWeight, factors: Tensor | None) -> QuantizedWeight:
    """By default of 1, as in ComfyUI's files."""
    assert weight.scale is not None
    factors = weight.scale.new_ones(weight.qdata.shape[1]) if factors is None else factors
    return QuantizedWeight(weight.qdata, torch.cat([weight.scale, factors[:, None]]))


def to_rotated(weight: Tensor, has_factors: bool = True, largest: float = INT8_MAX) -> QuantizedWeight:
    factors = column_factors(sample_of(weight, ROWS_FOR_FACTORS).float()) if has_factors else None
    return with_factors(rotated_rows(weight if factors is None else weight / factors, largest), factors)


def from_rotated(weight: QuantizedWeight) -> Tensor:
    """In fp32."""
    return rotated_weight(weight.without_factors.dense(torch.float32)).mul_(weight.factors)


def sample_of(weight: Tensor, rows: int = SAMPLED_ROWS) -> Tensor:
    return weight[:: len(weight) // rows or 1]


def barely_moved(change: Tensor, before: Tensor) -> Tensor:
    """A bool on their device."""
    return change.norm() < SMALL_CHANGE * before.norm()


def round_on_grid(qdata: Tensor, seed: int) -> QuantizedWeight:
    """For FP8 weights that a LoRA has barely moved, which still sit next to the values that they came from.

    Rounding to nearest would pull them back and lose the LoRA, or on a new grid distort its strength. Rounding at
    random on the old grid keeps it. `qdata` [rows, columns] is fp32, is in multiples of the source's scale, as is the
    result, and is overwritten.
    """
    peak = torch.linalg.vector_norm(qdata, torch.inf, dim=1, keepdim=True).clamp_(min=1e-12) / FP8_MAX
    # The next power of two: it fits each row into FP8's range and maps the grid onto itself.
    stretch = peak / torch.frexp(peak).mantissa
    bits = qdata.div_(stretch).view(torch.int32)
    generator = torch.Generator(qdata.device).manual_seed(seed)
    noise = torch.empty_like(bits).random_(1 << DROPPED_BITS, generator=generator)
    bits.add_(noise).bitwise_and_(-(1 << DROPPED_BITS))
    return QuantizedWeight(qdata.to(FP8), stretch)
