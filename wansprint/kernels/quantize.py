"""FP8 and INT8, each with one scale a row.

One large channel would take up INT8's whole range, and leave the others a few levels. So each run of GROUP channels is
multiplied by a Hadamard matrix, in the weights and in the activations alike, which leaves their matmul as it is.
The matrix is that of ComfyUI's ConvRot files, whose weights are thus ready as they are.

The rounding noise then grows with the length of a token times that of a weight's row. So before the rotation each
column of a weight is divided by its length, and that channel of the tokens is multiplied by it, as in SmoothQuant.
"""

import functools
from collections.abc import Mapping, Sequence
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
SCALED = (FP8, torch.int8, NVFP4)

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
SAMPLED_ROWS, CHECKED_ROWS = 64, 16
ROWS_FOR_FACTORS, SMALLEST_FACTOR = 512, 2.0**-10
CHANNEL_DTYPE = torch.bfloat16
"""Of factors and centres. Its values are exact in fp16 too, so tokens get the very ones that a weight was made for."""


class QuantizedWeight(NamedTuple):
    """8-bit values [rows, columns] with scales [rows, 1], or plain values with no scale. A weight's scales are fp32."""

    qdata: Tensor
    scale: Tensor | None = None
    factors: Tensor | None = None
    """[columns], of a rotated weight. Its columns were divided by them, and the tokens are multiplied by them."""
    centre: Tensor | None = None
    """[columns]. It is subtracted from the tokens before they are rounded."""
    offset: Tensor | None = None
    """fp32 [rows]: the unrounded weight times the centre, which is added to the bias."""
    sample: Tensor | None = None
    """fp16 [CHECKED_ROWS, columns]: the `checked_rows` of the unrounded weight, to measure the layer against."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self if tensor is not None)

    def dense(self, dtype: torch.dtype) -> Tensor:
        values = self.qdata.to(dtype)
        # The scale stays fp32: in fp16 it is often subnormal.
        return values if self.scale is None else values.mul_(self.scale)


PARTS = ("weight", *QuantizedWeight._fields[1:])
"""What a layer's tensors are called among a block's weights."""


def named_parts(layer: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {f"{layer}.{part}": tensor for part, tensor in zip(PARTS, weight, strict=True) if tensor is not None}


def weight_in(weights: Mapping[str, Tensor], layer: str) -> QuantizedWeight:
    return QuantizedWeight(weights[f"{layer}.weight"], *(weights.get(f"{layer}.{part}") for part in PARTS[1:]))


def empty_weight(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    is_rotated: bool,
    is_centred: bool,
    is_checked: bool,
) -> QuantizedWeight:
    """Allocates the tensors of a weight of that shape and format."""
    empty = functools.partial(torch.empty, dtype=torch.float32, device=device)
    weight = QuantizedWeight(empty(stored_shape(shape, dtype), dtype=dtype))
    if dtype in SCALED:
        weight = weight._replace(scale=empty(shape[0], 1))
    if is_rotated:
        weight = weight._replace(factors=empty(shape[1], dtype=CHANNEL_DTYPE))
    if is_centred:
        weight = weight._replace(centre=empty(shape[1], dtype=CHANNEL_DTYPE), offset=empty(shape[0]))
    return weight._replace(sample=empty(CHECKED_ROWS, shape[1], dtype=torch.float16)) if is_checked else weight


def stored_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    return (shape[0], shape[1] * 9 // 16) if dtype == NVFP4 else tuple(shape)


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
    """Gives the columns' lengths in some of a weight's rows, with every row counting alike.

    A scale that is moved between a channel of the tokens and its column then changes nothing that is rounded.
    """
    sizes = rows.abs().add_(SMALLEST_PEAK)
    lengths = (sizes / (sizes / sizes.sum(0)).sum(1, keepdim=True)).sum(0)
    return (lengths / lengths.max()).clamp_min_(SMALLEST_FACTOR).to(CHANNEL_DTYPE)


def with_factors(weight: QuantizedWeight, factors: Tensor | None) -> QuantizedWeight:
    """By default of 1, as in ComfyUI's files."""
    if factors is None:
        factors = weight.qdata.new_ones(weight.qdata.shape[1], dtype=CHANNEL_DTYPE)
    return weight._replace(factors=factors)


def with_centre(weight: QuantizedWeight, centre: Tensor | None, unrounded: Tensor) -> QuantizedWeight:
    return weight if centre is None else weight._replace(centre=centre, offset=unrounded.float() @ centre.float())


def to_rotated(weight: Tensor, has_factors: bool = True, largest: float = INT8_MAX) -> QuantizedWeight:
    factors = column_factors(sample_of(weight, ROWS_FOR_FACTORS).float()) if has_factors else None
    return with_factors(rotated_rows(weight if factors is None else weight / factors, largest), factors)


def sample_of(weight: Tensor, rows: int = SAMPLED_ROWS) -> Tensor:
    return weight[:: len(weight) // rows or 1]


def checked_rows(tensor: Tensor) -> Tensor:
    return sample_of(tensor, CHECKED_ROWS)[:CHECKED_ROWS]


def with_sample(weight: QuantizedWeight, rows: Tensor) -> QuantizedWeight:
    return weight._replace(sample=rows.to(torch.float16, memory_format=torch.contiguous_format, copy=True))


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
