"""Converts a weight: to the device, to fp32, every LoRA added, rounded once."""

import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ..kernels import kitchen, tiles
from ..kernels.quantize import (
    FP8,
    FP8_DTYPES,
    INT8_MAX,
    NVFP4,
    OFF_GRID_MAX,
    ROWS_FOR_FACTORS,
    QuantizedWeight,
    barely_moved,
    column_factors,
    from_rotated,
    int8_rows,
    quantize_rows,
    round_on_grid,
    sample_of,
    scale_count,
    stored_shape,
    to_rotated,
    with_factors,
)
from ..kernels.select import selector
from ..lora.delta import Delta, Method, add_all, widened
from ..util.quality import relative_error
from ..util.switches import multiplies_to_fp32, torch_defaults
from ..wan.block import Weights, scale_name, with_rotation
from .upload import ALIGNMENT, upload_ahead

SCALED = (FP8, torch.int8, NVFP4)

# A row has to fit in one program's registers.
MOST_COLUMNS = 16_384
# The result's dtype: the lowest compute capability on which Triton compiles it, and the worst error of a right result.
TARGETS = {FP8: (tiles.ADA, 0.05), torch.int8: (tiles.AMPERE, 0.02)}
SOURCES = (FP8, torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, eq=False)
class WeightSpec:
    name: str
    source: Tensor
    """Only ever read."""
    dtype: torch.dtype
    """Of the result. FP8 and INT8 get one scale a row."""
    source_scale: float = 1.0
    """The scale of an FP8 source."""
    deltas: tuple[Delta, ...] = ()
    decode: Callable[[Tensor], Tensor] | None = None
    """Gives a new fp32 tensor from a source in a format that only the host can read."""
    patch: Callable[[Tensor], Tensor] | None = None
    """A change that is more than a sum. It gets the fp32 weight, and may overwrite it."""
    decoded_shape: tuple[int, ...] | None = None
    rotate: bool = False
    """For INT8 that is to be multiplied with INT8 activations."""
    stock_format: bool = False
    """As in ComfyUI's files: FP8 gets one scale for all rows, and rotated INT8 factors of 1."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return widened(self.decoded_shape or tuple(self.source.shape), self.deltas)

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    @property
    def is_untouched(self) -> bool:
        return not (self.deltas or self.patch or self.decode)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.source, *(tensor for delta in self.deltas for tensor in delta.tensors)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "WeightSpec":
        source, rest = tensors[0], iter(tensors[1:])
        return replace(self, source=source, deltas=tuple(delta.with_tensors(rest) for delta in self.deltas))


def convert_all(
    specs: Sequence[WeightSpec], device: torch.device, pinned: bool = True
) -> Generator[QuantizedWeight, None, None]:
    """The results in order. Later tensors are copied while earlier ones are worked on."""
    # Allocated first and together: scattered among the fp32 sums, results would pin gigabytes of gaps in a GPU's pool.
    results = deque(allocated(spec, device) for spec in specs if device.type != "cpu")
    with closing(uploaded(specs, device, pinned)) as arrived:
        for spec in arrived:
            result = convert(spec)
            yield _copy_into(result, results.popleft()) if results else result


def in_place_of(old: QuantizedWeight, result: QuantizedWeight) -> QuantizedWeight:
    """In the memory of an earlier result, which leaves no gaps. On a CPU that may be the source, so not there."""
    return result if old.qdata.is_cpu else _copy_into(result, old)


def uploaded(specs: Sequence[WeightSpec], device: torch.device, pinned: bool) -> Generator[WeightSpec, None, None]:
    """Each spec with its tensors on the device."""
    with closing(upload_ahead([spec.tensors for spec in specs], device, pinned)) as uploads:
        for spec, tensors in zip(specs, uploads, strict=True):
            yield spec.with_tensors(tensors)


@torch_defaults()
def convert(spec: WeightSpec) -> QuantizedWeight:
    """On the device where its tensors are. The result may be the source itself."""
    source = spec.source
    if spec.is_untouched:
        if source.dtype == spec.dtype == FP8:
            return QuantizedWeight(
                source, torch.full((len(source), 1), spec.source_scale, dtype=torch.float32, device=source.device)
            )
        if spec.dtype not in SCALED and spec.source_scale == 1:
            return QuantizedWeight(source.to(spec.dtype))
    is_in_format = (spec.rotate or spec.dtype == NVFP4) and kitchen.format_of(source) == spec.dtype
    if is_in_format and not (spec.deltas or spec.patch):
        return with_factors(kitchen.as_stored(source), None) if spec.rotate else kitchen.as_stored(source)
    int8_max = OFF_GRID_MAX if is_in_format else INT8_MAX
    if ((spec.dtype == FP8 and not spec.stock_format) or spec.rotate) and not spec.patch:
        if spec.decode:  # the result is new, so `summed` need not copy it
            spec = replace(spec, source=spec.decode(source), decode=Tensor.contiguous)
        if can_fuse(spec.source, spec.deltas, spec.dtype):
            return fuse_and_round(
                spec.source, spec.deltas, spec.source_scale, spec.dtype, spec.seed, not spec.stock_format, int8_max
            )
    weight = summed(spec)
    if spec.dtype == FP8:
        qdata, scale = to_fp8(spec, weight, spec.stock_format)
        return QuantizedWeight(qdata, scale if scale is None else scale.expand(len(qdata), 1).contiguous())
    weight = weight if spec.source_scale == 1 else weight.mul_(spec.source_scale)
    if spec.dtype == NVFP4:
        return kitchen.to_nvfp4(weight, spec.seed)
    if spec.dtype == torch.int8:
        return to_rotated(weight, not spec.stock_format, int8_max) if spec.rotate else int8_rows(weight)
    return QuantizedWeight(weight.to(spec.dtype))


def summed(spec: WeightSpec) -> Tensor:
    """In fp32 and in multiples of the source's scale, which folds the dequantizing into each LoRA's matmul."""
    if spec.decode:
        weight = spec.decode(spec.source).contiguous()
    else:
        weight = spec.source.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    weight = add_all(spec.deltas, weight, spec.source_scale)
    return spec.patch(weight.mul_(spec.source_scale)).div_(spec.source_scale) if spec.patch else weight


def to_fp8(spec: WeightSpec, weight: Tensor, one_scale: bool = False) -> QuantizedWeight:
    """`weight` is the result of `summed`, and is overwritten."""
    rows = weight.reshape(1, -1) if one_scale else weight
    if spec.source.dtype in FP8_DTYPES and _barely_moved(weight, spec.source):
        qdata, scale = round_on_grid(rows, spec.seed)
    else:
        qdata, scale = quantize_rows(rows)
    assert scale is not None
    return QuantizedWeight(qdata.reshape(weight.shape), scale * spec.source_scale)


def allocated(spec: WeightSpec, device: torch.device) -> QuantizedWeight:
    """Room for its result."""
    scale = (
        torch.empty(scale_count(spec.shape, spec.rotate), 1, dtype=torch.float32, device=device)
        if spec.dtype in SCALED
        else None
    )
    return QuantizedWeight(torch.empty(stored_shape(spec.shape, spec.dtype), dtype=spec.dtype, device=device), scale)


def _copy_into(result: QuantizedWeight, target: QuantizedWeight) -> QuantizedWeight:
    for tensor, place in zip(result, target, strict=True):
        if tensor is not None and place is not None:
            place.copy_(tensor)
    return target


def _barely_moved(weight: Tensor, qdata: Tensor) -> bool:
    before = sample_of(qdata).float()
    return bool(barely_moved(sample_of(weight) - before, before))


def can_fuse(source: Tensor, deltas: Sequence[Delta], dtype: torch.dtype) -> bool:
    """A DoRA is more than a sum."""
    fits = source.is_cuda and source.ndim == 2 and source.shape[1] <= MOST_COLUMNS and source.dtype in SOURCES
    return fits and not any(delta.needs_weight for delta in deltas) and why_not_fused(source.device, dtype) is None


def fuse_and_round(
    source: Tensor,
    deltas: Sequence[Delta],
    source_scale: float,
    dtype: torch.dtype,
    seed: int,
    has_factors: bool = True,
    int8_max: float = INT8_MAX,
) -> QuantizedWeight:
    """To FP8 or rotated INT8, in one Triton kernel. In PyTorch it is a dozen passes, which streaming repeats."""
    from ..kernels.triton.requantize import requantize

    change, on_grid = _change(source, deltas, source_scale), None
    if change is not None and source.dtype == dtype == FP8:
        on_grid = barely_moved(sample_of(change), sample_of(source).float())
    factors = None
    if dtype == torch.int8 and has_factors:
        rows = sample_of(source, ROWS_FOR_FACTORS).float()
        factors = column_factors(rows if change is None else rows + sample_of(change, ROWS_FOR_FACTORS))
    result, launch = requantize(source, change, source_scale, dtype, on_grid, seed, factors, int8_max)
    launch.run(source.device)
    return result


def why_not_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    lowest, worst_error = TARGETS[dtype]
    if tiles.capability(device) < lowest:
        return "it is not made for this device"
    error = partial(_fused_error, device, dtype)
    return selector.probe((fuse_and_round, device, dtype), device, error, worst_error).failure


def _fused_error(device: torch.device, dtype: torch.dtype) -> float:
    """Tries two LoRAs on an FP8 weight, once barely moving it."""
    weight, up, down = torch.randn(3, 256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    weight = (weight * 64).to(FP8)
    factors = (up[:, :16].bfloat16(), down[:16].bfloat16())
    errors = []
    for strength in (0.01, 4.0):
        expected = weight.float() / 2 + 2 * strength * factors[0].float() @ factors[1].float()
        result = fuse_and_round(weight, [Delta(factors, strength)] * 2, 0.5, dtype, seed=0)
        errors.append(relative_error(result.dense(torch.float32) if dtype == FP8 else from_rotated(result), expected))
    return float(torch.tensor(errors).max())  # which keeps a NaN


def _change(source: Tensor, deltas: Sequence[Delta], source_scale: float) -> Tensor | None:
    """The deltas' sum in fp32. Products of 16-bit numbers are exact there, so those factors can use tensor cores."""
    change = source.new_empty(source.shape, dtype=torch.float32) if deltas else None
    for index, delta in enumerate(deltas):
        assert change is not None
        up, *downs = delta.factors
        is_pair = delta.method is Method.SUM and [down.dtype for down in downs] == [up.dtype]
        if is_pair and multiplies_to_fp32(up.dtype):
            scales = {"beta": min(index, 1), "alpha": delta.strength * delta.scale / source_scale}
            torch.addmm(change, up.flatten(1), downs[0].flatten(1), out_dtype=torch.float32, out=change, **scales)
        else:
            delta.add_to(change if index else change.zero_(), source_scale)
    return change


class FlatWeights:
    """One block's weights in one tensor of bytes. It moves in one copy, and a cast of the model leaves it whole."""

    def __init__(self, meta: Weights, dtype: torch.dtype, stock_format: bool = False) -> None:
        """`meta` gives each weight's shape and dtype, and `dtype` is the activations'."""
        self._meta = meta
        self._dtype = dtype
        self._stock_format = stock_format
        *starts, self._size = accumulate((-(-t.nbytes // ALIGNMENT) * ALIGNMENT for t in meta.values()), initial=0)
        self._starts = dict(zip(meta, starts, strict=True))

    def pack(self, prefix: str, sources: Iterable[WeightSpec], device: torch.device) -> Tensor:
        """Converts the sources, whose names are those of the weights after `prefix`."""
        specs = []
        for source in sources:
            dtype = self._meta[source.name.removeprefix(prefix)].dtype
            specs.append(replace(source, dtype=dtype, rotate=dtype == torch.int8, stock_format=self._stock_format))
        flat = torch.zeros(self._size, dtype=torch.uint8, device=device)
        views = self.unpack(flat)
        with closing(uploaded(specs, device, pinned=True)) as arrived:
            for spec in arrived:
                name = spec.name.removeprefix(prefix)
                qdata, scale = convert(spec)
                views[name].copy_(qdata)
                if scale is not None:
                    views[scale_name(name)].copy_(scale)
        return flat

    def unpack(self, flat: Tensor) -> dict[str, Tensor]:
        """Views, as the graphs take them."""
        views = {
            name: flat.narrow(0, self._starts[name], like.nbytes).view(like.dtype).view(like.shape)
            for name, like in self._meta.items()
        }
        return with_rotation(views, flat.device, self._dtype)
